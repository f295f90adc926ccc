"""A small network whose activation and width can be varied."""

import dataclasses

import keras
from keras import layers

from tfdpsc.data.schema import Schema
from tfdpsc.models.build import network_from_model
from tfdpsc.models.builtin import hidden_options
from tfdpsc.models.keras_internals import seeded
from tfdpsc.models.layers.standardize import Standardize
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice, image_shape
from tfdpsc.study.workspace import Workspace

_EPOCHS = 8  # Unless the study sets a length. Enough to rank the variants.


def varied(workspace: Workspace, activation: str, width: int) -> Workspace:
    """Returns a workspace for a network of `width` first filters, or 8 × `width` hidden units."""

    def build(seed: int) -> Network:
        with seeded(seed):
            model = _model(workspace.data.schema, activation, width)
        return network_from_model(model, workspace.data.schema, ModelChoice())

    privacy = workspace.training.privacy
    if privacy.epochs is None and privacy.steps is None:
        privacy = dataclasses.replace(privacy, epochs=_EPOCHS)
    training = dataclasses.replace(workspace.training, privacy=privacy)
    return Workspace(
        workspace.data,
        training,
        workspace.folder,
        workspace.announce,
        (f"{activation} {width}", build),
    )


def _model(schema: Schema, activation: str, width: int) -> keras.Model:
    image = None if schema.kind == "table" else image_shape(schema.input_shape)
    body = [layers.Flatten(), layers.Dense(8 * width, activation)]
    if image and min(image[:2]) >= 20:
        hidden = hidden_options(activation)
        body = [
            layers.Reshape(image),
            Standardize(),
            layers.Conv2D(width, 8, strides=2, padding="same", **hidden),
            layers.MaxPooling2D(2, strides=1),
            layers.Conv2D(2 * width, 4, strides=2, **hidden),
            layers.MaxPooling2D(2, strides=1),
            layers.Flatten(),
            layers.Dense(2 * width, **hidden),
        ]
    return keras.Sequential([*body, layers.Dense(len(schema.classes))])
