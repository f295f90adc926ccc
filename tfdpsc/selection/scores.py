"""The selection methods' scores. Each says, row by row, how doubtful a prediction is.

A new score is a function here, with an entry in `make_method` and a name in `settings.METHODS`.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tfdpsc.errors import InputError
from tfdpsc.models import graph
from tfdpsc.models.keras_internals import layers_in, patched
from tfdpsc.models.network import Network
from tfdpsc.models.row_wise import is_row_wise
from tfdpsc.selection.losses import SELECTOR_SCALE
from tfdpsc.selection.settings import LossSettings, ScoreSettings
from tfdpsc.training.checkpoints import Checkpoint
from tfdpsc.training.isolation import isolated_call

# The logits that give the prediction, [rows, classes], and the score, [rows]. Lower is surer.
ScoredLogits = tuple[tf.Tensor, tf.Tensor]
_STEEP_MARGIN = 60.0
_LEAST_WEIGHT = 1e-7  # Keeps SCTD's tie-break within float32.


def dropout_layers(model: keras.Model) -> list[keras.Layer]:
    """Lists the model's active Dropout layers, nested ones too."""
    return [one for one in layers_in(model) if isinstance(one, keras.layers.Dropout) and one.rate]


class Member:
    """One trained model of a run: its network at the last step, and the checkpoints before.

    Attributes:
        positions: Each checkpoint's t/T. The last is 1.
    """

    def __init__(self, network: Network, checkpoints: Sequence[Checkpoint]) -> None:
        self.network, self._checkpoints = network, checkpoints
        self.positions = np.array([c.updates / checkpoints[-1].updates for c in checkpoints])
        self._chain = _dense_chain(network.head)
        self._variables: dict[tuple[int, ...], list[tf.Variable]] = {}

    def stacked(self, chosen: np.ndarray) -> list[tf.Variable]:
        """Returns the chosen checkpoints' weights. So an export holds only those that it reads."""
        if (key := tuple(chosen)) not in self._variables:
            each = zip(*(self._checkpoints[index].weights for index in chosen), strict=True)
            weights = [np.stack(values) for values in each]
            if self._chain:  # With the weights on the left, small batches run a fifth faster.
                weights[0] = weights[0].transpose(0, 2, 1).reshape(-1, weights[0].shape[1])
            with tf.init_scope():
                self._variables[key] = [tf.Variable(w, trainable=False) for w in weights]
        return self._variables[key]

    def run_checkpoints(self, features: tf.Tensor, chosen: np.ndarray) -> tf.Tensor:
        """Returns the chosen checkpoints' outputs, [rows, checkpoints, outputs]."""
        stacked = [tf.convert_to_tensor(variable) for variable in self.stacked(chosen)]
        if not self._chain:
            one = functools.partial(isolated_call, self.network.head, features)
            return tf.transpose(tf.map_fn(one, stacked, fn_output_signature=tf.float32), [1, 0, 2])
        # Plain Dense layers run all checkpoints as one matrix product a layer.
        first, bias, *rest = stacked
        values = tf.matmul(first, tf.reshape(features, [-1, first.shape[1]]), transpose_b=True)
        values = tf.reshape(tf.transpose(values), [-1, *bias.shape])
        values = self._chain[0].activation(values + bias)
        for layer, kernel, bias in zip(self._chain[1:], rest[::2], rest[1::2], strict=True):
            values = layer.activation(tf.einsum("rti,tio->rto", values, kernel) + bias)
        return values


class ModelOutputs:
    """What one member outputs for one batch of features, computed once and only on request."""

    def __init__(self, member: Member, features: tf.Tensor) -> None:
        self.member, self._features = member, features
        self._head, self._classes = member.network.head, member.network.num_classes
        self._histories: dict[tuple[int, ...], tf.Tensor] = {}

    @functools.cached_property
    def outputs(self) -> tf.Tensor:
        """The last network's logits and extra outputs."""
        return isolated_call(self._head, self._features)

    @functools.cached_property
    def logits(self) -> tf.Tensor:
        return self.outputs[:, : self._classes]

    def history(self, chosen: np.ndarray) -> tf.Tensor:
        """The chosen checkpoints' logits, [rows, checkpoints, classes]."""
        if (key := tuple(chosen)) not in self._histories:
            outputs = self.member.run_checkpoints(self._features, chosen)
            self._histories[key] = outputs[..., : self._classes]
        return self._histories[key]

    def dropped(self, passes: int) -> tf.Tensor:
        """The logits, [rows, passes, classes], under dropout masks that all rows share."""
        layers = dropout_layers(self._head)

        def one_pass(index: tf.Tensor) -> tf.Tensor:
            def masked(layer: Any, _: Any, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
                kept = tf.gather(_masks(layer, inputs.shape, passes, layers.index(layer)), index)
                return inputs * tf.cast(kept, inputs.dtype) / (1 - layer.rate)

            with patched(layers, masked):
                return isolated_call(self._head, self._features)[:, : self._classes]

        logits = tf.map_fn(one_pass, tf.range(passes), fn_output_signature=tf.float32)
        return tf.transpose(logits, [1, 0, 2])


def _dense_chain(head: keras.Model) -> list[keras.layers.Dense]:
    """Returns the head's Dense layers if it is nothing but a row of them on flat features."""
    operations = getattr(head, "operations", [])
    layers = [op for op in operations if type(op) is keras.layers.Dense]
    others = (keras.layers.InputLayer, keras.layers.Flatten, keras.layers.Dropout)
    expected = [id(weight) for layer in layers for weight in (layer.kernel, layer.bias)]
    is_plain = (
        layers
        and all(op in layers or type(op) in others for op in operations)
        and is_row_wise(head)  # An activation may be any function.
        and len(head.inputs) + len(graph.steps_of(head)) == len(operations)
        and expected == [id(variable) for variable in head.trainable_variables]
        and all(one.compute_dtype == "float32" and len(one.input.shape) == 2 for one in layers)
        and all(getattr(op, "data_format", "channels_last") == "channels_last" for op in operations)
    )
    return layers if is_plain else []


def _masks(layer: keras.layers.Dropout, shape: Any, passes: int, seed: int) -> np.ndarray:
    """Marks what a Dropout layer keeps of one row in each pass, whatever the batch."""
    wanted = (layer.noise_shape or (None,) * len(shape))[-len(shape) :]
    wanted = (1,) * (len(shape) - len(wanted)) + tuple(wanted)
    sizes = [w or size or 1 for w, size in zip(wanted[1:], shape[1:], strict=True)]
    # The legacy generator's stream is frozen, so every version draws the same masks.
    return np.random.RandomState(seed).random_sample((passes, *sizes)) >= layer.rate


@dataclasses.dataclass(frozen=True, eq=False)
class Method:
    """A selection method.

    Attributes:
        score: Scores each row on its own, from the outputs of a run's members.
        bound: The scores lie in [0, bound].
        checkpoints: Those that it reads of each member, from the first.
    """

    score: Callable[[Sequence[ModelOutputs]], ScoredLogits]
    bound: float = 1.0
    checkpoints: Sequence[np.ndarray] = ()


def make_method(
    name: str,
    members: Sequence[Member],
    loss: LossSettings,
    settings: ScoreSettings,
    disagreement_rates: Sequence[Sequence[float]] | None = None,
) -> Method:
    """Returns the score of this name, one of `settings.scores_of`.

    `disagreement_rates` holds each member's mean a_t on public data, for empirical weights.
    """
    name, _, coverage = name.partition("@")
    member = [f"{c:g}" for c in loss.sn_coverages].index(coverage) if coverage else 0
    if name in ("sctd", "sctd_soft", "de_sctd"):
        sctd = Sctd(members if name == "de_sctd" else members[:1], settings, disagreement_rates)
        if name == "sctd_soft":
            return Method(sctd.soft, float(sctd.weights[0].sum()) or 1.0, sctd.chosen)
        return Method(sctd.hard, sctd.bound, sctd.chosen)
    scores: dict[str, Any] = {
        "sr": functools.partial(softmax_response, member=member),
        "top_logit": top_logit,
        "mcdo": functools.partial(monte_carlo_dropout, passes=settings.mcdo_passes),
        "de": deep_ensemble,
        "dg/rejection": abstention,
        "sat/rejection": abstention,
        "sn/rejection": functools.partial(selector_output, member=member),
    }
    if (score := scores.get("sr" if name.endswith("/sr") else name)) is None:
        raise InputError(f"There is no score named {name!r}. Upgrade tfdpsc.")
    return Method(score)


def softmax_response(members: Sequence[ModelOutputs], member: int = 0) -> ScoredLogits:
    """1 − the top probability of one member (Geifman and El-Yaniv, 2017)."""
    logits = members[member].logits
    return logits, doubt(top_margin(logits))


def top_logit(members: Sequence[ModelOutputs]) -> ScoredLogits:
    """How far the top logit stands above the mean logit: the further, the surer.

    A foreign input may fit one class far better than the next, and yet fit none well. The softmax
    hides that, and the top logit shows it. It is measured from the mean because the loss never
    sees a shift of all the logits, so that shift holds only the initial weights and DP-SGD's noise.
    With two classes it ranks as the softmax response does.
    """
    logits = members[0].logits
    height = tf.reduce_mean(tf.reduce_max(logits, axis=1, keepdims=True) - logits, axis=1)
    # Logits have no fixed scale, and calibration's thresholds are fixed. This puts one of them
    # at every 1.4% of the height, from 0.007 to 3,600.
    return logits, doubt(tf.sqrt(height) - tf.math.rsqrt(height))


def monte_carlo_dropout(members: Sequence[ModelOutputs], passes: int) -> ScoredLogits:
    """1 − the top mean probability over fixed dropout masks (Gal and Ghahramani, 2016)."""
    return _mean_response(members[0].dropped(passes))


def deep_ensemble(members: Sequence[ModelOutputs]) -> ScoredLogits:
    """1 − the top mean probability over the members (Lakshminarayanan et al., 2017)."""
    return _mean_response(tf.stack([member.logits for member in members], axis=1))


def abstention(members: Sequence[ModelOutputs]) -> ScoredLogits:
    """p_⊥, the probability of the extra output that Deep Gamblers and SAT train."""
    logits, abstain = members[0].logits, members[0].outputs[:, -1]
    return logits, doubt(tf.reduce_logsumexp(logits, axis=1) - abstain)


def selector_output(members: Sequence[ModelOutputs], member: int) -> ScoredLogits:
    """1 − g, where g is the output of SelectiveNet's selector."""
    outputs = members[member]
    selector = SELECTOR_SCALE * outputs.outputs[:, outputs.logits.shape[1]]
    return outputs.logits, doubt(selector)


class Sctd:
    """Selective classification by training dynamics: late disagreement with the last checkpoint.

    The terms are v_t·a_t, where a_t is 1 if checkpoint t disagrees (Rabanser et al., 2022).

    Attributes:
        chosen: For each member, evenly spaced checkpoints that end with the last.
        weights: Their v_t.
        bound: Of the hard score.
    """

    def __init__(self, members: Sequence[Member], settings: ScoreSettings, rates: Any) -> None:
        self._settings, self.chosen, self.weights = settings, [], []
        for index, member in enumerate(members):
            count = len(member.positions)
            keep = min(settings.serve_checkpoints or count, count)
            chosen = -(-count * np.arange(1, keep + 1) // keep) - 1
            weights = member.positions[chosen] ** settings.sctd_k
            if settings.sctd_weighting == "empirical":
                weights = empirical_weights(np.array(rates[index])[chosen])
            self.chosen.append(chosen)
            self.weights.append(1 - weights if settings.sctd_weighting == "reversed" else weights)
        is_average, is_max = settings.sctd_form == "avg", settings.sctd_form == "max"
        self._terms = [v / (v.sum() or 1) if is_average else v for v in self.weights]
        # Half the least weight: under the paper's weights, less than any two sums differ by.
        steps = [max(v[v > 0].min() if v.any() else 1, _LEAST_WEIGHT) / 2 for v in self._terms]
        tops = [v.max() if is_max else v.sum() for v in self._terms]
        self._tie_step, self.bound = float(min(steps)), float(np.add(tops, steps).max())

    def hard(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        """The paper's score or, beside an ensemble's prediction, its members' mean score."""
        count = len(self.chosen)
        join = tf.reduce_max if self._settings.sctd_form == "max" else tf.reduce_sum
        each = zip(members, self.chosen, self._terms, strict=False)
        score = sum(join(disagreements(m, c) * v.astype(np.float32), 1) for m, c, v in each) / count
        last = members[0].history(self.chosen[0])[:, -1]
        logits = deep_ensemble(members)[0] if count > 1 else last
        if not self._settings.sctd_tie_break:
            return logits, score
        # Less than a step is added, in the order of the softmax response. Beside a score above
        # zero, float32 would round a tiny 1 − p away.
        margins = top_margin(logits)
        flatter = 1 / (1 + tf.math.softplus(margins))
        return logits, score + self._tie_step / count * tf.where(score > 0, flatter, doubt(margins))

    def soft(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        """Σ v_t·(1 − p_t), where p_t is checkpoint t's probability of the final label."""
        history = members[0].history(self.chosen[0])
        doubts = doubt(margin(history, tf.argmax(history[:, -1:], axis=-1)))
        return history[:, -1], tf.reduce_sum(doubts * self.weights[0].astype(np.float32), 1)


def empirical_weights(disagreement_rate: np.ndarray) -> np.ndarray:
    """Returns the weights that rank as Σ (a − e)² / var does, for a of mean e on public data.

    As a is 0 or 1, that sum is a constant plus Σ a·(1 − 2e) / var.
    """
    rate = np.clip(disagreement_rate, 1e-3, 0.5)
    return (1 - 2 * rate) / (rate * (1 - rate))


def disagreements(member_outputs: ModelOutputs, chosen: np.ndarray) -> tf.Tensor:
    """Returns a_t, [rows, checkpoints]: 1 where checkpoint t's label is not the last one's."""
    labels = tf.argmax(member_outputs.history(chosen), axis=-1)
    return tf.cast(tf.not_equal(labels, labels[:, -1:]), tf.float32)


def margin(logits: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
    """Returns log(p / (1 − p)) for the label's probability p. Works on any leading axes."""
    is_label = tf.one_hot(labels, logits.shape[-1], True, False, dtype=tf.bool)
    of_label = tf.reduce_sum(tf.where(is_label, logits, 0.0), axis=-1)
    return of_label - tf.reduce_logsumexp(tf.where(is_label, -1e30, logits), axis=-1)


def top_margin(logits: tf.Tensor) -> tf.Tensor:
    """Returns the margin of the likeliest class."""
    return margin(logits, tf.argmax(logits, axis=-1))


def doubt(margins: tf.Tensor) -> tf.Tensor:
    """Returns 1 − p from the margin. Past 60 it falls slower, so as never to reach 0."""
    excess = tf.maximum(margins - _STEEP_MARGIN, 0.0)
    eased = tf.minimum(margins, _STEEP_MARGIN) + 10 * (excess / (excess + 100))
    return tf.exp(-tf.math.softplus(eased))


def _mean_response(votes: tf.Tensor) -> ScoredLogits:
    """Averages the softmax over axis 1 of [rows, votes, classes], without leaving log space."""
    count = tf.math.log(float(votes.shape[1]))
    logits = tf.reduce_logsumexp(tf.nn.log_softmax(votes), axis=1) - count
    return logits, doubt(top_margin(logits))
