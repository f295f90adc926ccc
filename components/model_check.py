"""Refuses a model that cannot be trained privately on this data, before anything is spent."""

import dataclasses
import logging
from typing import TYPE_CHECKING

import numpy as np

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.training import ModelDescription
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.data.records import Declared
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models.settings import image_shape
from tfdpsc.selection import candidates
from tfdpsc.selection.settings import LossSettings
from tfdpsc.training.settings import TrainingSettings

if TYPE_CHECKING:
    from tfdpsc.models.network import Network

_LOG = logging.getLogger(__name__)


def check_provenance(
    network: "Network", model: ModelSource, examples: Examples, schema: Schema
) -> None:
    """Refuses weights, statistics and vocabularies that come from this data, or may."""
    from tfdpsc.models.network import adaptable_layers
    from tfdpsc.training import provenance

    layers, own = adaptable_layers(network), model.undeclared()
    records = [examples.split(name) for name in examples.hashed_splits if layers]
    provenance.require_public(layers, records, schema)
    if own is not None:
        found = [
            *provenance.layers_that_learned(own),
            *provenance.rare_values(layers, records, schema),
        ]
        if found:
            raise InputError(
                f"The model holds what it learned or was given before: {'; '.join(found[:4])}. "
                "That would ship with no protection. Give a new model that was never fitted or "
                "adapted, or --weights=reset to draw new weights. If no private data went into it, "
                "declare that with --weights=public."
            )
    if idle := [found.layer.name for found in layers if found.is_blank and found.feed is None]:
        _LOG.warning(
            "%s: never adapted, and so does nothing. To have it adapted privately, put it before "
            "the first trained layer and outside any layer of your own.",
            ", ".join(idle),
        )


@dataclasses.dataclass(frozen=True)
class Description:
    """What later steps' cache keys take from the model. It says nothing of the data.

    It is stored, so that a release with another default model or another free score finds a
    finished run's steps under their old keys.

    Attributes:
        family: A built-in model's name, `backbone` or `imported`.
        scores: Those that the trained model will offer.
        classes: The classes, if the model fixes them.
        features_to_adapt: About how many means its blank Normalization layers need.
    """

    family: str
    scores: tuple[str, ...]
    classes: tuple[str, ...] | None
    features_to_adapt: int


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class ModelCheck(Component):
    """Builds the model once. Its properties describe the model, and not the data."""

    OUTPUTS = {"description": ModelDescription}
    ACTIVITY = "Checking the model"

    examples: Input[Examples]
    model: ModelSource
    training: str = "plain"
    loss: LossSettings = dataclasses.field(default_factory=LossSettings)
    class_weights: tuple[str, ...] = ()

    def run(self, job: Job) -> Properties:
        from tfdpsc.selection import losses, members
        from tfdpsc.training import adaptation, provenance

        examples = job.get(self.examples)
        declared, schema = examples.declared(), examples.exact_schema()
        network = self.model.build(schema)
        losses.make_objective(self.training, self.loss, 0, network.num_classes, 0)
        weighted = list(TrainingSettings(class_weights=self.class_weights).weight_by_class())
        for name, index in zip(weighted, schema.label_indices(weighted), strict=True):
            if index < 0:
                raise InputError(f"class_weights names {name!r}, which is not one of the classes.")
        check_provenance(network, self.model, examples, schema)
        provenance.require_known_ids(network, examples.split("train"), schema)
        features = sum(np.size(found.layer.mean) for found in adaptation.blank_layers(network))
        family = self.model.family(declared.kind, declared.input_shape)
        # An imported model's outputs are public, and they say which integer labels there are.
        gives_classes = family == "imported" and declared.indexed_labels and not declared.classes
        has_dropout = bool(members.dropout_layers(network.head))
        properties = {
            "family": family,
            "scores": candidates.offered(self.training, self.loss, has_dropout),
            "classes": [str(i) for i in range(network.num_classes)] if gives_classes else None,
            # A table's encoded width comes from the exact schema here, and must not steer the plan.
            "features_to_adapt": int(features and (len(declared.columns) or features)),
        }
        return {"description": properties}

    def description(self, examples: Examples, found: ModelDescription) -> Description:
        """Reads this step's output."""
        stored = dict(found.properties)
        if "family" not in stored:
            stored |= self._as_first_released(examples.declared(), found)
        classes = stored["classes"] and tuple(stored["classes"])
        return Description(
            stored["family"], tuple(stored["scores"]), classes, stored.get("features_to_adapt", 0)
        )

    def _as_first_released(self, declared: Declared, found: ModelDescription) -> dict[str, object]:
        """The first release stored neither of these, so its defaults are spelled out."""
        family = self.model.family(declared.kind, declared.input_shape)
        if self.model.given is None and self.model.choice.model is None:
            image = image_shape(declared.input_shape)
            family = "scatter" if image and min(image[:2]) >= 16 else "linear"
        scores = ("sr", "sctd", "sctd_soft", "mcdo")[: 3 + found["has_dropout"]]
        if self.training != "plain":
            scores = candidates.offered(self.training, self.loss, found["has_dropout"])
        return {"family": family, "scores": scores}
