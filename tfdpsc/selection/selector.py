"""From raw inputs to scores and decisions. Calibration and the export run this same graph."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdpsc.data.records import Records
from tfdpsc.data.schema import ModelInputs, Schema
from tfdpsc.models.input_spec import checked, frozen_fingerprint, input_spec, valid_ids
from tfdpsc.selection.rules import Rule
from tfdpsc.selection.scores import Member, Method, ModelOutputs, disagreements
from tfdpsc.training.features import input_blocks
from tfdpsc.training.isolation import isolated_call


@dataclasses.dataclass(frozen=True)
class RowScores:
    """One method's results for some rows.

    Attributes:
        score: Lower is surer, [rows].
        top_class: The likeliest class, [rows].
        logits: [rows, classes], and NaN for a broken input.
    """

    score: np.ndarray
    top_class: np.ndarray
    logits: np.ndarray


class Selector:
    """Scores inputs with a run's trained members, and accepts or rejects them.

    Frozen features that members share are computed once. A row's results depend on no other row,
    whatever the members' layers do, which the noisy calibration counts assume.
    """

    def __init__(self, schema: Schema, members: Sequence[Member]) -> None:
        self.schema, self.members = schema, members
        self._feature_keys = [
            frozen_fingerprint(member.network.frozen_features) for member in members
        ]
        self._graphs: dict[Method, Any] = {}

    def decide(
        self, inputs: Any, method: Method, rule: Rule, is_readable: tf.Tensor | bool = True
    ) -> dict[str, tf.Tensor]:
        """Returns the serving outputs. Rows that were not readable are rejected."""
        logits, score, is_valid = self._graph(method)(inputs)
        decided = rule.decide(*_marked(method, logits, score, is_valid & is_readable))
        return {
            **decided,
            "label": tf.gather(["", *self.schema.classes], decided["prediction"] + 1),
        }

    def logits(self, inputs: Any, method: Method) -> tf.Tensor:
        """Returns the logits that the rule gets, even for a row that a check rejects."""
        return self._graph(method)(inputs)[0]

    def score(
        self, blocks: Iterable[ModelInputs], methods: Mapping[str, Method]
    ) -> dict[str, RowScores]:
        """Scores all rows with all methods in one pass."""

        def graph(inputs: Any) -> dict[str, list[tf.Tensor]]:
            outputs, is_valid = self._outputs(inputs)
            scored = {name: _marked(m, *m.score(outputs), is_valid) for name, m in methods.items()}
            return {name: [s, _top_class(logits), logits] for name, (logits, s) in scored.items()}

        return {name: RowScores(*arrays) for name, arrays in self._over(blocks, graph).items()}

    def score_records(
        self, records: Records, methods: Mapping[str, Method]
    ) -> tuple[np.ndarray, dict[str, RowScores]]:
        """Returns the records' class indices and their scores, as calibration counts them."""
        assert records.labels is not None
        blocks = input_blocks(records, self.schema, to_decide=True)
        return self.schema.label_indices(records.labels), self.score(blocks, methods)

    def disagreement_rates(self, blocks: Iterable[ModelInputs]) -> list[list[float]]:
        """Returns, for each member and checkpoint, how often its label is not the final one."""

        def graph(inputs: Any) -> list[tf.Tensor]:
            outputs, _ = self._outputs(inputs)
            return [disagreements(e, np.arange(len(e.member.positions))) for e in outputs]

        return [marks.mean(axis=0).tolist() for marks in self._over(blocks, graph)]

    def _graph(self, method: Method) -> Any:
        """Returns one function for each method, so that an export holds one copy of the model."""

        def graph(inputs: Any) -> tuple[tf.Tensor, ...]:
            outputs, is_valid = self._outputs(inputs)
            return *method.score(outputs), is_valid

        function = tf.function(graph, input_signature=[input_spec(self.schema)], autograph=False)
        return self._graphs.setdefault(method, function)

    def _over(self, blocks: Iterable[ModelInputs], graph: Any) -> Any:
        function = tf.function(graph, input_signature=[input_spec(self.schema)], autograph=False)
        results = [function(inputs) for inputs in blocks]
        if not results:
            return tf.nest.map_structure(
                lambda values: values.numpy()[:0], function(self.schema.synthetic_inputs(1))
            )
        return tf.nest.map_structure(lambda *parts: np.concatenate(parts), *results)

    def _outputs(self, inputs: Any) -> tuple[list[ModelOutputs], tf.Tensor]:
        inputs, faults = checked(inputs, self.schema)
        is_valid = ~functools.reduce(tf.logical_or, faults.values())
        features: dict[str, tf.Tensor] = {}
        for key, member in zip(self._feature_keys, self.members, strict=True):
            if key not in features:
                computed = isolated_call(member.network.frozen_features, inputs)
                features[key], is_known = valid_ids(computed, member.network.head)
                is_valid &= is_known
        pairs = zip(self.members, self._feature_keys, strict=True)
        return [ModelOutputs(member, features[key]) for member, key in pairs], is_valid


def _marked(
    method: Method, logits: tf.Tensor, score: tf.Tensor, is_valid: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns logits and scores. A broken row gets NaN logits and a score past any bound."""
    is_valid &= tf.reduce_all(tf.math.is_finite(logits), axis=1) & tf.math.is_finite(score)
    logits = tf.where(is_valid[:, None], logits, np.nan)
    bound = np.float32(method.bound)
    return logits, tf.where(is_valid, tf.clip_by_value(score, 0.0, bound), 2 * bound)


def _top_class(logits: tf.Tensor) -> tf.Tensor:
    return tf.argmax(tf.nn.softmax(tf.where(tf.math.is_nan(logits), 0.0, logits)), axis=1)
