"""A study's side experiments. Each yields the parts of one section of the results."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy import special

from tfdpsc.data.reading import read
from tfdpsc.data.source import InMemory, Source
from tfdpsc.evaluation import performance, plots
from tfdpsc.evaluation.performance import Curve
from tfdpsc.evaluation.plots import Axis, Plot
from tfdpsc.models.build import network_from_model
from tfdpsc.models.builtin import hidden_options
from tfdpsc.models.keras_internals import seeded
from tfdpsc.models.layers.standardize import Standardize
from tfdpsc.models.network import Network
from tfdpsc.models.settings import ModelChoice, image_shape
from tfdpsc.privacy.settings import ENSEMBLE_MODES, PrivacySettings
from tfdpsc.selection.scores import Method, ModelOutputs, ScoredLogits, make_method
from tfdpsc.selection.selector import Selector
from tfdpsc.selection.settings import MethodChoice, ScoreSettings
from tfdpsc.study.settings import Study, Training, epsilon_title
from tfdpsc.study.workspace import Arrays, Cell, Workspace
from tfdpsc.training.settings import TrainingSettings

Rows = list[dict[str, Any]]
Parts = Iterator[str | Plot | Rows]  # Paragraphs, plots and tables of results.

_KEPT = (0.01, 0.1, 0.25, 0.5)  # The shares of a rare class's rows.
_WIDTHS = (4, 16, 32)
_EPOCHS = 8  # Of a small network, unless the study sets a length. Enough to rank the variants.
_SCTD_VARIANTS: dict[str, dict[str, Any]] = {
    **{f"k = {k}": {"sctd_k": k} for k in (1, 2, 3, 5, 10)},
    **{f"{count} checkpoints": {"serve_checkpoints": count} for count in (5, 10, 25, 50)},
    **{form: {"sctd_form": form} for form in ("sum", "max")},
    **{f"{way} weights": {"sctd_weighting": way} for way in ("paper", "reversed", "empirical")},
}
_DETECTORS = ("sr", "sctd", "sctd_soft")
_DETECTED_ROWS, _BLOCK = 1000, 50
_PGD_RADIUS, _PGD_STEPS = 2 / 255, 10  # The radius is a share of the inputs' range.


class Experiments:
    """The side experiments on one data set. Each is the method of its name."""

    def __init__(self, workspace: Workspace, study: Study) -> None:
        self._workspace, self._study, self._cell = workspace, study, Cell(study.experiment_epsilon)

    def bound(self) -> Parts:
        """A made-up score that ranks every right answer first, and so reaches the upper bound."""
        yield (
            "Right answers get a score from U(0, ½) and wrong ones from U(½, 1). The dashed line "
            "is the bound min(1, a/c), for accuracy a and coverage c."
        )
        draws, scores = np.random.default_rng(0).random((2, 10_000))
        curves = {a: Curve.of((scores + (draws >= a)) / 2, draws < a) for a in (0.5, 0.7, 0.9)}
        for accuracy, curve in curves.items():
            yield plots.curves(f"a = {accuracy}", {"perfect ranking": curve}, "perfect ranking")
        yield [curve.metrics() for curve in curves.values()]

    def outlier(self) -> Parts:
        """Logistic regression on one cloud of points, and a far point of another class."""
        x = np.random.default_rng(0).normal(size=(1001, 2)).astype(np.float32)
        x[-1] = (10, 0) + 0.1 * x[-1]
        dataset = read(InMemory(x, np.arange(1001) // 1000, classes=("cloud", "outlier")))
        dataset = dataclasses.replace(dataset, test=dataset.records)
        recipe = TrainingSettings("sgd", learning_rate=0.1, num_checkpoints=1)
        training = Training(
            ModelChoice("linear"), PrivacySettings(batch_size=100, steps=1000), recipe
        )
        cloud = Workspace.of("outlier", "outlier", dataset, training, self._workspace.folder)

        def boundary(epsilon: float) -> Arrays:
            kernel, bias = cloud.members(Cell(epsilon))[0].network.head.get_weights()
            return {"slope": kernel[:, 1] - kernel[:, 0], "offset": bias[1] - bias[0]}

        yield (
            "1,000 points from N(0, I), and one of another class near (10, 0). On each line in "
            "view that class has one probability p. Below 0.5 the outlier is classified wrongly. "
            "Under privacy one point cannot steer the boundary, so it differs from run to run."
        )
        rows, across = [], np.linspace(-5, 13, 200)
        for epsilon in self._study.epsilons:
            line = cloud.cached(("boundary", epsilon), functools.partial(boundary, epsilon))
            slope, offset = line["slope"], line["offset"]
            plot = Plot(epsilon_title(epsilon), Axis("", (-5, 13)), Axis("", (-6, 6)))
            plot.add(x[:-1, 0], x[:-1, 1], "cloud", "specks")
            plot.add(x[-1, 0], x[-1, 1], "outlier", "dots")
            for p in (0.5, 0.1, 0.01):
                up = (special.logit(p) - offset - slope[0] * across) / slope[1]
                plot.add(across, up, f"p = {p}", "bold" if p == 0.5 else "dashed")
            yield plot
            chance = float(special.expit(x[-1] @ slope + offset))
            rows.append({"epsilon": epsilon, "outlier_probability": chance})
        yield rows

    def imbalance(self) -> Parts:
        """What happens to a class as it gets rarer."""
        workspace, rows = self._workspace, []
        is_rare = workspace.labels(workspace.test) == 0
        for epsilon, kept in itertools.product(self._study.epsilons, _KEPT):
            score, is_right = workspace.results(Cell(epsilon, first_class_kept=kept))["sr"]
            accepted = score <= np.quantile(score, 0.8)
            missed = accepted & ~is_right
            events = {"accuracy": is_right, "accepted": accepted, "wrong_yet_accepted": missed}
            shares = {f"class_{name}": float(v[is_rare].mean()) for name, v in events.items()}
            rows.append({"epsilon": epsilon, "kept": kept, **shares})
        yield (
            f"Only a share of the training rows of the class “{workspace.schema.classes[0]}” is "
            "kept. SR accepts 80% of all test rows. Each figure is a share of that class's rows."
        )
        axis = Axis("Share kept", ticks={math.log(kept): f"{kept:g}" for kept in _KEPT})
        yield _by_epsilon("Right", rows, "class_accuracy", axis)
        yield _by_epsilon("Wrong, yet accepted", rows, "class_wrong_yet_accepted", axis)
        yield rows

    def ensembles(self) -> Parts:
        """Members that share all the records and the budget, against members with a shard each."""
        size, private = self._study.ensemble_size, [e for e in self._study.epsilons if e < math.inf]
        variants = {"one model": (MethodChoice(), "sr")}
        for mode in ENSEMBLE_MODES:
            variants[mode] = MethodChoice(ensemble_size=size, ensemble_mode=mode), "de"
        yield f"{size} members. Each row has the same total ε."
        yield [
            {"epsilon": epsilon, "variant": variant, "method": method}
            | self._workspace.curve(Cell(epsilon, choice), method).metrics()
            for epsilon in private or [self._cell.epsilon]
            for variant, (choice, method) in variants.items()
        ]

    def activation(self) -> Parts:
        """A bounded activation against an unbounded one."""
        yield "A small network trained from its raw inputs, with the same rate, scored by SR."
        yield [self._small(name, self._cell.epsilon, name, 16) for name in ("tanh", "relu")]

    def width(self) -> Parts:
        """A wider network, which learns more and takes more noise."""
        epsilons = dict.fromkeys([math.inf, min(*self._study.epsilons, self._cell.epsilon)])
        rows = [self._small(f"width {w}", e, "tanh", w) for e in epsilons for w in _WIDTHS]
        yield "A small tanh network trained from its raw inputs, scored by SR."
        axis = Axis("Width", ticks={width: str(width) for width in _WIDTHS})
        yield _by_epsilon("Accuracy", rows, "accuracy", axis)
        yield rows

    def _small(self, variant: str, epsilon: float, activation: str, width: int) -> dict[str, Any]:
        """Measures a network of `width` first filters, or 8 × `width` hidden units."""
        schema, training = self._workspace.schema, self._workspace.training
        image = None if schema.kind == "table" else image_shape(schema.input_shape)

        def build(seed: int) -> Network:
            with seeded(seed):
                body = _hidden_layers(image, activation, width)
                model = keras.Sequential([*body, layers.Dense(len(schema.classes))])
            return network_from_model(model, schema, ModelChoice())

        if training.privacy.epochs is None and training.privacy.steps is None:
            privacy = dataclasses.replace(training.privacy, epochs=_EPOCHS)
            training = dataclasses.replace(training, privacy=privacy)
        network = (f"{activation} {width}", build)
        workspace = dataclasses.replace(self._workspace, training=training, variant=network)
        return {"epsilon": epsilon, "variant": variant, **workspace.curve(Cell(epsilon)).metrics()}

    def sctd(self) -> Parts:
        """SCTD's settings, and the disagreement that it is made of."""
        workspace, cell = self._workspace, self._cell
        arrays = workspace.cached(("sctd", str(cell)), self._measure_sctd)
        labels, positions, is_right = arrays["labels"], arrays["positions"], arrays["is_right"]
        yield (
            f"One model at ε = {cell.epsilon:g} with {len(positions)} checkpoints. The table gives "
            "normalized scores, with ties left as they are and with ties broken by SR. The "
            "empirical weights come from the test inputs, without their labels."
        )
        rows: Rows = [{"variant": variant} for variant in _SCTD_VARIANTS]
        for row, ties in itertools.product(rows, ("kept", "broken")):
            curve = Curve.of(arrays[f"{row['variant']}, ties {ties}"], is_right)
            row[f"ties_{ties}"] = curve.metrics()["normalized_score"]
        yield rows
        yield from (plots.histograms(n, *workspace.results(cell)[n]) for n in ("sr", "sctd"))

        yield "Disagreement with the final label, over training:"
        disagrees = labels != labels[:, -1:]
        for title, moment in (("Mean of aₜ", np.mean), ("Variance of aₜ", np.var)):
            plot = Plot(title, Axis("t / T"), Axis())
            for name, group in (("right", disagrees[is_right]), ("wrong", disagrees[~is_right])):
                plot.add(positions, moment(group, axis=0) if len(group) else np.nan, name)
            yield plot

        yield "The labels of single inputs, from the surest to the least sure by SCTD:"
        order, truths = np.argsort(arrays["k = 3, ties broken"]), workspace.labels(workspace.test)
        for index in np.quantile(range(len(order)), [0.2, 0.9, 0.97, 1], method="lower"):
            answers, truth = labels[order[index]], truths[order[index]]
            seen = np.unique([*answers, max(truth, 0)])
            names = Axis(ticks={at: workspace.schema.classes[k] for at, k in enumerate(seen)})
            plot = Plot("Right" if answers[-1] == truth else "Wrong", Axis("t / T"), names)
            plot.add(positions, np.searchsorted(seen, answers), "answer", "joined")
            yield plot.add(positions, np.searchsorted(seen, truth), "truth", "dashed")

    def _measure_sctd(self) -> Arrays:
        workspace, members = self._workspace, self._workspace.members(self._cell)
        positions, selector = members[0].positions, Selector(workspace.schema, members)
        each = {str(n): Method(functools.partial(_checkpoint, n)) for n in range(len(positions))}
        truths, answers = selector.score_records(workspace.test, each)
        labels = np.stack([answers[name].top_class for name in each], axis=1)
        rates, loss = [(labels != labels[:, -1:]).mean(axis=0)], workspace.training.loss
        methods = {
            f"{variant}, ties {ties}": make_method(
                "sctd", members, loss, ScoreSettings(sctd_tie_break=breaks, **changes), rates
            )
            for variant, changes in _SCTD_VARIANTS.items()
            for ties, breaks in (("kept", False), ("broken", True))
        }
        scores = {k: v.score for k, v in selector.score_records(workspace.test, methods)[1].items()}
        return dict(scores, labels=labels, positions=positions, is_right=labels[:, -1] == truths)

    def detection(self) -> Parts:
        """Whether a score tells ordinary inputs from foreign ones, and from perturbed ones."""
        if self._workspace.schema.kind == "table":
            yield "This experiment perturbs arrays, so it does not apply to a table."
            return
        foreign = self._study.ood_data and Source(self._study.ood_data).fingerprint()
        arrays = self._workspace.cached(("detection", str(self._cell), foreign), self._detect)
        before, after = arrays["accuracy"]
        yield (
            f"Up to {_DETECTED_ROWS:,} test inputs at ε = {self._cell.epsilon:g}, against as many "
            f"of each other kind. PGD takes {_PGD_STEPS} steps on the final network, within 2/255 "
            f"of the inputs' range. It takes accuracy from {before:.3f} to {after:.3f}. An AUROC "
            "of 0.5 is chance, and a lower one means that the model is surer of the odd inputs."
        )
        rows, kinds = [], ["foreign"] * bool(foreign) + ["noise", "PGD"]
        for kind, method in itertools.product(kinds, _DETECTORS):
            score = np.r_[arrays[f"test/{method}"], arrays[f"{kind}/{method}"]]
            is_odd = np.arange(len(score)) >= len(arrays[f"test/{method}"])
            rows.append(
                {"variant": kind, "method": method, "auroc": performance.auroc(score, is_odd)}
            )
            if method != "sctd_soft":
                yield plots.histograms(f"{method}: {kind}", score, ~is_odd, groups=("test", kind))
        yield rows

    def _detect(self) -> Arrays:
        workspace, schema = self._workspace, self._workspace.schema
        members, test = workspace.members(self._cell), workspace.test.take(_spread(workspace.test))
        x, labels = np.asarray(schema.model_inputs(test)), workspace.labels(test)
        noise = np.random.default_rng(0).uniform(x.min(), x.max(), x.shape).astype(np.float32)
        inputs = {"test": x, "noise": noise, "PGD": _perturbed(members[0].network, x, labels)}
        if self._study.ood_data is not None:
            foreign = read(Source(self._study.ood_data), schema, scratch=workspace.folder).records
            inputs["foreign"] = np.asarray(schema.model_inputs(foreign.take(_spread(foreign))))
        selector, methods = Selector(schema, members), workspace.methods(members, _DETECTORS)
        scores = {kind: selector.score(_blocks(values), methods) for kind, values in inputs.items()}
        accuracies = [np.mean(scores[kind]["sr"].top_class == labels) for kind in ("test", "PGD")]
        arrays = {f"{kind}/{name}": scores[kind][name].score for kind in inputs for name in methods}
        return {**arrays, "accuracy": np.array(accuracies)}


def _by_epsilon(title: str, rows: Rows, metric: str, axis: Axis) -> Plot:
    """Plots a line for each ε, whose rows go with the axis's ticks."""
    plot = Plot(title, axis, Axis())
    for epsilon, group in itertools.groupby(rows, lambda row: row["epsilon"]):
        values = [row[metric] for row in group]
        plot.add(list(axis.ticks or ()), values, epsilon_title(epsilon), "joined")
    return plot


def _hidden_layers(image: Sequence[int] | None, activation: str, width: int) -> list[keras.Layer]:
    if not image or min(image[:2]) < 20:
        return [layers.Flatten(), layers.Dense(8 * width, activation)]
    hidden = hidden_options(activation)
    return [
        layers.Reshape(image),
        Standardize(),
        layers.Conv2D(width, 8, strides=2, padding="same", **hidden),
        layers.MaxPooling2D(2, strides=1),
        layers.Conv2D(2 * width, 4, strides=2, **hidden),
        layers.MaxPooling2D(2, strides=1),
        layers.Flatten(),
        layers.Dense(2 * width, **hidden),
    ]


def _checkpoint(index: int, members: Sequence[ModelOutputs]) -> ScoredLogits:
    """Answers as one checkpoint does, and scores every row 0."""
    logits = members[0].history(np.arange(len(members[0].member.positions)))[:, index]
    return logits, tf.zeros_like(logits[:, 0])


def _spread(records: Any) -> np.ndarray:
    """Picks rows from all over, since files are often sorted by class."""
    return np.unique(np.linspace(0, len(records) - 1, _DETECTED_ROWS).astype(int))


def _blocks(rows: np.ndarray) -> list[np.ndarray]:
    return np.split(rows, range(_BLOCK, len(rows), _BLOCK))


def _perturbed(network: Network, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Climbs the loss by projected gradient steps (Madry et al., 2018)."""
    moved, radius = x, _PGD_RADIUS * np.ptp(x)

    @tf.function(reduce_retracing=True, autograph=False)
    def direction(inputs: tf.Tensor, truths: tf.Tensor) -> tf.Tensor:
        logits = network.head(network.frozen_features(inputs))
        loss = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(truths, 0), logits)
        return tf.sign(tf.gradients(loss, inputs, unconnected_gradients="zero")[0])

    for _ in range(_PGD_STEPS):
        signs = np.concatenate(list(map(direction, _blocks(moved), _blocks(labels))))
        moved = np.clip(moved + radius / 4 * signs, x - radius, x + radius).clip(x.min(), x.max())
    return moved
