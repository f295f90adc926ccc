"""Fixes the scores that a trained model offers. They cost no privacy."""

import dataclasses
from collections.abc import Sequence
from typing import TYPE_CHECKING

from tfdpsc.components.artifacts.selection import Methods, load_selector
from tfdpsc.components.artifacts.training import Model, ReleasedSchema
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.data.source import Source, read_for_prediction
from tfdpsc.selection.settings import LossSettings, ScoreSettings

if TYPE_CHECKING:
    from tfdpsc.selection.selector import Selector


def shared_selector(
    job: Job, schema: Input[ReleasedSchema], models: Sequence[Input[Model]]
) -> "Selector":
    """Loads the selector once for all the steps after training, in place of the features."""
    loaded = [job.get(model) for model in models]
    key = tuple(model.token for model in loaded)
    return job.shared("large", key, lambda: load_selector(job.get(schema), loaded))


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class MethodGen(Component):
    """Stores the scores' settings, and SCTD's empirical statistics where public data is given."""

    OUTPUTS = {"methods": Methods}
    ACTIVITY = "Loading the checkpoints"

    schema: Input[ReleasedSchema]
    models: tuple[Input[Model], ...]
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
