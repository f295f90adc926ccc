"""From raw inputs to scores and decisions. Calibration and the export run this same graph."""

import dataclasses
import functools
import operator
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfdpsc.data.records import Records
from tfdpsc.data.schema import ModelInputs, Schema
from tfdpsc.models.input_spec import checked, frozen_fingerprint, graph_on_inputs, valid_ids
from tfdpsc.selection import noisy_counts
from tfdpsc.selection.rules import Rule
from tfdpsc.selection.scores import Member, Method, ModelOutputs, disagreements, make_method
from tfdpsc.training.features import input_blocks
from tfdpsc.training.isolation import isolated_call


@dataclasses.dataclass(frozen=True)
class RowScores:
    """One method's results for some rows.

    Attributes:
        score: Lower is surer, [rows].
        top_class: The likeliest class, [rows].
        logits: [rows, classes], and NaN for a broken input. Empty, unless they were kept.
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
        self._feature_keys = [frozen_fingerprint(one.network.frozen_features) for one in members]
        self._methods: dict[str, Method] = {}
        self._graphs: dict[tuple[Method, ...], Any] = {}

    def method(self, name: str, *settings: Any) -> Method:
        """Returns `make_method`'s for these members: always the same one, so it is traced once."""
        method = make_method(name, self.members, *settings)
        return self._methods.setdefault(repr((name, settings)), method)

    def decide(
        self, inputs: Any, method: Method, rule: Rule, is_readable: tf.Tensor | bool = True
    ) -> dict[str, tf.Tensor]:
        """Returns the serving outputs. Rows that were not readable are rejected."""
        ((logits, score),), bound = self._graph(method)(inputs), np.float32(method.bound)
        score = tf.where(is_readable, score, 2 * bound)
        decided = rule.decide(tf.where(score[:, None] > bound, np.nan, logits), score)
        decided["label"] = tf.gather(["", *self.schema.classes], decided["prediction"] + 1)
        return decided

    def logits(self, inputs: Any, method: Method) -> tf.Tensor:
        """Returns the logits that the rule gets, even for a row that a check rejects."""
        return self._graph(method)(inputs)[0][0]

    def score(
        self,
        blocks: Iterable[ModelInputs],
        methods: Mapping[str, Method],
        with_logits: Collection[str] = (),
    ) -> dict[str, RowScores]:
        """Scores all rows in one pass. Only the first method and those named keep their logits."""
        graph, kept = self._graph(*methods.values()), {next(iter(methods)), *with_logits}
        # These grow in place, where a list of parts would be held twice to join it.
        buffers = {name: (bytearray(), bytearray(), bytearray()) for name in methods}
        for inputs in self._pieces(blocks):
            for name, (logits, score) in zip(methods, graph(inputs), strict=True):
                scores, top_classes, all_logits = buffers[name]
                is_broken = score.numpy()[:, None] > np.float32(methods[name].bound)
                scores += score.numpy().tobytes()
                top_classes += np.argmax(tf.nn.softmax(np.where(is_broken, 0, logits)), 1).tobytes()
                if name in kept:
                    all_logits += np.where(is_broken, np.float32("nan"), logits).tobytes()
        dtypes: Any = np.float32, np.intp, (np.float32, len(self.schema.classes))
        return {name: RowScores(*map(np.frombuffer, buffers[name], dtypes)) for name in methods}

    def score_records(
        self, records: Records, methods: Mapping[str, Method], with_logits: Collection[str] = ()
    ) -> tuple[np.ndarray, dict[str, RowScores]]:
        """Returns the records' class indices and their scores, as calibration counts them."""
        assert records.labels is not None
        blocks = input_blocks(records, self.schema, to_decide=True)
        return self.schema.label_indices(records.labels), self.score(blocks, methods, with_logits)

    def disagreement_rates(self, records: Records) -> list[list[float]]:
        """Returns, for each member and checkpoint, how often its label is not the final one."""

        @functools.partial(graph_on_inputs, schema=self.schema)
        def graph(inputs: Any) -> list[tf.Tensor]:
            outputs, _ = self._outputs(inputs)
            return [disagreements(one, np.arange(len(one.member.positions))) for one in outputs]

        by_member = zip(*map(graph, self._pieces(input_blocks(records, self.schema))), strict=True)
        return [np.concatenate(marks).mean(axis=0).tolist() for marks in by_member]

    def _pieces(self, blocks: Iterable[ModelInputs]) -> Iterator[ModelInputs]:
        """Divides the blocks further, since a row has a logit for each class and checkpoint."""
        width = len(self.schema.classes) * sum(len(member.positions) for member in self.members)
        for inputs in blocks:
            for rows in noisy_counts.blocks(len(tf.nest.flatten(inputs)[0]), width):
                yield tf.nest.map_structure(operator.itemgetter(rows), inputs)

    def _graph(self, *methods: Method) -> Any:
        """Returns the one function that gives each method's logits and scores.

        So an export holds one copy of the model. A broken row scores twice the method's bound.
        """
        for method in methods:  # A function that makes variables is traced twice.
            for member, chosen in zip(self.members, method.checkpoints, strict=False):
                member.stacked(chosen)

        def graph(inputs: Any) -> list[tuple[tf.Tensor, tf.Tensor]]:
            (outputs, is_valid), results = self._outputs(inputs), []
            for method in methods:
                (logits, score), bound = method.score(outputs), np.float32(method.bound)
                is_finite = tf.reduce_all(tf.math.is_finite(logits), 1) & tf.math.is_finite(score)
                score = tf.clip_by_value(score, 0.0, bound)
                results.append((logits, tf.where(is_valid & is_finite, score, 2 * bound)))
            return results

        return self._graphs.setdefault(methods, graph_on_inputs(graph, self.schema))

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
