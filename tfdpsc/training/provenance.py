"""Finds statistics and vocabularies in a user's model that plainly come from the private records.

They would ship without noise, and an exact mean gives a record away to whoever knows the others.
These checks read the exact data, so they may only refuse or warn.
"""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import stats

from tfdpsc.data.checks.findings import FEWEST_HOLDERS
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import InputError
from tfdpsc.models.input_spec import input_spec, made_finite
from tfdpsc.models.loading.cloning import LOOKUPS
from tfdpsc.models.preprocessing import Adaptable
from tfdpsc.training.features import input_blocks

_BY_CHANCE = 1e-6
_MOST_JOINT_FEATURES = 256
_FEWEST_LONE_VALUES = 10
_FEWEST_PAIRS = 100


def require_public(layers: Iterable[Adaptable], records: Sequence[Records], schema: Schema) -> None:
    """Refuses the layers that hold what `adapt` would find on these records, all taken together."""
    problems = []
    for found in layers:
        if found.feed is None or found.is_blank:
            continue
        name, inputs = found.layer.name, _inputs(found.feed, records, schema)
        if isinstance(found.layer, keras.layers.Normalization):
            if _has_their_means(found, inputs):
                problems.append(
                    f"{name} holds this data's mean and variance. Leave `adapt` out: a "
                    "Normalization layer that was never adapted is adapted privately, within ε."
                )
        elif _has_their_values(found.layer, np.concatenate(list(inputs))):
            problems.append(
                f"{name} holds this data's own vocabulary or bins. List values that you know "
                "without looking at the records, or use Hashing, or give the raw column to a "
                "model without this layer, whose encoding is then found privately."
            )
    if problems:
        listed = "".join(f"\n  - {problem}" for problem in problems)
        raise InputError(f"The model would ship figures from the data with no protection:{listed}")


def rare_values(
    layers: Iterable[Adaptable], records: Sequence[Records], schema: Schema
) -> Iterator[str]:
    """Finds a listed value that only a few records hold, as a list that was made from them has."""
    for found in layers:
        if found.feed is not None and isinstance(found.layer, LOOKUPS[:2]):
            counts = _counts(np.concatenate(list(_inputs(found.feed, records, schema))))
            for value in found.layer.get_vocabulary(include_special_tokens=False):
                if 0 < counts[str(value)] < FEWEST_HOLDERS:
                    yield f"{found.layer.name} lists {str(value)!r}, which few records have"


def _counts(inputs: np.ndarray) -> collections.Counter[str]:
    return collections.Counter(map(tf.compat.as_str_any, inputs.ravel().tolist()))


def _inputs(feed: keras.Model, records: Sequence[Records], schema: Schema) -> Iterator[np.ndarray]:
    @tf.function(input_signature=[input_spec(schema)], autograph=False)
    def compute(inputs: tf.Tensor) -> tf.Tensor:
        return feed(made_finite(inputs, schema)[0], training=False)

    for part in records:
        yield from (compute(block).numpy() for block in input_blocks(part, schema))


def _has_their_means(found: Adaptable, inputs: Iterable[np.ndarray]) -> bool:
    """Whether the layer's means are nearer to the data's than those of any other sample could be.

    Another sample's mean differs from this one's by at least this one's standard error, whereas a
    part of the data, or a larger set that holds it, can come much nearer.
    """
    held, variance = (np.ravel(v).astype(float) for v in (found.layer.mean, found.layer.variance))
    scale, joint = np.sqrt(np.maximum(variance, 1e-14)), slice(_MOST_JOINT_FEATURES)
    count, sums, squares, products = 0, 0.0, 0.0, 0.0
    for block in inputs:
        scaled = (found.by_feature(block) - held) / scale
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
    spreads, directions = np.linalg.eigh(covariance)
    is_real = spreads > 1e-6 * spreads.max()
    distance = count * np.sum((gaps[joint] @ directions[:, is_real]) ** 2 / spreads[is_real])
    return bool(stats.chi2.cdf(distance, is_real.sum()) < _BY_CHANCE)


def _has_their_values(layer: keras.Layer, inputs: np.ndarray) -> bool:
    """Whether `adapt` gives the same again, or the vocabulary has many lone values and no stray."""
    config = layer.get_config()
    if isinstance(layer, keras.layers.Discretization):
        own = layer.bin_boundaries
        twin = type(layer)(num_bins=len(own) + 1, epsilon=config["epsilon"])
        twin.adapt(inputs)
        is_apart = len(np.unique(inputs)) > 10 * len(own)  # Few values give round quantiles.
        return is_apart and np.allclose(twin.bin_boundaries, own, rtol=1e-5)
    forgotten = {"vocabulary": None, "idf_weights": None, "vocabulary_size": None}
    twin = type(layer)(**{**config, **forgotten})
    twin.adapt(tf.constant(inputs))
    own, theirs = (x.get_vocabulary(include_special_tokens=False) for x in (layer, twin))
    if own == theirs and config["vocabulary"] is None:
        return True
    if isinstance(layer, keras.layers.TextVectorization):
        return _is_in_their_order(own, theirs) or _has_their_words(
            set(own), _word_counts({**config, **forgotten}, inputs)
        )
    counts = _counts(inputs)
    held = [counts[str(value)] for value in own]
    return 0 not in held and held.count(1) >= _FEWEST_LONE_VALUES


def _is_in_their_order(own: list[str], theirs: list[str]) -> bool:
    """Whether the rarer words follow each other as here. In other texts, chance shuffles them."""
    pairs = set(itertools.pairwise(own[len(own) // 2 :]))
    return len(pairs & set(itertools.pairwise(theirs))) > max(_FEWEST_PAIRS, 0.8 * len(pairs))


def _word_counts(config: dict[str, Any], texts: np.ndarray) -> dict[str, int]:
    """Counts the tokens that a TextVectorization layer with this config finds, however rare."""
    unlimited = {"max_tokens": None, "pad_to_max_tokens": False, "output_sequence_length": None}
    as_ids = {"output_mode": "int", "ragged": True, "sparse": False}
    twin = keras.layers.TextVectorization(**{**config, **unlimited, **as_ids})
    twin.adapt(tf.constant(texts))
    ids = twin(tf.constant(texts))
    counts = np.bincount(np.ravel(getattr(ids, "flat_values", ids)))
    return dict(zip(twin.get_vocabulary()[2:], counts[2:].tolist(), strict=False))


def _has_their_words(vocabulary: set[str], counts: dict[str, int]) -> bool:
    """Whether a vocabulary comes from a part of these texts, or from a set that holds them.

    One from other texts has many words that these lack, and lacks many that these have only once.
    """
    lone = {word for word, count in counts.items() if count == 1}
    held, strays = len(lone & vocabulary), len(vocabulary - counts.keys())
    is_from_a_part = strays <= held / 20
    is_from_more = held >= 0.98 * len(lone) and strays < len(vocabulary) / 2
    return held >= _FEWEST_LONE_VALUES and (is_from_a_part or is_from_more)
