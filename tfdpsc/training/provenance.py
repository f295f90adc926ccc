"""What a user's model holds that came from data: weights, statistics, vocabularies and id ranges.

What came from the private records would ship without noise, and an exact mean gives a record away
to whoever knows the others. These checks read the exact data, so they may only refuse or warn.
"""

import collections
import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import stats

from tfdpsc.data.findings import FEWEST_HOLDERS, MOST_JOINT_FEATURES, is_nearer_than_chance
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models import loading
from tfdpsc.models.frozen_prefix import PACKED
from tfdpsc.models.input_spec import input_spec, made_finite
from tfdpsc.models.keras_internals import direct_variables, has_vocabulary_in_config, layers_in
from tfdpsc.models.network import Adaptable, Network, adaptable_layers
from tfdpsc.training.features import input_blocks

_LOG = logging.getLogger(__name__)
_FORGOTTEN = {"vocabulary": None, "idf_weights": None, "vocabulary_size": None}
_FEWEST_LONE_VALUES, _FEWEST_PAIRS, _MOST_TIES = 10, 100, 10
_LONGEST_TYPED_LIST = 60
# The frozen layers may be a large backbone, so only a sample goes through them.
_MOST_VALUES, _FEWEST_ROWS = 1 << 19, 32


def require_public(
    network: Network, splits: Iterable[Records], schema: Schema, declared: bool = False
) -> list[str]:
    """Refuses the layers that hold what `adapt` would find on these records, all taken together.

    A vocabulary that is `declared` public passes, unless other data could hardly have given it.
    Returns the weaker traces: listed values that few records hold, as a list made from them has.
    """
    layers = adaptable_layers(network)
    records, traces = list(splits) if layers else [], []
    for adaptable in layers:
        layer = adaptable.layer
        if adaptable.feed is None and adaptable.is_blank:
            _LOG.warning(
                "%s: never adapted, and so does nothing. To have it adapted privately, put it "
                "before the first trained layer and outside any layer of your own.",
                layer.name,
            )
        if adaptable.feed is None or adaptable.is_blank:
            continue
        blocks = _inputs(adaptable.feed, records, schema)
        if isinstance(layer, keras.layers.Normalization):
            if _has_their_means(adaptable, blocks):
                raise InputError(
                    f"{layer.name} holds this data's mean and variance, which would ship with no "
                    "protection. Leave `adapt` out, and the layer is adapted privately, within ε."
                )
        elif _has_their_values(layer, inputs := np.concatenate(list(blocks)), declared):
            raise InputError(
                f"{layer.name} holds this data's own vocabulary or bins, which would ship with no "
                "protection. List values that you know without the records, or use Hashing, or "
                "leave the layer out, and the raw column's encoding is found privately."
            )
        elif isinstance(layer, loading.VALUE_LOOKUPS):
            rare = (v for v, n in _held(layer, inputs).items() if 0 < n < FEWEST_HOLDERS)
            traces += [f"{layer.name} lists {value!r}, which few records have" for value in rare]
    return traces


def _held(lookup: keras.Layer, inputs: np.ndarray) -> dict[str, int]:
    """Counts each value of a lookup layer's vocabulary in its inputs."""
    counts = collections.Counter(map(tf.compat.as_str_any, inputs.ravel().tolist()))
    return {str(v): counts[str(v)] for v in lookup.get_vocabulary(include_special_tokens=False)}


def _inputs(feed: keras.Model, records: Sequence[Records], schema: Schema) -> Iterator[np.ndarray]:
    @tf.function(input_signature=[input_spec(schema)], autograph=False)
    def compute(inputs: tf.Tensor) -> tf.Tensor:
        return feed(made_finite(inputs, schema)[0], training=False)

    for part in records:
        yield from (compute(block).numpy() for block in input_blocks(part, schema))


def _has_their_means(adaptable: Adaptable, inputs: Iterable[np.ndarray]) -> bool:
    """Whether the layer's means are nearer to the data's than those of any other sample could be.

    Another sample's mean differs from this one's by at least this one's standard error, whereas a
    part of the data, or a larger set that holds it, can come much nearer.
    """
    layer = adaptable.layer
    held, variance = np.ravel(layer.mean).astype(float), np.ravel(layer.variance).astype(float)
    scale, joint = np.sqrt(np.maximum(variance, 1e-14)), slice(MOST_JOINT_FEATURES)
    count, sums, squares, products = 0, 0.0, 0.0, 0.0
    for block in inputs:
        scaled = (adaptable.by_feature(block) - held) / scale
        by_row = scaled.mean(axis=1)
        count, sums = count + len(by_row), sums + by_row.sum(axis=0)
        squares += np.square(scaled).mean(axis=1).sum(axis=0)
        products += by_row[:, joint].T @ by_row[:, joint]
    gaps, varies = np.asarray(sums / count), variance > 1e-12
    # A hundredth of the standard error, with room for float32 and for dividing by N − 1.
    near = 0.01 / np.sqrt(count) + 1e-6 * np.abs(held) / scale
    is_exact = (np.abs(gaps) < near) & (np.abs(squares / count - 1) < 5 * near + 2 / count)
    if varies.any() and is_exact[varies].mean() > 0.9:
        return True
    covariance = products / count - np.outer(gaps[joint], gaps[joint])
    return is_nearer_than_chance(gaps[joint], covariance, count)


def _has_their_values(layer: keras.Layer, inputs: np.ndarray, declared: bool) -> bool:
    """Whether `adapt` gives the same again, or the vocabulary has many lone values and no stray."""
    if isinstance(layer, keras.layers.Discretization):
        bins = layer.bin_boundaries
        twin = _adapted(layer, inputs, bin_boundaries=None, num_bins=len(bins) + 1)
        is_apart = len(np.unique(inputs)) > 10 * len(bins)  # Few values give round quantiles.
        return is_apart and np.allclose(twin.bin_boundaries, bins, rtol=1e-5)
    twin = _adapted(layer, inputs, **_FORGOTTEN)
    stored, adapted = (x.get_vocabulary(include_special_tokens=False) for x in (layer, twin))
    is_same = stored == adapted and layer.get_config()["vocabulary"] is None
    if isinstance(layer, keras.layers.TextVectorization):
        # In other texts, chance shuffles the order of the rarer words.
        pairs = set(itertools.pairwise(stored[len(stored) // 2 :]))
        in_order = len(pairs.intersection(itertools.pairwise(adapted)))
        is_same |= in_order > max(_FEWEST_PAIRS, 0.8 * len(pairs))
        return is_same or _has_their_words(layer, set(stored), inputs)
    held = list(_held(layer, inputs).values())
    # Any sample has the common values, and in this order but for those of about equal counts.
    ties = sum(more - less < math.sqrt(more + less) for more, less in itertools.pairwise(held))
    if is_same and not (declared and min(held) >= FEWEST_HOLDERS and ties < _MOST_TIES):
        return True
    return 0 not in held and held.count(1) >= _FEWEST_LONE_VALUES


def _adapted(layer: keras.Layer, inputs: np.ndarray, **changes: Any) -> keras.Layer:
    """Returns a new layer with these changes to its config, which is adapted to the inputs."""
    twin = type(layer)(**layer.get_config() | changes)
    twin.adapt(tf.constant(inputs))
    return twin


def _has_their_words(layer: keras.Layer, vocabulary: set[str], texts: np.ndarray) -> bool:
    """Whether a vocabulary comes from a part of these texts, or from a set that holds them.

    One from other texts has many words that these lack, and lacks many that these have only once.
    """
    unlimited = {"max_tokens": None, "pad_to_max_tokens": False, "output_sequence_length": None}
    as_ids = {"output_mode": "int", "ragged": True, "sparse": False}
    twin = _adapted(layer, texts, **_FORGOTTEN, **unlimited, **as_ids)
    ids, words = twin(tf.constant(texts)), twin.get_vocabulary()
    counts = np.bincount(np.ravel(getattr(ids, "flat_values", ids)))
    lone = {word for word, count in zip(words[2:], counts[2:], strict=False) if count == 1}
    held, strays = len(lone & vocabulary), len(vocabulary.difference(words))
    is_from_more = held >= 0.98 * len(lone) and strays < len(vocabulary) / 2
    return held >= _FEWEST_LONE_VALUES and (strays <= held / 20 or is_from_more)


def layers_that_learned(model: keras.Model) -> Iterator[str]:
    """Names each layer that holds more than random draws and figures that a person typed."""
    fresh = functools.cache(lambda: dict(loading.with_fresh_layers(model)))
    for layer in layers_in(model):
        variables = direct_variables(layer)
        if isinstance(layer, loading.ADAPTABLE):
            if not _has_typed_content(layer):
                yield f"{layer.name} has statistics, bins or a vocabulary"
        elif isinstance(layer, keras.layers.Rescaling):
            if not _has_typed_scale(layer):
                yield f"{layer.name} has a computed scale or offset"
        elif not all(_is_as_drawn(layer, variable) for variable in variables):
            # The user's own layer need not keep its initializers, so it is compared with a new one.
            is_stock = type(layer).__module__.startswith("keras.src.")
            if is_stock or not _are_alike(variables, direct_variables(fresh().get(layer, layer))):
                yield f"{layer.name} has weights that are not its initializer's"
    if int(getattr(getattr(model, "optimizer", None), "iterations", 0)):
        yield "its optimizer has made steps"


def _is_as_drawn(layer: keras.Layer, variable: keras.Variable) -> bool:
    """A Keras initializer keeps its seed, and so draws the very same values again."""
    values = np.asarray(variable.numpy(), float)
    if len(distinct := np.unique(values)) <= 2 and _is_typed(distinct):
        return True
    for initializer in vars(layer).values():
        # A constant holds stored values, such as word vectors or the classes' log-odds.
        is_stored = isinstance(initializer, keras.initializers.Constant)
        if is_stored or not isinstance(initializer, keras.Initializer):
            continue
        with contextlib.suppress(ValueError, TypeError):  # Another weight's takes no such shape.
            drawn = np.asarray(initializer(variable.shape, dtype=variable.dtype), float)
            # A layer may scale its draws, as attention does by the size of its heads. That rounds
            # the smallest ones. A lone value would be a multiple of any draw.
            largest = np.abs(values).max()
            scale = largest / (np.abs(drawn).max() or 1) if values.size > 1 else 1
            if np.allclose(values, scale * drawn, rtol=0, atol=1e-6 * largest):
                return True
    return False


def _are_alike(variables: list[keras.Variable], fresh: list[keras.Variable]) -> bool:
    def is_alike(old: np.ndarray, new: np.ndarray) -> bool:
        if np.array_equal(old, new) or len(np.unique(new)) <= 2 < new.size:
            return np.array_equal(old, new)
        return stats.ks_2samp(old.ravel(), new.ravel(), method="asymp").pvalue > 1e-6

    pairs = zip(variables, fresh, strict=False)
    return len(variables) == len(fresh) and all(is_alike(a.numpy(), b.numpy()) for a, b in pairs)


def _has_typed_content(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.layers.Discretization):
        return layer.num_bins is None and _is_typed(layer.bin_boundaries)
    if isinstance(layer, keras.layers.Normalization):
        if layer.input_mean is not None:
            spreads = (layer.input_variance, np.sqrt(layer.input_variance))
            return _is_typed(layer.input_mean) and any(map(_is_typed, spreads))
        return not layer.built or Adaptable(layer, None).is_blank
    size = len(layer.get_vocabulary(include_special_tokens=False))
    return has_vocabulary_in_config(layer) and size <= _LONGEST_TYPED_LIST


def _has_typed_scale(layer: keras.layers.Rescaling) -> bool:
    """Takes 1/255 and 1/65535 as typed, and an offset such as −0.485/0.229."""
    scale, offset = np.asarray(layer.scale, float), np.asarray(layer.offset, float)
    divisor = 1 / np.where(scale == 0, 1, scale)
    is_round = _is_typed(scale) or _is_typed(divisor) or np.allclose(divisor, 65535)
    return bool(is_round and (_is_typed(offset) or _is_typed(offset * divisor)))


def require_typed_weights(weights: Mapping[str, float], records: Records, schema: Schema) -> None:
    """Refuses weights of unknown classes, and those that come from the classes' exact counts."""
    indices = schema.label_indices(list(weights))
    if unknown := list(itertools.compress(weights, indices < 0)):
        raise InputError(f"class_weights names {unknown[0]!r}, which is not one of the classes.")
    by_class = np.ones(len(schema.classes))
    by_class[indices] = list(weights.values())
    labels = schema.label_indices(np.asarray(records.labels))
    counts = np.bincount(labels[labels >= 0], minlength=len(by_class)).clip(min=1)
    products, errors = counts * by_class, 3 * np.sqrt(counts) * by_class
    if max(products - errors) <= min(products + errors) and not _is_typed(by_class):
        raise InputError(
            "The class weights seem to come from the exact counts of the classes, so that each "
            "record changes the weight of all the others. Give --class_weights=balanced, which "
            "counts privately, or round weights that you would choose without the data."
        )


def _is_typed(values: Any) -> bool:
    """Whether all have at most four digits, as figures that were computed from data do not."""
    values = np.ravel(values).astype(float)
    return np.allclose(values, [float(f"{value:.4g}") for value in values], rtol=2e-7, atol=0)


def require_known_ids(network: Network, records: Records, schema: Schema) -> None:
    """Refuses records of which an evenly spread sample has an id that its Embedding lacks.

    Such a record would add nothing to training, in silence.
    """
    if network.head.inputs[0].name != PACKED:
        return
    size = len(schema.columns) or math.prod(schema.input_shape)
    step = math.ceil(len(records) / max(_FEWEST_ROWS, _MOST_VALUES // size))
    sample, unknown = records.take(slice(None, None, max(step, 1))), 0
    for block in input_blocks(sample, schema):
        inputs, _ = made_finite(tf.nest.map_structure(tf.constant, block), schema)
        unknown += np.isnan(network.frozen_features(inputs, training=False)).any(axis=1).sum()
    if unknown:
        raise InputError(
            f"Of {len(sample):,} records looked at, {unknown:,} have an id that its Embedding "
            "lacks, or give NaN before the first trained layer. Ids must run from 0 to "
            "input_dim − 1, and a lookup layer adds one for unknown values. Raise input_dim, or "
            "put a Hashing layer in front."
        )
