"""Fixes the scores that a trained model offers. They cost no privacy."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.components.orchestration.settings import fill
from tfdpsc.components.schema_gen import schema_of
from tfdpsc.components.trainer import member_of
from tfdpsc.data.source import Source, read_for_prediction
from tfdpsc.selection.settings import LossSettings, ScoreSettings

if TYPE_CHECKING:
    from tfdpsc.selection.methods.base import Method
    from tfdpsc.selection.selector import Selector


def load_selector(schema: Artifact, models: Sequence[Artifact]) -> "Selector":
    from tfdpsc.selection.selector import Selector

    return Selector(schema_of(schema), [member_of(model) for model in models])


def shared_selector(job: Job, schema: Input, models: Sequence[Input]) -> "Selector":
    """Loads the selector once for all the steps after training, in place of the features."""
    loaded = [job.artifact(model) for model in models]
    key = tuple(model.token for model in loaded)
    return job.shared("large", key, lambda: load_selector(job.artifact(schema), loaded))


def methods_of(methods: Artifact, selector: "Selector") -> dict[str, "Method"]:
    from tfdpsc.selection.methods import registry

    loss, scoring = fill(LossSettings, methods["loss"]), fill(ScoreSettings, methods["scoring"])
    return {
        name: registry.make_method(name, selector.members, loss, scoring, methods["rates"])
        for name in methods["names"]
    }


@dataclasses.dataclass(frozen=True, eq=False)
class MethodGen(Component):
    """Stores the scores' settings, and SCTD's empirical statistics where public data is given."""

    OUTPUTS = {"methods": "Methods"}
    ACTIVITY = "Loading the checkpoints"

    schema: Annotated[Input, Takes("Schema")]
    models: Annotated[tuple[Input, ...], Takes("Model")]
    names: tuple[str, ...]
    loss: LossSettings = dataclasses.field(default_factory=LossSettings)
    scoring: ScoreSettings = dataclasses.field(default_factory=ScoreSettings)
    public_data: Source | None = None

    def run(self, job: Job) -> Properties:
        from tfdpsc.training.features import input_blocks

        rates = None
        if self.public_data is not None:
            selector = shared_selector(job, self.schema, self.models)
            records = read_for_prediction(self.public_data.data, selector.schema, job.scratch)
            rates = selector.disagreement_rates(input_blocks(records, selector.schema))
        properties = {
            "names": self.names,
            "loss": dataclasses.asdict(self.loss),
            "scoring": dataclasses.asdict(self.scoring),
            "rates": rates,
            "public_facts": ["the inputs that SCTD's weights come from"] if rates else [],
        }
        return {"methods": properties}
