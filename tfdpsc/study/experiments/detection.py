"""Whether a score tells ordinary inputs from foreign ones, and from ones perturbed to mislead."""

import numpy as np
import tensorflow as tf
from sklearn.metrics import roc_auc_score

from tfdpsc.data.source import Source, read_for_prediction
from tfdpsc.evaluation import plots
from tfdpsc.models.network import Network
from tfdpsc.selection.selector import Selector
from tfdpsc.study.report import Section
from tfdpsc.study.settings import Study
from tfdpsc.study.workspace import Arrays, Cell, Workspace

_ROWS = 1000
_BLOCK = 50
_PGD_RADIUS = 2 / 255  # Of the inputs' range, in each value.
_PGD_STEPS = 10
_METHODS = ("sr", "sctd", "sctd_soft")


def run(workspace: Workspace, study: Study) -> Section:
    section, cell = Section("Detection"), Cell(study.experiment_epsilon)
    if workspace.data.schema.kind == "table":
        section.add_paragraph("This experiment perturbs arrays, so it does not apply to a table.")
        return section
    key = ("detection", str(cell), study.ood_data and Source(study.ood_data).fingerprint())
    found = workspace.cached(key, lambda: _measure(workspace, cell, study.ood_data))
    kinds = [kind for kind in ("foreign", "noise", "PGD") if f"{kind}/sr" in found]
    section.add_paragraph(
        f"Up to {_ROWS:,} test inputs at ε = {cell.epsilon:g}, against as many of each other kind. "
        f"PGD takes {_PGD_STEPS} steps on the final network, within 2/255 of the inputs' range. It "
        f"takes accuracy from {found['accuracy'][0]:.3f} to {found['accuracy'][1]:.3f}. An AUROC "
        "of 0.5 is chance, and a lower one means that the model is surer of the odd inputs."
    )
    rows = []
    for kind in kinds:
        for method in _METHODS:
            usual, odd = found[f"test/{method}"], found[f"{kind}/{method}"]
            auroc = roc_auc_score(np.arange(len(usual) + len(odd)) >= len(usual), [*usual, *odd])
            rows.append({"variant": kind, "method": method, "auroc": float(auroc)})
    section.add_results(rows)
    groups = {
        f"{method}: {kind}": {"test": found[f"test/{method}"], kind: found[f"{kind}/{method}"]}
        for kind in kinds
        for method in _METHODS[:2]
    }
    section.add_figure(plots.histograms_figure(groups, {}), "Scores of ordinary and odd inputs")
    return section


def _measure(workspace: Workspace, cell: Cell, ood_data: str | None) -> Arrays:
    members, schema = workspace.members(cell), workspace.data.schema
    network, methods = members[0].network, workspace.methods(cell, members)
    test = workspace.data.test.take(_spread(len(workspace.data.test)))
    x, labels = np.asarray(schema.model_inputs(test)), workspace.data.labels(test)
    noise = np.random.default_rng(0).uniform(x.min(), x.max(), x.shape).astype(np.float32)
    inputs = {"test": x, "noise": noise, "PGD": perturbed(network, x, labels)}
    if ood_data is not None:
        foreign = read_for_prediction(ood_data, schema, workspace.folder)
        inputs["foreign"] = np.asarray(schema.model_inputs(foreign.take(_spread(len(foreign)))))

    selector = Selector(schema, members)
    found: Arrays = {}
    for kind, values in inputs.items():
        blocks = (values[start : start + _BLOCK] for start in range(0, len(values), _BLOCK))
        scores = selector.score(blocks, {name: methods[name] for name in _METHODS})
        found |= {f"{kind}/{name}": own.score for name, own in scores.items()}
        found[f"{kind}/top"] = scores["sr"].top_class
    accuracies = [np.mean(found[f"{kind}/top"] == labels) for kind in ("test", "PGD")]
    return {**found, "accuracy": np.array(accuracies)}


def _spread(count: int) -> np.ndarray:
    """Picks rows from all over, since files are often sorted by class."""
    return np.unique(np.linspace(0, count - 1, _ROWS).astype(int))


def perturbed(network: Network, x: np.ndarray, labels: np.ndarray) -> np.ndarray:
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
