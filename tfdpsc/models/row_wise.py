"""The layers and operations that are known to work on each row alone, in inference.

`training/isolation.py` runs these on a whole batch, and all else one row at a time. So a missing
entry only costs time, but a wrong entry would let one record change another's features or score.
"""

from typing import Any

import keras
import numpy as np
from keras import layers

from tfdpsc.models import graph
from tfdpsc.models.keras_internals import layers_in
from tfdpsc.models.layers.pillow_resizing import PillowResizing
from tfdpsc.models.layers.scattering import Scattering
from tfdpsc.models.layers.sentencepiece import SentencePiece
from tfdpsc.models.layers.signal_features import SignalFeatures
from tfdpsc.models.layers.standardize import Standardize
from tfdpsc.models.layers.table_encoder import TableEncoder
from tfdpsc.models.layers.text_encoder import TextEncoder
from tfdpsc.models.layers.transformer import PositionEmbedding, TransformerBlock
from tfdpsc.models.layers.wordpiece import WordPiece

# Exact classes throughout: a subclass may do anything.
_SPATIAL = (
    *("Conv", "DepthwiseConv", "SeparableConv", "ZeroPadding", "Cropping", "MaxPooling"),
    *("AveragePooling", "GlobalMaxPooling", "GlobalAveragePooling"),
)
_WITHIN_ROWS = {
    *(Scattering, SignalFeatures, Standardize, TableEncoder),
    *(PillowResizing, PositionEmbedding, SentencePiece, TextEncoder, TransformerBlock, WordPiece),
    *(getattr(layers, f"{name}{rank}D") for name in _SPATIAL for rank in (1, 2)),
    *(layers.Dense, layers.Embedding, layers.Flatten, layers.Reshape, layers.Identity),
    *(layers.Rescaling, layers.Resizing, layers.Normalization, layers.BatchNormalization),
    *(layers.Activation, layers.ReLU, layers.LeakyReLU, layers.ELU, layers.PReLU),
    *(layers.RandomFlip, layers.RandomRotation, layers.RandomZoom, layers.RandomTranslation),
    *(layers.Dropout, layers.SpatialDropout1D, layers.SpatialDropout2D),
    *(layers.Add, layers.Subtract, layers.Multiply, layers.Average),
    *(layers.SimpleRNN, layers.LSTM, layers.GRU, layers.Bidirectional),
    *graph.operation_classes("numpy.Add", "numpy.Subtract", "numpy.Multiply", "numpy.Divide"),
    *graph.operation_classes("numpy.TrueDivide", "numpy.Log", "numpy.Maximum", "numpy.Minimum"),
    *graph.operation_classes("numpy.Greater", "numpy.NotEqual", "numpy.Isfinite", "numpy.Where"),
    *graph.operation_classes("core.Cast", "nn.Relu"),
}
_ALONG_AN_AXIS = {
    *(layers.Concatenate, layers.Softmax, layers.LayerNormalization, layers.GroupNormalization),
    *graph.operation_classes("numpy.Concatenate", "numpy.Stack", "numpy.Split"),
    *graph.operation_classes("numpy.ExpandDims", "numpy.Mean"),
}
_CELLS = {layers.SimpleRNNCell, layers.LSTMCell, layers.GRUCell}


def is_row_wise(model: keras.Model) -> bool:
    """Whether the model is a graph in which every step is known to keep rows apart."""
    if not graph.is_stock_graph(model):
        return False
    return all(map(is_row_wise_step, graph.steps_of(model)))


def is_row_wise_step(step: graph.GraphStep) -> bool:
    """Whether each row of the step's outputs is known to come from that row of its inputs alone.

    Every tensor must have the rows as its first axis, which is the only one of unknown size.
    """
    operation, tensors = step.operation, [*step.input_tensors, *step.outputs]
    if any(x.shape[:1] != (None,) or None in x.shape[1:] for x in tensors):
        return False
    if step.arguments.kwargs.get("training"):
        return False
    if isinstance(operation, keras.Model):
        return is_row_wise(operation)
    arguments = keras.tree.flatten(step.arguments.args)
    ranks = {len(x.shape) for x in arguments if isinstance(x, keras.KerasTensor)}
    # Broadcasting would line one tensor's rows up with another's columns. And `where` without its
    # two choices lists positions in the whole batch.
    if len(ranks) != 1 or any(x is None for x in arguments):
        return False
    rank = max(len(x.shape) for x in tensors)
    if type(operation) in _ALONG_AN_AXIS:
        axes = keras.tree.flatten(operation.axis)
        return bool(axes) and all(axis is not None and axis % rank for axis in axes)
    parts = layers_in(operation) if isinstance(operation, keras.Layer) else [operation]
    return all(_is_plain(part, rank) for part in parts)


def _is_plain(part: Any, rank: int) -> bool:
    """Whether a listed class is used without a setting that could reach across rows."""
    if type(part) not in _WITHIN_ROWS | _CELLS:
        return False
    if type(part) is layers.Dense and rank > 3:
        return False  # oneDNN can get this product wrong, which the vectorizer works around.
    functions = [getattr(part, name, None) for name in ("activation", "recurrent_activation")]
    constants = [getattr(part, name, 0) for name in ("scale", "offset")]
    return (
        all(rank > 1 and _is_stock(function) for function in functions if function is not None)
        and all(np.ndim(constant) < rank for constant in constants)
        and not getattr(part, "stateful", False)
        and getattr(part, "quantization_mode", None) is None
    )


def _is_stock(activation: Any) -> bool:
    """Keras's own activations read the last axis at most."""
    return getattr(keras.activations, getattr(activation, "__name__", ""), None) is activation
