"""A study's side experiments. Each fills one section of the results."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from scipy import special

from tfdpsc.data.reading import read
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import InMemory, Source
from tfdpsc.evaluation import performance, plots
from tfdpsc.evaluation.performance import Curve
from tfdpsc.evaluation.plots import RIGHT_COLOUR, WRONG_COLOUR, panels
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
from tfdpsc.study.report import Section, epsilon_title
from tfdpsc.study.settings import Study, Training
from tfdpsc.study.workspace import Arrays, Cell, StudyData, Workspace
from tfdpsc.training.settings import TrainingSettings

_GREEN = "#009e73"
_BOUND_ROWS = 10_000
_ACCURACIES = (0.5, 0.7, 0.9)


def _bound(workspace: Workspace, study: Study, section: Section) -> None:
    """A made-up score that ranks every right answer first, and so reaches the upper bound."""
    generator, rows = np.random.default_rng(0), []
    figure, (axes,) = panels([""], xlabel="Coverage", ylabel="Accuracy")
    for accuracy in _ACCURACIES:
        is_right = generator.random(_BOUND_ROWS) < accuracy
        curve = Curve.of((generator.random(_BOUND_ROWS) + ~is_right) / 2, is_right)
        shown = plots.thinned_points(curve)
        axes.plot(curve.coverage[shown], curve.accuracy[shown], lw=3, label=f"a = {accuracy}")
        axes.plot(curve.coverage[shown], curve.bound[shown], "k--", lw=1)
        rows.append(curve.metrics())
    axes.legend()
    section.add_paragraph(
        "Right answers get a score from U(0, ½) and wrong ones from U(½, 1). The dashed lines are "
        "the bound min(1, a/c), for accuracy a and coverage c."
    )
    section.add_figure(figure, "Perfect rankings against the bound")
    section.add_results(rows)


_TRAINING = Training(
    ModelChoice("linear"),
    PrivacySettings(batch_size=100, steps=1000),
    TrainingSettings("sgd", learning_rate=0.1, num_checkpoints=1),
)


def _outlier(workspace: Workspace, study: Study, section: Section) -> None:
    """Logistic regression on one cloud of points, and one point of another class far from it."""
    generator = np.random.default_rng(0)
    x = generator.normal(size=(1001, 2)).astype(np.float32)
    x[-1] = (10, 0) + 0.1 * x[-1]
    dataset = read(InMemory(x, np.arange(1001) // 1000, classes=("cloud", "outlier")))
    data = StudyData.of(dataclasses.replace(dataset, test=dataset.records), "outlier")
    cloud = Workspace(
        data, _TRAINING, workspace.folder, lambda text: workspace.announce(f"outlier, {text}")
    )

    def boundary(epsilon: float) -> Arrays:
        kernel, bias = cloud.members(Cell(epsilon))[0].network.head.get_weights()
        return {"slope": kernel[:, 1] - kernel[:, 0], "offset": bias[1] - bias[0]}

    figure, grid = panels([epsilon_title(epsilon) for epsilon in study.epsilons])
    plane, rows = np.meshgrid(np.linspace(-5, 13, 90), np.linspace(-6, 6, 60)), []
    for axes, epsilon in zip(grid, study.epsilons, strict=True):
        line = cloud.cached(("boundary", epsilon), functools.partial(boundary, epsilon))
        chance = special.expit(np.dstack(plane) @ line["slope"] + line["offset"])
        shading = axes.contourf(*plane, chance, np.linspace(0, 1, 11), cmap="Greys")
        if chance.min() < 0.5 < chance.max():
            axes.contour(*plane, chance, [0.5], colors=_GREEN)
        axes.scatter(*x[:-1].T, s=3, color=RIGHT_COLOUR)
        axes.scatter(*x[-1], s=90, marker="*", color=WRONG_COLOUR)
        of_outlier = float(special.expit(x[-1] @ line["slope"] + line["offset"]))
        rows.append({"epsilon": epsilon, "outlier_probability": of_outlier})
    figure.colorbar(shading, ax=grid, label="Probability of the outlier's class")
    section.add_paragraph(
        "1,000 points from N(0, I), and one of another class near (10, 0). The green line is the "
        "decision boundary, where it is in view. Below 0.5 the outlier is classified wrongly. "
        "Under privacy one point cannot steer the boundary, so it differs from run to run."
    )
    section.add_figure(figure, "Decision boundaries around one outlier")
    section.add_results(rows)


_KEPT = (0.5, 0.25, 0.1, 0.01)
_COVERAGE = 0.8


def _imbalance(workspace: Workspace, study: Study, section: Section) -> None:
    """What happens to a class as it gets rarer."""
    is_rare, rows = workspace.data.labels(workspace.data.test) == 0, []
    for epsilon in study.epsilons:
        for kept in _KEPT:
            score, is_right = workspace.results(Cell(epsilon, first_class_kept=kept))["sr"]
            accepted = score <= np.quantile(score, _COVERAGE)
            missed = accepted & ~is_right
            events = {"accuracy": is_right, "accepted": accepted, "wrong_yet_accepted": missed}
            shares = {f"class_{name}": float(v[is_rare].mean()) for name, v in events.items()}
            rows.append({"epsilon": epsilon, "kept": kept, **shares})
    figure, grid = panels(["Right", "Wrong, yet accepted"], xscale="log", xlabel="Share kept")
    for axes, metric in zip(grid, ("class_accuracy", "class_wrong_yet_accepted"), strict=True):
        for epsilon in study.epsilons:
            values = [row[metric] for row in rows if row["epsilon"] == epsilon]
            axes.plot(_KEPT, values, "o-", label=epsilon_title(epsilon))
    grid[0].set_ylabel("Share of the class's test rows")
    grid[0].legend()
    section.add_paragraph(
        f"Only a share of the training rows of the class “{workspace.data.schema.classes[0]}” is "
        f"kept. SR accepts {_COVERAGE:.0%} of all test rows."
    )
    section.add_figure(figure, "Errors on a rare class")
    section.add_results(rows)


def _ensembles(workspace: Workspace, study: Study, section: Section) -> None:
    """Members that share all the records and the budget, against members with a shard each."""
    variants = {"one model": (MethodChoice(), "sr")} | {
        mode: (MethodChoice(ensemble_size=study.ensemble_size, ensemble_mode=mode), "de")
        for mode in ENSEMBLE_MODES
    }
    section.add_paragraph(f"{study.ensemble_size} members. Each row has the same total ε.")
    section.add_results(
        {"epsilon": epsilon, "variant": variant, "method": method}
        | workspace.metrics(Cell(epsilon, choice), method)
        for epsilon in [e for e in study.epsilons if e < math.inf] or [study.experiment_epsilon]
        for variant, (choice, method) in variants.items()
    )


_EPOCHS = 8  # Unless the study sets a length. Enough to rank the variants.


def _small_network(
    workspace: Workspace, activation: str, width: int, epsilon: float
) -> dict[str, float]:
    """Measures a network of `width` first filters, or 8 × `width` hidden units."""

    def build(seed: int) -> Network:
        with seeded(seed):
            model = _model(workspace.data.schema, activation, width)
        return network_from_model(model, workspace.data.schema, ModelChoice())

    privacy = workspace.training.privacy
    if privacy.epochs is None and privacy.steps is None:
        privacy = dataclasses.replace(privacy, epochs=_EPOCHS)
    training = dataclasses.replace(workspace.training, privacy=privacy)
    variant = (f"{activation} {width}", build)
    return dataclasses.replace(workspace, training=training, variant=variant).metrics(Cell(epsilon))


def _model(schema: Schema, activation: str, width: int) -> keras.Model:
    image = None if schema.kind == "table" else image_shape(schema.input_shape)
    body = [layers.Flatten(), layers.Dense(8 * width, activation)]
    if image and min(image[:2]) >= 20:
        hidden = hidden_options(activation)
        body = [
            layers.Reshape(image),
            Standardize(),
            layers.Conv2D(width, 8, strides=2, padding="same", **hidden),
            layers.MaxPooling2D(2, strides=1),
            layers.Conv2D(2 * width, 4, strides=2, **hidden),
            layers.MaxPooling2D(2, strides=1),
            layers.Flatten(),
            layers.Dense(2 * width, **hidden),
        ]
    return keras.Sequential([*body, layers.Dense(len(schema.classes))])


def _activation(workspace: Workspace, study: Study, section: Section) -> None:
    """A bounded activation against an unbounded one."""
    epsilon = study.experiment_epsilon
    section.add_paragraph(
        "A small network trained from its raw inputs, with the same rate, scored by SR."
    )
    section.add_results(
        {"epsilon": epsilon, "variant": name} | _small_network(workspace, name, 16, epsilon)
        for name in ("tanh", "relu")
    )


_WIDTHS = (4, 16, 32)


def _width(workspace: Workspace, study: Study, section: Section) -> None:
    """A wider network, which learns more and takes more noise."""
    rows = []
    figure, (axes,) = panels([""], xlabel="Width", ylabel="Accuracy", xticks=_WIDTHS)
    for epsilon in dict.fromkeys([math.inf, min(*study.epsilons, study.experiment_epsilon)]):
        by_width = [
            {"epsilon": epsilon, "variant": f"width {width}"}
            | _small_network(workspace, "tanh", width, epsilon)
            for width in _WIDTHS
        ]
        accuracies = [row["accuracy"] for row in by_width]
        axes.plot(_WIDTHS, accuracies, "o-", label=epsilon_title(epsilon))
        rows += by_width
    axes.legend()
    section.add_paragraph("A small tanh network trained from its raw inputs, scored by SR.")
    section.add_figure(figure, "Accuracy against width")
    section.add_results(rows)


_VARIANTS: dict[str, dict[str, Any]] = {
    **{f"k = {k}": {"sctd_k": k} for k in (1, 2, 3, 5, 10)},
    **{f"{count} checkpoints": {"serve_checkpoints": count} for count in (5, 10, 25, 50)},
    **{form: {"sctd_form": form} for form in ("sum", "max")},
    **{f"{way} weights": {"sctd_weighting": way} for way in ("paper", "reversed", "empirical")},
}
_TIES = {"ties kept": False, "ties broken": True}


def _sctd(workspace: Workspace, study: Study, section: Section) -> None:
    """SCTD's settings, and the disagreement that it is made of."""
    cell = Cell(study.experiment_epsilon)
    arrays = workspace.cached(("sctd", str(cell)), lambda: _measure_sctd(workspace, cell))
    is_right, rows = arrays["is_right"], []
    section.add_paragraph(
        f"One model at ε = {cell.epsilon:g} with {len(arrays['positions'])} checkpoints. The table "
        "gives normalized scores, with ties left as they are and with ties broken by SR. The "
        "empirical weights come from the test inputs, without their labels."
    )
    for variant in _VARIANTS:
        curves = {t.replace(" ", "_"): Curve.of(arrays[f"{variant}, {t}"], is_right) for t in _TIES}
        figures = {ties: curve.metrics()["normalized_score"] for ties, curve in curves.items()}
        rows.append({"variant": variant, **figures})
    section.add_results(rows)
    scores = {name: workspace.results(cell)[name] for name in ("sr", "sctd")}
    groups = {n: {"right": s[right], "wrong": s[~right]} for n, (s, right) in scores.items()}
    section.add_figure(plots.histograms_figure(groups, {}), "Scores of right and wrong answers")
    section.add_paragraph("Disagreement with the final label, over training:")
    section.add_figure(_moments(arrays), "Mean and variance of disagreement")
    section.add_paragraph("The labels of single inputs, from the surest to the least sure by SCTD:")
    section.add_figure(_trajectories(arrays, workspace), "Labels of single inputs over training")


def _checkpoint(members: Sequence[ModelOutputs], index: int) -> ScoredLogits:
    """Answers as one checkpoint does, and scores every row 0."""
    logits = members[0].history(np.arange(len(members[0].member.positions)))[:, index]
    return logits, tf.zeros_like(logits[:, 0])


def _measure_sctd(workspace: Workspace, cell: Cell) -> Arrays:
    members = workspace.members(cell)
    positions, schema = members[0].positions, workspace.data.schema
    each = {
        str(index): Method(functools.partial(_checkpoint, index=index))
        for index in range(len(positions))
    }
    truths, answers = Selector(schema, members).score_records(workspace.data.test, each)
    labels = np.stack([answers[name].top_class for name in each], axis=1)
    rates, loss = [(labels != labels[:, -1:]).mean(axis=0)], workspace.training.loss
    methods = {
        f"{variant}, {ties}": make_method(
            "sctd", members, loss, ScoreSettings(sctd_tie_break=breaks, **changes), rates
        )
        for variant, changes in _VARIANTS.items()
        for ties, breaks in _TIES.items()
    }
    scores = {name: scored.score for name, scored in workspace.score(members, methods).items()}
    return scores | {"labels": labels, "positions": positions, "is_right": labels[:, -1] == truths}


def _moments(arrays: Arrays) -> Any:
    figure, grid = panels(["Mean of aₜ", "Variance of aₜ"], xlabel="t / T")
    disagrees, is_right = arrays["labels"] != arrays["labels"][:, -1:], arrays["is_right"]
    groups = (("right", is_right, RIGHT_COLOUR), ("wrong", ~is_right, WRONG_COLOUR))
    for axes, moment in zip(grid, ("mean", "var"), strict=True):
        for name, rows, colour in groups:
            if rows.any():
                values = getattr(disagrees[rows], moment)(axis=0)
                axes.plot(arrays["positions"], values, color=colour, label=name)
    grid[0].legend()
    return figure


def _trajectories(arrays: Arrays, workspace: Workspace) -> Any:
    order = np.argsort(arrays["k = 3, ties broken"])
    rows = order[((len(order) - 1) * np.array([0.2, 0.9, 0.97, 1.0])).astype(int)]
    truths, names = workspace.data.labels(workspace.data.test), workspace.data.schema.classes
    titles = ["Right" if arrays["is_right"][row] else "Wrong" for row in rows]
    figure, grid = panels(titles, xlabel="t / T")
    for axes, row in zip(grid, rows, strict=True):
        seen = np.unique([*arrays["labels"][row], max(truths[row], 0)])
        axes.plot(arrays["positions"], np.searchsorted(seen, arrays["labels"][row]), ".-")
        axes.axhline(np.searchsorted(seen, truths[row]), color=_GREEN, ls="--", label="truth")
        axes.set_yticks(range(len(seen)), [names[index] for index in seen], parse_math=False)
        axes.set_ylim(-0.5, len(seen) - 0.5)
    grid[0].legend()
    return figure


_ROWS = 1000
_BLOCK = 50
_PGD_RADIUS = 2 / 255  # Of the inputs' range, in each value.
_PGD_STEPS = 10
_METHODS = ("sr", "sctd", "sctd_soft")


def _detection(workspace: Workspace, study: Study, section: Section) -> None:
    """Whether a score tells ordinary inputs from foreign ones, and from perturbed ones."""
    cell = Cell(study.experiment_epsilon)
    if workspace.data.schema.kind == "table":
        section.add_paragraph("This experiment perturbs arrays, so it does not apply to a table.")
        return
    key = ("detection", str(cell), study.ood_data and Source(study.ood_data).fingerprint())
    arrays = workspace.cached(key, lambda: _measure_detection(workspace, cell, study.ood_data))
    kinds = [kind for kind in ("foreign", "noise", "PGD") if f"{kind}/sr" in arrays]
    section.add_paragraph(
        f"Up to {_ROWS:,} test inputs at ε = {cell.epsilon:g}, against as many of each other kind. "
        f"PGD takes {_PGD_STEPS} steps on the final network, within 2/255 of the inputs' range. It "
        f"takes accuracy from {arrays['accuracy'][0]:.3f} to {arrays['accuracy'][1]:.3f}. An AUROC "
        "of 0.5 is chance, and a lower one means that the model is surer of the odd inputs."
    )
    rows, groups = [], {}
    for kind, method in itertools.product(kinds, _METHODS):
        usual, odd = arrays[f"test/{method}"], arrays[f"{kind}/{method}"]
        auroc = performance.auroc(np.r_[usual, odd], np.arange(len(usual) + len(odd)) >= len(usual))
        rows.append({"variant": kind, "method": method, "auroc": auroc})
        if method != "sctd_soft":
            groups[f"{method}: {kind}"] = {"test": usual, kind: odd}
    section.add_results(rows)
    section.add_figure(plots.histograms_figure(groups, {}), "Scores of ordinary and odd inputs")


def _measure_detection(workspace: Workspace, cell: Cell, ood_data: str | None) -> Arrays:
    members, schema = workspace.members(cell), workspace.data.schema
    network, methods = members[0].network, workspace.methods(cell, members)
    test = workspace.data.test.take(_spread(len(workspace.data.test)))
    x, labels = np.asarray(schema.model_inputs(test)), workspace.data.labels(test)
    noise = np.random.default_rng(0).uniform(x.min(), x.max(), x.shape).astype(np.float32)
    inputs = {"test": x, "noise": noise, "PGD": _perturbed(network, x, labels)}
    if ood_data is not None:
        foreign = read(Source(ood_data), schema, scratch=workspace.folder).records
        inputs["foreign"] = np.asarray(schema.model_inputs(foreign.take(_spread(len(foreign)))))

    selector = Selector(schema, members)
    arrays: Arrays = {}
    for kind, values in inputs.items():
        blocks = (values[start : start + _BLOCK] for start in range(0, len(values), _BLOCK))
        scores = selector.score(blocks, {name: methods[name] for name in _METHODS})
        arrays |= {f"{kind}/{name}": one.score for name, one in scores.items()}
        arrays[f"{kind}/top"] = scores["sr"].top_class
    accuracies = [np.mean(arrays[f"{kind}/top"] == labels) for kind in ("test", "PGD")]
    return {**arrays, "accuracy": np.array(accuracies)}


def _spread(count: int) -> np.ndarray:
    """Picks rows from all over, since files are often sorted by class."""
    return np.unique(np.linspace(0, count - 1, _ROWS).astype(int))


def _perturbed(network: Network, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Climbs the loss by projected gradient steps (Madry et al., 2018)."""
    low, high = x.min(), x.max()
    radius = _PGD_RADIUS * (high - low)

    @tf.function(reduce_retracing=True, autograph=False)
    def direction(inputs: tf.Tensor, truths: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            logits = network.head(network.frozen_features(inputs))
            loss = tf.nn.sparse_softmax_cross_entropy_with_logits(tf.maximum(truths, 0), logits)
        return tf.sign(tape.gradient(loss, inputs, unconnected_gradients="zero"))

    moved = x.copy()
    for start in range(0, len(x), _BLOCK):
        rows = slice(start, start + _BLOCK)
        for _ in range(_PGD_STEPS):
            stepped = moved[rows] + radius / 4 * direction(moved[rows], labels[rows]).numpy()
            moved[rows] = np.clip(stepped, x[rows] - radius, x[rows] + radius).clip(low, high)
    return moved


_EXPERIMENTS = {
    "bound": ("The bound is reached", _bound),
    "outlier": ("One outlier", _outlier),
    "imbalance": ("Class imbalance", _imbalance),
    "ensembles": ("Composed against partitioned ensembles", _ensembles),
    "activation": ("tanh against ReLU", _activation),
    "width": ("Width against noise", _width),
    "sctd": ("SCTD", _sctd),
    "detection": ("Detection", _detection),
}


def perform(workspace: Workspace, study: Study) -> list[Section]:
    """Runs the experiments that the study asks for."""
    sections = []
    for name, (title, experiment) in _EXPERIMENTS.items():
        if {name, "all"} & set(study.experiments):
            sections.append(Section(title))
            experiment(workspace, study, sections[-1])
    return sections
