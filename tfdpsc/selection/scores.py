"""The selection methods' scores. Each says, row by row, how doubtful a prediction is.

A new score is a function here, with a case in `make_method` and a name in `settings.METHODS`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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


_CHAIN_PARTS = (
    keras.layers.InputLayer,
    keras.layers.Flatten,
    keras.layers.Dropout,
    keras.layers.Dense,
)


def dropout_layers(model: keras.Model) -> list[keras.Layer]:
    """Lists the model's active Dropout layers, nested ones too."""
    return [
        layer
        for layer in layers_in(model)
        if isinstance(layer, keras.layers.Dropout) and layer.rate > 0
    ]


class Member:
    """One trained model of a run: its network at the last step, and the checkpoints before.

    Checkpoints become variables only when a method asks for them, so an export holds only what
    its method reads.

    Attributes:
        positions: Each checkpoint's t/T. The last is 1.
    """

    def __init__(self, network: Network, checkpoints: Sequence[Checkpoint]) -> None:
        self.network = network
        self.positions = np.array([c.updates / checkpoints[-1].updates for c in checkpoints])
        self._history = [np.stack(w) for w in zip(*(c.weights for c in checkpoints), strict=True)]
        self._chain = _dense_chain(network.head)
        self._variables: dict[Any, list[tf.Variable]] = {}

    def run_checkpoints(self, features: tf.Tensor, chosen: np.ndarray) -> tf.Tensor:
        """Returns the chosen checkpoints' outputs, [rows, checkpoints, outputs].

        One checkpoint's outputs for one row may all be shifted alike, which softmax does not see.
        """
        if self._chain is not None:
            return self._run_chain(features, chosen)
        stacked = self._kept(("stack", *chosen), lambda: [w[chosen] for w in self._history])
        outputs = tf.map_fn(
            lambda weights: isolated_call(self.network.head, features, weights),
            [tf.convert_to_tensor(variable) for variable in stacked],
            fn_output_signature=tf.float32,
        )
        return tf.transpose(outputs, [1, 0, 2])

    def run_dropped(self, features: tf.Tensor, passes: int) -> tf.Tensor:
        """Returns [rows, passes, outputs]. Each pass has its own masks, the same for every row."""

        def one_pass(index: tf.Tensor) -> tf.Tensor:
            with _fixed_masks(dropout_layers(self.network.head), passes, index):
                return isolated_call(self.network.head, features)

        outputs = tf.map_fn(one_pass, tf.range(passes), fn_output_signature=tf.float32)
        return tf.transpose(outputs, [1, 0, 2])

    def _run_chain(self, features: tf.Tensor, chosen: np.ndarray) -> tf.Tensor:
        """Runs all checkpoints of plain Dense layers as one matrix product a layer."""
        assert self._chain is not None
        # The product is nearly all of the cost. Measuring a linear head's outputs from the first
        # one saves a column of it.
        is_linear = len(self._chain) == 1 and self._chain[0].activation is keras.activations.linear

        def arranged() -> list[np.ndarray]:
            first, *rest = (w[chosen] for w in self._history)
            if is_linear:
                first, *rest = (w[..., 1:] - w[..., :1] for w in (first, *rest))
            return [first.transpose(0, 2, 1).reshape(-1, first.shape[1]), *rest]

        first, *rest = self._kept(("chain", *chosen), arranged)
        # With the weights on the left, small batches run about a fifth faster.
        values = tf.matmul(first, tf.reshape(features, [-1, first.shape[1]]), transpose_b=True)
        values = tf.reshape(tf.transpose(values), [-1, *rest[0].shape]) + rest[0]
        if is_linear:
            return tf.pad(values, [[0, 0], [0, 0], [1, 0]])
        values = self._chain[0].activation(values)
        for layer, kernel, bias in zip(self._chain[1:], rest[1::2], rest[2::2], strict=True):
            values = layer.activation(tf.einsum("rti,tio->rto", values, kernel) + bias)
        return values

    def _kept(self, key: Any, make: Callable[[], list[np.ndarray]]) -> list[tf.Variable]:
        if key not in self._variables:
            with tf.init_scope():
                self._variables[key] = [tf.Variable(w, trainable=False) for w in make()]
        return self._variables[key]


class ModelOutputs:
    """What one member outputs for one batch of features, computed once and only on request."""

    def __init__(self, member: Member, features: tf.Tensor) -> None:
        self.member, self._features = member, features
        self._classes = member.network.num_classes
        self._histories: dict[tuple[int, ...], tf.Tensor] = {}

    @functools.cached_property
    def outputs(self) -> tf.Tensor:
        """The last network's logits and extra outputs."""
        return isolated_call(self.member.network.head, self._features)

    @property
    def logits(self) -> tf.Tensor:
        return self.outputs[:, : self._classes]

    def history(self, chosen: np.ndarray) -> tf.Tensor:
        """The chosen checkpoints' logits, [rows, checkpoints, classes]."""
        if (key := tuple(chosen)) not in self._histories:
            outputs = self.member.run_checkpoints(self._features, chosen)
            self._histories[key] = outputs[..., : self._classes]
        return self._histories[key]

    def dropped(self, passes: int) -> tf.Tensor:
        """The logits under each of the fixed dropout masks, [rows, passes, classes]."""
        return self.member.run_dropped(self._features, passes)[..., : self._classes]


def _dense_chain(head: keras.Model) -> list[keras.layers.Dense] | None:
    """Returns the head's Dense layers if it is nothing but a row of them on flat features."""
    operations = getattr(head, "operations", None)
    if operations is None or any(type(op) not in _CHAIN_PARTS for op in operations):
        return None
    layers = [op for op in operations if type(op) is keras.layers.Dense]
    expected = [id(weight) for layer in layers for weight in (layer.kernel, layer.bias)]
    calls = len(head.inputs) + len(graph.steps_of(head))
    is_plain = (
        is_row_wise(head)  # An activation may be any function.
        and calls == len(operations)
        and expected == [id(variable) for variable in head.trainable_variables]
        and all(
            layer.compute_dtype == "float32" and len(layer.input.shape) == 2 for layer in layers
        )
        and all(getattr(op, "data_format", "channels_last") == "channels_last" for op in operations)
    )
    return layers if layers and is_plain else None


def _fixed_masks(
    layers: Sequence[keras.Layer], passes: int, index: tf.Tensor
) -> contextlib.AbstractContextManager[None]:
    """Inside, each Dropout layer applies its `index`-th mask, whatever the batch."""
    numbers = {id(layer): number for number, layer in enumerate(layers)}

    def masked(layer: keras.Layer, _: Any, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        wanted = (layer.noise_shape or (None,) * inputs.shape.rank)[-inputs.shape.rank :]
        wanted = (1,) * (inputs.shape.rank - len(wanted)) + tuple(wanted)
        shape = [w or size or 1 for w, size in zip(wanted[1:], inputs.shape[1:], strict=True)]
        # The legacy generator's stream is frozen, so every version draws the same masks.
        draws = np.random.RandomState(numbers[id(layer)]).random_sample((passes, *shape))
        kept = tf.gather(draws >= layer.rate, index)
        return inputs * tf.cast(kept, inputs.dtype) / (1 - layer.rate)

    return patched(layers, masked)


class Method(NamedTuple):
    """A selection method.

    Attributes:
        score: Scores each row on its own, from the outputs of a run's members.
        bound: The scores lie in [0, bound].
    """

    score: Callable[[Sequence[ModelOutputs]], ScoredLogits]
    bound: float = 1.0


def make_method(
    name: str,
    members: Sequence[Member],
    loss: LossSettings,
    settings: ScoreSettings,
    disagreement_rates: Sequence[Sequence[float]] | None = None,
) -> Method:
    """Returns the score of this name, one of `candidates.offered`.

    `disagreement_rates` holds each member's mean a_t on public data, for empirical weights.
    """

    def sctd_of(index: int) -> Sctd:
        positions = members[index].positions
        chosen = thinned(len(positions), settings.serve_checkpoints)
        if settings.sctd_weighting == "empirical":
            assert disagreement_rates is not None
            weights = empirical_weights(np.array(disagreement_rates[index])[chosen])
        else:
            weights = positions[chosen] ** settings.sctd_k
            weights = 1 - weights if settings.sctd_weighting == "reversed" else weights
        return Sctd(chosen, weights, settings.sctd_form, settings.sctd_tie_break)

    name, _, coverage = name.partition("@")
    member = [f"{c:g}" for c in loss.sn_coverages].index(coverage) if coverage else 0
    match name:
        case "sr" | "dg/sr" | "sat/sr" | "sn/sr":
            return Method(functools.partial(softmax_response, member=member))
        case "sctd":
            return Method(sctd_of(0).hard, sctd_of(0).bound)
        case "sctd_soft":
            return Method(sctd_of(0).soft, float(sctd_of(0).weights.sum()) or 1.0)
        case "mcdo":
            return Method(functools.partial(monte_carlo_dropout, passes=settings.mcdo_passes))
        case "top_logit":
            return Method(top_logit)
        case "dg/rejection" | "sat/rejection":
            return Method(abstention)
        case "sn/rejection":
            return Method(functools.partial(selector_output, member=member))
        case "de":
            return Method(deep_ensemble)
        case "de_sctd":
            by_member = [sctd_of(index) for index in range(len(members))]
            bound = max(sctd.bound for sctd in by_member)
            return Method(functools.partial(ensemble_sctd, by_member=by_member), bound)
    raise InputError(f"There is no score named {name!r}. Upgrade tfdpsc.")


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
    logits = log_mean_probabilities(members[0].dropped(passes))
    return logits, doubt(top_margin(logits))


def deep_ensemble(members: Sequence[ModelOutputs]) -> ScoredLogits:
    """1 − the top mean probability over the members (Lakshminarayanan et al., 2017)."""
    logits = log_mean_probabilities(tf.stack([member.logits for member in members], axis=1))
    return logits, doubt(top_margin(logits))


def abstention(members: Sequence[ModelOutputs]) -> ScoredLogits:
    """p_⊥, the probability of the extra output that Deep Gamblers and SAT train."""
    logits, abstain = members[0].logits, members[0].outputs[:, -1]
    return logits, doubt(tf.reduce_logsumexp(logits, axis=1) - abstain)


def selector_output(members: Sequence[ModelOutputs], member: int) -> ScoredLogits:
    """1 − g, where g is the output of SelectiveNet's selector."""
    outputs = members[member]
    selector = SELECTOR_SCALE * outputs.outputs[:, outputs.logits.shape[1]]
    return outputs.logits, doubt(selector)


@dataclasses.dataclass(frozen=True, eq=False)
class Sctd:
    """Selective classification by training dynamics: late disagreement with the last checkpoint.

    The terms are v_t·a_t, where a_t is 1 if checkpoint t disagrees (Rabanser et al., 2022).

    Attributes:
        chosen: The checkpoints to read.
        weights: v_t for each of them.
        form: `sum`; `avg`, the sum over Σ v_t; or `max`, the heaviest disagreement.
        tie_break: Whether the softmax response orders equal scores.
    """

    chosen: np.ndarray
    weights: np.ndarray
    form: str = "sum"
    tie_break: bool = True

    @property
    def scaled_weights(self) -> np.ndarray:
        return self.weights / (self.weights.sum() or 1) if self.form == "avg" else self.weights

    @property
    def tie_step(self) -> float:
        """Half the least weight: under the paper's weights, less than any two sums differ by."""
        weights = self.scaled_weights
        least = weights[weights > 0].min() if weights.any() else 1.0
        return max(float(least), _LEAST_WEIGHT) / 2

    @property
    def bound(self) -> float:
        weights = self.scaled_weights
        return float(weights.max() if self.form == "max" else weights.sum()) + self.tie_step

    def untied(self, member_outputs: ModelOutputs) -> tf.Tensor:
        terms = disagreements(member_outputs, self.chosen) * self.scaled_weights.astype(np.float32)
        return tf.reduce_max(terms, 1) if self.form == "max" else tf.reduce_sum(terms, 1)

    def hard(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        """The paper's score."""
        logits, score = members[0].history(self.chosen)[:, -1], self.untied(members[0])
        return logits, with_ties_broken(score, logits, self.tie_step) if self.tie_break else score

    def soft(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        """Σ v_t·(1 − p_t), where p_t is checkpoint t's probability of the final label."""
        history = members[0].history(self.chosen)
        final_label = tf.argmax(history[:, -1:], axis=-1)
        doubts = doubt(margin(history, final_label))
        return history[:, -1], tf.reduce_sum(doubts * self.weights.astype(np.float32), 1)


def ensemble_sctd(members: Sequence[ModelOutputs], by_member: Sequence[Sctd]) -> ScoredLogits:
    """The mean of the members' SCTD scores, beside the ensemble's prediction."""
    logits, _ = deep_ensemble(members)
    scores = [sctd.untied(outputs) for sctd, outputs in zip(by_member, members, strict=True)]
    score = tf.add_n(scores) / len(scores)
    if by_member[0].tie_break:
        step = min(sctd.tie_step for sctd in by_member) / len(scores)
        score = with_ties_broken(score, logits, step)
    return logits, score


def thinned(count: int, keep: int | None) -> np.ndarray:
    """Returns `keep` evenly spaced indices out of `count`, ending with the last."""
    keep = min(keep or count, count)
    return -(-count * np.arange(1, keep + 1) // keep) - 1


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


def with_ties_broken(score: tf.Tensor, logits: tf.Tensor, step: float) -> tf.Tensor:
    """Adds less than `step`, in the order of the softmax response."""
    margins = top_margin(logits)
    # Beside a score above zero, float32 would round a tiny 1 − p away.
    flatter = 1 / (1 + tf.math.softplus(margins))
    return score + step * tf.where(score > 0, flatter, doubt(margins))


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


def log_mean_probabilities(logits: tf.Tensor) -> tf.Tensor:
    """Averages the softmax over axis 1 of [rows, votes, classes], without leaving log space."""
    return tf.reduce_logsumexp(tf.nn.log_softmax(logits), axis=1) - tf.math.log(
        float(logits.shape[1])
    )
