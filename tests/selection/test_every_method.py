"""One suite over all methods, on the embedded digits."""

import csv
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tfdpsc
from tests import support
from tests.support import blobs, read, trajectory, units_of
from tfdpsc.data.records import load_records
from tfdpsc.models.tf_internals import nodes_of
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.verification import verify
from tfdpsc.selection import losses
from tfdpsc.selection.settings import METHODS, LossSettings, MethodChoice
from tfdpsc.serving.validation import read_meta_graph

EPSILON = 8
FLAGS = {
    "plain": {"dropout": 0.1},
    "ensemble": {"ensemble_size": 2},
    "sn": {"sn_coverages": "0.5,0.8", "score_by": "rejection"},
    "sat": {"score_by": "rejection", "entropy_weight": 0.01},
    "dg": {},
}
pytestmark = [pytest.mark.unchecked, pytest.mark.xdist_group("methods")]


def marked(method):
    """Each takes a whole run. tests/serving checks the export of every method quickly."""
    return pytest.param(method, marks=() if method == "auto" else pytest.mark.slow)


@pytest.fixture(scope="module", params=list(map(marked, METHODS)))
def finished(request, tmp_path_factory):
    """Methods that can share a training run share a folder."""
    training = MethodChoice(request.param).training
    out = tmp_path_factory.getbasetemp() / f"methods-{training}"
    flags = {"epsilon": EPSILON, "num_checkpoints": 12, "seed": 0, **FLAGS[training]}
    keys = np.random.default_rng(0)
    with pytest.MonkeyPatch.context() as patch:  # The same draws each time, on 270 test rows.
        patch.setattr("tfdpsc.privacy.randomness.Randomness.key", lambda _: keys.bytes(32))
        assert support.tfdpsc("run", output_dir=out, method=request.param, **flags) == 0
    summary = read(out / "summary.json")
    x = load_records(out / "pipeline/ExampleGen/examples/1/Split-test").x
    return out, summary, x, out / "serving" / str(summary["pushed_version"])


@pytest.mark.parametrize(
    "training",
    [
        pytest.param("plain", marks=pytest.mark.slow),
        "sn",
        "sat",
        "dg",
        pytest.param("ensemble", marks=pytest.mark.slow),
    ],
)
def test_one_record_moves_the_sum_by_at_most_the_clip_norm(training):
    outputs = 3 + losses.extra_outputs(training, 3)
    layers = [keras.layers.Dense(5, "relu"), keras.layers.Dense(outputs)]
    model = keras.Sequential([keras.Input((6,)), *layers])
    x, y = blobs(21)
    x[20], moves = 300 * x[20], []
    for rows in (20, 21):
        objective = losses.make_objective(training, LossSettings(0.01, 0.0), 0, 3, rows)
        plan = Plan(1.0, 1, 0.1, 0.0, 1.0, 0.02 * (training == "sn"))
        moves.append(trajectory(model, units_of(x[:rows], y[:rows]), plan, objective))
    assert np.linalg.norm(moves[1] - moves[0]) <= 0.1 * (1 + 1e-4)
    assert np.linalg.norm(moves[0]) > 0.1


def test_everything_is_paid_for_once_within_the_target(finished):
    out, summary, _, pushed = finished
    privacy, runs = summary["privacy"], 2 if summary["method"] in ("sn", "de", "de_sctd") else 1
    assert 0.99 * EPSILON < privacy["epsilon"] == privacy["ledger_epsilon"] <= EPSILON
    assert privacy["runs"] == runs
    assert support.spends(out) == ["training"] * runs + ["calibration"]
    assert verify(pushed)["training"]["statistic_share"] == 0.02 * (summary["method"] == "sn")


def test_the_ranking_beats_chance(finished):
    summary = finished[1]
    figures = summary["methods"][summary["method"]]
    assert figures["accuracy"] > 0.6
    assert figures["auc"] > figures["accuracy"]


def test_rows_are_independent_and_broken_rows_are_rejected(finished):
    classifier, x = tfdpsc.load(finished[0]), finished[2][:40].copy()
    together = classifier.predict(x)
    x[0], x[1] = np.nan, 3e38
    mixed = classifier.predict(x[::-1])
    assert mixed.score[::-1][2:] == pytest.approx(together.score[2:], rel=1e-3)
    assert classifier.predict(x[5:6]).score == pytest.approx(together.score[5:6], rel=1e-3)
    assert (mixed.prediction[-1], mixed.label[-1]) == (-1, "")
    assert np.isfinite(mixed.score).all()
    assert np.isfinite(mixed.probabilities).all()


def test_session_loader_predict_and_summary_agree(finished, tmp_path):
    out, summary, x, pushed = finished
    np.savez(tmp_path / "x.npz", x=x)
    flags = {"data": tmp_path / "x.npz", "predictions": tmp_path / "p.csv"}
    assert support.tfdpsc("predict", output_dir=out, **flags) == 0
    with (tmp_path / "p.csv").open() as file:
        written = [int(row["prediction"]) for row in csv.DictReader(file)]
    with tf.compat.v1.Session(graph=tf.Graph()) as session:
        meta = tf.compat.v1.saved_model.load(session, ["serve"], str(pushed))
        signature = meta.signature_def["serving_default"]
        fetches = {name: output.name for name, output in signature.outputs.items()}
        served = session.run(fetches, {signature.inputs["inputs"].name: x})
    assert served["prediction"].tolist() == written
    assert np.array_equal(served["accepted"], served["score"] <= summary["threshold"])
    assert served["accepted"].mean() == summary["test"]["coverage"]


def arrays_shipped(out, pushed):
    """Lists the shapes of all variables, graph constants and Keras weights."""
    shapes = [shape for _, shape in tf.train.list_variables(str(pushed / "variables/variables"))]
    shapes += [w.shape for w in keras.saving.load_model(out / "model.keras").weights]
    constants = (n for n in nodes_of(read_meta_graph(pushed).graph_def) if n.op == "Const")
    return shapes + [[d.size for d in n.attr["value"].tensor.tensor_shape.dim] for n in constants]


def test_no_shareable_file_has_a_value_per_training_record(finished):
    out, summary, _, pushed = finished
    rows = len(load_records(out / "pipeline/ExampleGen/examples/1/Split-train"))
    assert all(rows not in shape for shape in arrays_shipped(out, pushed))

    # SAT's table is NumPy, so it could leave as raw bytes or as text, in any file.
    with np.load(max(out.glob("pipeline/Trainer/model/1/checkpoints/state-*.npz"))) as state:
        tables = [state[name] for name in state.files if name.startswith("by_row_")]
    assert len(tables) == (summary["method"] == "sat")
    paths = [out / "model.keras", out / "privacy.json", *filter(Path.is_file, pushed.rglob("*"))]
    shipped = b"".join(path.read_bytes() for path in paths)
    for table in tables:
        first = np.flatnonzero((table[:-1] < 1) & (table[1:] < 1))[0]
        pair = table[first : first + 2]
        forms = (pair.tobytes(), pair.astype(float).tobytes(), str(float(pair[0]))[:11].encode())
        assert not any(form in shipped for form in forms)
