"""The losses that a member trains with: cross-entropy, the methods' own, and a user's."""

import dataclasses
import inspect
import math
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from scipy import special

from tfdpsc.errors import InputError, cause_of, refusing, reraise_shortage
from tfdpsc.models.probing import mixes_rows
from tfdpsc.models.tf_internals import definition_of, nodes_of
from tfdpsc.selection.settings import LossSettings
from tfdpsc.training import settings, user_objects
from tfdpsc.training.task import Objective

_DG_REWARD, _SAT_MOMENTUM, _SN_PENALTY, _SN_SMOOTHING = 2.2, 0.9, 32.0, 0.5
SELECTOR_SCALE = 0.3  # Leaves most of the clip norm to the classifier.
# From logits to each thing that a model may output.
ACTIVATIONS: dict[str, Callable[[tf.Tensor], tf.Tensor]] = {
    "logits": tf.identity,
    "softmax": keras.activations.softmax,
    "sigmoid": keras.activations.sigmoid,
    "log_softmax": tf.nn.log_softmax,
}
_CONTRACT = "It gets (y_true, y_pred), and must give one value for each example."
_LAST_AXIS = "Reduce over axis=-1 only."
_PYTHON_CALLS = ("PyFunc", "PyFuncStateless", "EagerPyFunc")
_READS = ("ReadVariableOp", "ResourceGather", "Assert")
_CALLS = ("If", "Case", "While", "StatefulPartitionedCall")  # What they call is checked too.


@dataclasses.dataclass
class CrossEntropy(Objective):
    """Cross-entropy, plus `entropy_weight` times the entropy of the class probabilities."""

    num_classes: int
    entropy_weight: float = 0.0

    def loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        loss = self._main_loss(outputs, targets)
        if self.entropy_weight:
            log_p = tf.nn.log_softmax(outputs[:, : self.num_classes])
            loss -= self.entropy_weight * tf.reduce_sum(tf.exp(log_p) * log_p, axis=1)
        return loss

    def _main_loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return -label_log_probability(outputs, targets)


def label_log_probability(logits: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
    """Returns log p_y, for the softmax over all of `logits`."""
    is_label = tf.one_hot(tf.cast(targets[:, 0], tf.int32), logits.shape[-1])
    return tf.reduce_sum(is_label * tf.nn.log_softmax(logits), axis=1)


@dataclasses.dataclass
class DeepGamblers(CrossEntropy):
    """The gambler's loss, which trains an extra output ⊥ for abstaining (Liu et al., 2019).

    It is −log(p_y + p_⊥/reward), after a cross-entropy warm-up over the classes alone.
    """

    target_width = 2
    reward: float = _DG_REWARD
    warmup: float = 0.0

    def targets(self, rows: np.ndarray, labels: np.ndarray, progress: float) -> np.ndarray:
        return np.stack([labels, np.full(labels.shape, progress >= self.warmup)], axis=-1)

    def _main_loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        hedge = tf.nn.log_softmax(outputs)[:, -1] - math.log(self.reward)
        bet = label_log_probability(outputs, targets)
        gamble = tf.reduce_logsumexp(tf.stack([bet, hedge], axis=1), axis=1)
        plain = label_log_probability(outputs[:, :-1], targets)
        return -tf.where(targets[:, 1] > 0, gamble, plain)


@dataclasses.dataclass
class SelfAdaptiveTraining(CrossEntropy):
    """The loss of Self-Adaptive Training, with a moving target for each row (Huang et al., 2020).

    It is −t·log p_y − (1 − t)·log p_⊥, where a row's t follows its own p_y after the warm-up.
    The table of t is private. It shapes only that row's gradient, which is clipped like any other.
    """

    target_width = 2
    num_rows: int = 0
    warmup: float = 0.0

    def __post_init__(self) -> None:
        self.state["by_row_sat_targets"] = np.ones(self.num_rows, np.float32)

    def targets(self, rows: np.ndarray, labels: np.ndarray, progress: float) -> np.ndarray:
        return np.stack([labels, self.state["by_row_sat_targets"][rows]], axis=-1)

    def observe(
        self, rows: np.ndarray, labels: np.ndarray, outputs: np.ndarray, progress: float
    ) -> None:
        if progress < self.warmup:
            return
        logits = np.nan_to_num(outputs[:, :-1]).astype(np.float64)
        p_y = special.softmax(logits, axis=1)[np.arange(len(rows)), labels] if len(rows) else 0
        table = self.state["by_row_sat_targets"]
        table[rows] = _SAT_MOMENTUM * table[rows] + (1 - _SAT_MOMENTUM) * p_y

    def _main_loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        t, log_abstain = targets[:, 1], tf.nn.log_softmax(outputs)[:, -1]
        return -t * label_log_probability(outputs, targets) - (1 - t) * log_abstain


@dataclasses.dataclass
class SelectiveNet(CrossEntropy):
    """SelectiveNet's loss, which trains a selector for one coverage (Geifman and El-Yaniv, 2019).

    ½[g·CE − 2λ·max(0, c − φ)·g] + ½·CE_aux. Outputs: classes, selector g, auxiliary classes.

    The published loss holds the batch's coverage, so one record would move every clipped gradient.
    Here the coverage is a constant, taken from the noisy releases of earlier steps.

    The selector g gets the sign of its gradient from that loss, and the size from a logistic loss.
    With its own g·(1 − g), one overshoot of the lagging coverage would leave it stuck at 1.
    """

    target_width = 2
    coverage: float = 1.0

    def __post_init__(self) -> None:
        self.state["sn_coverage"] = np.array(self.coverage, float)  # No shortfall until a release.

    def targets(self, rows: np.ndarray, labels: np.ndarray, progress: float) -> np.ndarray:
        shortfall = max(0.0, self.coverage - float(self.state["sn_coverage"]))
        return np.stack([labels, np.full(labels.shape, shortfall)], axis=-1)

    def statistic(self, outputs: np.ndarray) -> np.ndarray:
        return special.expit(SELECTOR_SCALE * outputs[..., self.num_classes])

    def receive(self, noisy_mean: float) -> None:
        self.state["sn_coverage"] += (1 - _SN_SMOOTHING) * (noisy_mean - self.state["sn_coverage"])

    def _main_loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        classes = self.num_classes
        selector = SELECTOR_SCALE * outputs[:, classes]
        main = -label_log_probability(outputs[:, :classes], targets)
        auxiliary = -label_log_probability(outputs[:, classes + 1 :], targets)
        cost = tf.stop_gradient(main - 2 * _SN_PENALTY * targets[:, 1])
        steering = tf.abs(cost) * tf.math.softplus(tf.sign(cost) * selector)
        return (tf.stop_gradient(tf.sigmoid(selector)) * main + steering + auxiliary) / 2


@dataclasses.dataclass(frozen=True)
class Form:
    """What a loss takes as y_pred.

    Attributes:
        activation: One of `ACTIVATIONS`.
        is_lone: Whether there is one output for two classes. y_true is then [rows, 1] too.
    """

    activation: str = "logits"
    is_lone: bool = False

    def of(self, logits: tf.Tensor) -> tf.Tensor:
        lone = logits[:, 1:] - logits[:, :1]
        return ACTIVATIONS[self.activation](lone if self.is_lone else logits)


@dataclasses.dataclass(frozen=True)
class UserLoss:
    """A Keras loss or a function, with the form of the model's outputs."""

    loss: Any
    outputs: Form = Form()


@dataclasses.dataclass
class CustomLoss(CrossEntropy):
    """A user's per-example loss, called as Keras would call it.

    The engines show any loss one unit at a time, and clip what comes of it. So a loss cannot raise
    the sensitivity, unless it keeps state or calls out to Python, which `make_loss` refuses. Its
    other checks only keep a budget from going on a loss that cannot teach anything.

    Attributes:
        function: (y_true, y_pred) to one value for each row.
        form: Of y_pred.
        labels: The form of y_true: `float` or `int` class indices, or `one_hot`.
    """

    function: Any = None
    form: Form = Form()
    labels: str = "float"

    def values(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Returns what the function gives, in whatever shape."""
        y_true = targets[:, :1] if self.form.is_lone else targets[:, 0]
        if self.labels != "float":
            y_true = tf.cast(y_true, tf.int32)
        if self.labels == "one_hot":
            y_true = tf.one_hot(y_true, self.num_classes)
        return tf.cast(self.function(y_true, self.form.of(outputs)), tf.float32)

    def _main_loss(self, outputs: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        return tf.reshape(self.values(outputs, targets), [-1])


def as_setting(loss: Any) -> str:
    """Returns the setting that stands for a Keras loss, its name or a function."""
    if isinstance(loss, str):
        _named(loss)
        return loss
    if inspect.isclass(loss) or not callable(loss):
        raise InputError(
            "loss must be one Keras loss, as in keras.losses.CategoricalFocalCrossentropy(), the "
            f"name of one, or a function, but is {loss!r}."
        )
    name = getattr(loss, "__name__", type(loss).__name__)
    return settings.ObjectSetting.of(name, user_objects.digest_of(loss), UserLoss(loss))


def make_loss(setting: str, num_classes: int, entropy_weight: float) -> CustomLoss:
    """Returns the objective, with y_true in the first form that the loss works on."""
    user = settings.object_of(setting) if settings.is_object(setting) else UserLoss(_named(setting))
    function = user.loss.call if isinstance(user.loss, keras.Loss) else user.loss
    form, label_forms = user.outputs, ("float", "int", "one_hot")[: 3 - user.outputs.is_lone]
    if is_stock(user.loss):  # Keras's own losses say what they take.
        name = getattr(user.loss, "__name__", type(user.loss).__name__).lower()
        is_lone = "binary" in name
        takes_logits = getattr(user.loss, "from_logits", False) or "hinge" in name
        form = Form("logits" if takes_logits else "sigmoid" if is_lone else "softmax", is_lone)
        label_forms = ("float" if is_lone or "sparse" in name else "one_hot",)
    if form.is_lone and num_classes != 2:
        raise InputError(
            f"The loss is a binary one, but there are {num_classes} classes. Use a categorical one."
        )
    faults = []
    for labels in label_forms:
        objective = CustomLoss(num_classes, entropy_weight, function, form, labels)
        try:
            if (fault := _fault_of(objective)) is None:
                return objective
        except Exception as error:  # The user's code can raise anything.
            reraise_shortage(error)
            fault = 0, f"fails on made-up outputs: {cause_of(error)} {_CONTRACT}"
        faults.append(fault)
    # The form that got furthest is likely the one that was meant.
    raise InputError(f"The loss {max(faults, key=lambda fault: fault[0])[1]}")


def is_stock(loss: Any) -> bool:
    """Whether a loss is one of Keras's own, and not one that wraps a user's function."""
    definition = type(loss) if isinstance(loss, keras.Loss) else loss
    return getattr(keras.losses, getattr(definition, "__name__", ""), None) is definition


def _named(name: str) -> Any:
    with refusing("loss must name a Keras loss.", "One is categorical_focal_crossentropy."):
        return keras.losses.get(name)


def _fault_of(objective: CustomLoss) -> tuple[int, str] | None:
    """Tries a loss on made-up logits. Returns the number of the check that it fails, and why."""
    classes = objective.num_classes
    rows = 7 if classes != 7 else 5  # So that nothing broadcasts by accident.
    labels = np.arange(rows) % classes
    targets = tf.constant(labels[:, None], tf.float32)
    logits = tf.constant(np.random.default_rng(0).normal(size=(rows, classes)), tf.float32)

    traced = tf.function(objective.values, autograph=False).get_concrete_function(logits, targets)
    names = {node.op for node in nodes_of(traced.graph.as_graph_def())} - {*_READS, *_CALLS}
    stateful = {name for name in names if getattr(definition_of(name), "is_stateful", False)}
    if foreign := ", ".join(sorted(stateful | names.intersection(_PYTHON_CALLS))):
        return 1, (
            f"keeps state, draws random numbers or calls out to Python, with {foreign}. That could "
            "carry one record's data past the clipping. Use only pure keras.ops or tf ones."
        )
    values = traced(logits, targets).numpy()
    if values.shape not in ((rows,), (rows, 1)):
        return 2, f"gives shape {values.shape} for {rows} examples. {_CONTRACT} {_LAST_AXIS}"
    with tf.GradientTape() as tape:
        tape.watch(logits)
        total = objective.values(logits, targets)
    slopes = tape.gradient(total, logits, unconnected_gradients="zero").numpy()
    if not (np.isfinite(values).all() and np.isfinite(slopes).all()):
        return 3, (
            "or its gradient is not finite on made-up outputs, so no record would count. Its "
            "y_pred is what the model gives: logits, unless it ends in a softmax or a sigmoid."
        )
    batch, singles = (logits, targets), [slice(row, row + 1) for row in range(rows)]
    if mixes_rows(lambda part: tf.reshape(objective.values(*part), [-1]), batch, singles):
        return 4, f"mixes the examples of a batch, but it will see one at a time. {_LAST_AXIS}"
    if not (slopes[np.arange(rows), labels] - slopes.mean(axis=1)).sum() < 0:
        return 5, (
            "does not fall as the right class gets likelier, so training would learn nothing. "
            "Check its sign, and that it has a gradient."
        )
    return None


def extra_outputs(training: str, num_classes: int) -> int:
    """Returns how many outputs this kind of training needs beside the class logits."""
    return {"dg": 1, "sat": 1, "sn": 1 + num_classes}.get(training, 0)


def make_objective(
    training: str, loss: LossSettings, member: int, num_classes: int, num_rows: int
) -> CrossEntropy:
    """Returns the loss that one member trains with."""
    if loss.loss is not None:
        if extra_outputs(training, num_classes):
            raise InputError(f"The method {training} has its own loss. Leave --loss out.")
        return make_loss(loss.loss, num_classes, loss.entropy_weight)
    if training == "dg":
        # With two classes, a reward of 2 or more never makes abstaining pay.
        reward = loss.dg_reward or (_DG_REWARD if num_classes > 2 else 1.5)
        if reward > num_classes:
            raise InputError(f"dg_reward must be at most {num_classes}, the number of classes.")
        return DeepGamblers(num_classes, loss.entropy_weight, reward, loss.warmup)
    if training == "sat":
        return SelfAdaptiveTraining(num_classes, loss.entropy_weight, num_rows, loss.warmup)
    if training == "sn":
        return SelectiveNet(num_classes, loss.entropy_weight, loss.sn_coverages[member])
    return CrossEntropy(num_classes, loss.entropy_weight)
