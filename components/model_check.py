"""Tries a model on the data, and refuses it if it cannot be trained privately."""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tfdpsc import upgrade
from tfdpsc.components import keys
from tfdpsc.components.artifacts import Examples, ModelDescription
from tfdpsc.components.inputs import ModelSource
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models.settings import image_shape
from tfdpsc.models.stored import PRIVATE_MARK
from tfdpsc.selection.settings import scores_of

if TYPE_CHECKING:
    from tfdpsc.models.network import Network


def describe_model(run: Run) -> ModelDescription:
    """Builds the model once, and refuses it if it cannot be trained privately on this data."""
    examples, source, declared = run.examples, run.source, run.examples.declared()
    training, loss, recipe = run.training.method.training, run.training.loss, run.training.recipe
    family = source.family(declared.kind, declared.input_shape)

    def make(job: Job) -> Properties:
        from tfdpsc.selection import losses
        from tfdpsc.selection.scores import dropout_layers
        from tfdpsc.training import adaptation, provenance

        schema = examples.exact_schema()
        if _has_paid_weights(source):
            raise InputError(
                "These weights are a private model's, so they are not public: whoever is in both "
                "data sets would pay twice, and the new report would not show it. To learn from "
                "more records, use `tfdpsc update` in that model's folder, or its classifier's "
                "`update`. For its architecture alone, give --weights=reset."
            )
        network = source.build(schema)
        losses.make_objective(training, loss, 0, network.num_classes, 0)
        if weights := recipe.weight_by_class():
            provenance.require_typed_weights(weights, examples.split("train"), schema)
        check_provenance(network, source, examples, schema)
        provenance.require_known_ids(network, examples.split("train"), schema)
        features = sum(np.size(blank.layer.mean) for blank in adaptation.blank_layers(network))
        # An imported model's outputs are public, and they say which integer labels there are.
        gives_classes = family == "imported" and declared.indexed_labels and not declared.classes
        has_dropout = bool(dropout_layers(network.head))
        properties = {
            "family": family,
            "scores": scores_of(training, loss, has_dropout),
            "classes": [str(i) for i in range(network.num_classes)] if gives_classes else None,
            # A table's encoded width comes from the exact schema here, and must not steer the plan.
            "features_to_adapt": int(features and (len(declared.columns) or features)),
        }
        return {"description": properties}

    key = {"training": training, "loss": loss, "class_weights": recipe.class_weights}
    description = run.cached(keys.MODEL_CHECK, make, examples=examples, model=source, **key)
    chosen = family if source.keras_model is not None or source.choice.model else None
    image, scores = image_shape(declared.input_shape), scores_of(training, loss, False)
    upgrade.complete_description(description.properties, chosen, image, scores)
    if chosen is None:
        run.source = dataclasses.replace(source, default=description["family"])
    run.description, run.names = description, tuple(description["scores"])
    run.fixed_classes = description["classes"] and tuple(description["classes"])
    run.training.method.eligible(run.names, run.training.target)
    return description


def _has_paid_weights(source: ModelSource) -> bool:
    """Says whether the weights to start from are those of a private model of tfdpsc's."""
    from tfdpsc.models import loading
    from tfdpsc.models.keras_internals import layers_in

    choice, model = source.choice, source.keras_model
    if choice.weights == "reset" or not (model or choice.source() in ("file", "function")):
        return False
    if model is None and upgrade.is_private_model(Path(str(choice.model)).expanduser()):
        return True
    model = model or loading.load(choice)
    return any(layer.name.endswith(PRIVATE_MARK) for layer in (model, *layers_in(model)))


def check_provenance(
    network: "Network", model: ModelSource, examples: Examples, schema: Schema
) -> None:
    """Refuses weights, statistics and vocabularies that come from this data, or may."""
    from tfdpsc.models import loading
    from tfdpsc.training import provenance

    splits = map(examples.split, examples.hashed_splits)
    traces = provenance.require_public(network, splits, schema, model.choice.weights == "public")
    choice, own = model.choice, model.keras_model
    if choice.weights is not None or not (own or choice.source() == "function"):
        return
    own = own or loading.load(choice)
    if traces := [*provenance.layers_that_learned(own), *traces]:
        raise InputError(
            f"The model holds what it learned or was given before: {'; '.join(traces[:4])}. That "
            "would ship with no protection. Give a new model, or --weights=reset to draw new "
            "weights. If no private data went into it, declare that with --weights=public."
        )
