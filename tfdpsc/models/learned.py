"""Tells a model that is as its initializers left it from one that was fitted, adapted or loaded."""

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from scipy import stats

from tfdpsc.models.keras_internals import layers_in
from tfdpsc.models.keras_internals.layers import own_variables, was_given_vocabulary
from tfdpsc.models.loading import cloning

_LONGEST_TYPED_LIST = 60
_ADAPTABLE = (keras.layers.Normalization, keras.layers.Discretization, *cloning.LOOKUPS)


def layers_that_learned(model: keras.Model) -> Iterator[str]:
    """Names each layer that holds more than random draws and figures that a person typed."""
    doubtful = []
    for layer in layers_in(model):
        if isinstance(layer, _ADAPTABLE):
            if not _has_typed_content(layer):
                yield f"{layer.name} has statistics, bins or a vocabulary"
        elif not all(_is_as_drawn(layer, variable) for variable in own_variables(layer)):
            if type(layer).__module__.startswith("keras.src."):
                yield f"{layer.name} has weights that are not its initializer's"
            else:
                doubtful.append(layer)
    if int(getattr(getattr(model, "optimizer", None), "iterations", 0)):
        yield "its optimizer has made steps"
    # A layer of the user's own need not keep its initializers, so it is compared with a new one.
    for layer, fresh in cloning.with_fresh_layers(model) if doubtful else ():
        if layer in doubtful and not _are_alike(own_variables(layer), own_variables(fresh)):
            yield f"{layer.name} has weights that are not its initializer's"


def _is_as_drawn(layer: keras.Layer, variable: keras.Variable) -> bool:
    """A Keras initializer keeps its seed, and so draws the very same values again."""
    values = np.asarray(variable.numpy(), float)
    if len(distinct := np.unique(values)) <= 2 and _is_typed(distinct):
        return True
    for initializer in vars(layer).values():
        if isinstance(initializer, keras.initializers.Constant):
            continue  # Stored values, such as word vectors or the classes' log-odds.
        if isinstance(initializer, keras.Initializer):
            try:
                drawn = np.asarray(initializer(variable.shape, dtype=variable.dtype), float)
            except (ValueError, TypeError):  # It is another weight's, and takes no such shape.
                continue
            # A layer may scale its draws, as attention does by the size of its heads.
            scale = np.abs(values).max() / (np.abs(drawn).max() or 1)
            if np.allclose(values, scale * drawn, rtol=1e-5, atol=0):
                return True
    return False


def _are_alike(variables: list[keras.Variable], fresh: list[keras.Variable]) -> bool:
    def is_alike(own: np.ndarray, new: np.ndarray) -> bool:
        if np.array_equal(own, new) or len(np.unique(new)) <= 2 < new.size:
            return np.array_equal(own, new)
        return stats.ks_2samp(own.ravel(), new.ravel(), method="asymp").pvalue > 1e-6

    pairs = zip(variables, fresh, strict=False)
    return len(variables) == len(fresh) and all(is_alike(a.numpy(), b.numpy()) for a, b in pairs)


def _has_typed_content(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.Discretization):
        return layer.num_bins is None and _is_typed(layer.bin_boundaries)
    if isinstance(layer, keras.layers.Normalization):
        if layer.input_mean is not None:
            spreads = (layer.input_variance, np.sqrt(layer.input_variance))
            return _is_typed(layer.input_mean) and any(map(_is_typed, spreads))
        return not layer.built or not (
            np.any(layer.mean) or np.any(np.asarray(layer.variance) != 1)
        )
    size = len(layer.get_vocabulary(include_special_tokens=False))
    return was_given_vocabulary(layer) and size <= _LONGEST_TYPED_LIST


def _is_typed(values: Any) -> bool:
    """Whether all have at most four digits, as figures that were computed from data do not."""
    values = np.ravel(values).astype(float)
    return np.allclose(values, [float(f"{value:.4g}") for value in values], rtol=2e-7, atol=0)
