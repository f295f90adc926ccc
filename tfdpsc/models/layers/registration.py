"""The registration that lets plain Keras load our layers after `import tfdpsc`.

That import must stay quick, so nothing here imports Keras.
"""

import importlib
from types import ModuleType
from typing import Any

import wrapt

LAYER_MODULES = {
    "PillowResizing": "tfdpsc.models.layers.pillow_resizing",
    "PositionEmbedding": "tfdpsc.models.layers.transformer",
    "SavedGraph": "tfdpsc.models.layers.saved_graph",
    "Scattering": "tfdpsc.models.layers.scattering",
    "SentencePiece": "tfdpsc.models.layers.sentencepiece",
    "SignalFeatures": "tfdpsc.models.layers.signal_features",
    "Standardize": "tfdpsc.models.layers.standardize",
    "TableEncoder": "tfdpsc.models.layers.table_encoder",
    "TextEncoder": "tfdpsc.models.layers.text_encoder",
    "TransformerBlock": "tfdpsc.models.layers.transformer",
    "WordPiece": "tfdpsc.models.layers.wordpiece",
}


def register_layers() -> None:
    """Registers the layers with Keras now, or as soon as Keras is imported."""
    wrapt.register_post_import_hook(_register, "keras")


def _register(keras: ModuleType) -> None:
    for name in LAYER_MODULES:
        keras.saving.get_custom_objects().setdefault(f"tfdpsc>{name}", _Deferred(name))


class _Deferred:
    """Stands in for a layer class. Keras can be imported while TensorFlow is only half so."""

    def __init__(self, name: str) -> None:
        self._name = name

    def from_config(self, config: dict[str, Any]) -> Any:
        module = importlib.import_module(LAYER_MODULES[self._name])
        return getattr(module, self._name).from_config(config)
