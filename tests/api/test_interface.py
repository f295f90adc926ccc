"""What Python callers are shown and told."""

import logging

import numpy as np
import pandas
import pytest
import tensorflow as tf

import tfdpsc
from tests.support import blobs, dense, executions, read, spends
from tests.support import tfdpsc as command
from tfdpsc.api.arguments import as_options, prepared
from tfdpsc.components.for_python import ARGUMENTS, for_python
from tfdpsc.errors import naming_arguments

QUICK = {"steps": 20, "num_checkpoints": 2, "classes": [0, 1, 2]}
NAMES = ["<script>a</script>", "b & --epsilon", "c"]


@pytest.fixture(scope="module")
def classifier():
    made = tfdpsc.fit(dense(6, 3), *blobs(3000), **{**QUICK, "classes": NAMES}, verbose=0)
    assert made.evaluate(*blobs(seed=2))["coverage"] == 1 and "none yet" in repr(made)
    return made.calibrate(*blobs(2000, seed=1))


def test_evaluate_measures_what_predict_answers(classifier):
    x, y = blobs(seed=2)
    figures, answers = classifier.evaluate(x, y), classifier.predict(x)
    assert figures["coverage"] == pytest.approx(answers.accepted.mean())
    assert figures["accuracy"] == pytest.approx(np.mean(answers.top_class == y))
    right = (answers.prediction == y)[answers.accepted]
    assert figures["selective_accuracy"] == pytest.approx(right.mean())
    assert list(figures["per_class"]) == NAMES and figures["warnings"] == []
    with pytest.raises(tfdpsc.InputError, match="no labels"):
        classifier.evaluate(x)


def test_a_numpy_number_stands_for_every_class():
    options = as_options({"target_class_risk": np.float32(0.25), "error_costs": np.int64(2)})
    assert options == {"target_class_risk": ("0.25",), "error_costs": ("2",)}


def test_to_frame(classifier):
    answers = classifier.predict(blobs(50, seed=2)[0])
    frame = answers.to_frame()
    assert list(frame) == ["prediction", "label", "accepted", "score", *(f"p_{n}" for n in NAMES)]
    np.testing.assert_array_equal(frame.iloc[:, 4:], answers.probabilities)
    assert list(frame["label"]) == list(answers.label)


def test_a_classifier_describes_itself_and_escapes_names(classifier):
    assert str(classifier.privacy) in repr(classifier) and classifier.method in repr(classifier)
    shown = classifier._repr_html_()
    assert "&lt;script&gt;" in shown and "<script>" not in shown


@pytest.mark.slow
def test_progress_ends_on_what_was_spent_and_can_be_silenced(capsys):
    fitted = tfdpsc.fit(dense(6, 3), *blobs(), **QUICK)
    last = capsys.readouterr().err.splitlines()[-1]
    assert last == f"Training: step 20/20, ε spent {fitted.privacy.epsilon:.2f}"
    tfdpsc.fit(dense(6, 3), *blobs(), **QUICK, verbose=0)
    assert capsys.readouterr() == ("", "")


@pytest.mark.slow
def test_a_dry_run_spends_nothing_and_foretells_the_run(tmp_path, capsys):
    options = {**QUICK, "epsilon": 2, "output_dir": tmp_path / "run"}
    forecast = tfdpsc.fit(dense(6, 3), *blobs(), dry_run=True, **options)
    assert "nothing was spent" in capsys.readouterr().out and not (tmp_path / "run").exists()
    privacy = tfdpsc.fit(dense(6, 3), *blobs(), **options).privacy
    assert forecast.privacy.noise_multiplier == privacy.noise_multiplier and not forecast.problems


@pytest.mark.parametrize(
    ("written", "reworded"),
    [
        ("Lower --learning_rate.", "Lower `learning_rate`."),
        ("Pass --batch_norm=freeze, or --epochs=2.5.", 'Pass batch_norm="freeze", or epochs=2.5.'),
        ("The model's --group_column (--data)", "The model's `groups` (`x`)"),
        ("It's --report_by=a,b", 'It\'s report_by=["a", "b"]'),
        ("'a --epsilon' and \"it's --delta\" in x/--steps or --steps.csv", None),
        ("Run `tfdpsc budget --ledger=x` or --port.", None),
    ],
)
def test_flags_become_arguments_and_quoted_text_stays(written, reworded):
    assert naming_arguments(written, ARGUMENTS) == (reworded or written)


def test_each_caller_is_told_in_its_own_words(tmp_path, capsys, caplog):
    frame = pandas.DataFrame({"a": range(9), "b": [0, 1, 0] * 3})
    with pytest.raises(tfdpsc.InputError, match=r"Give `public_data`\.$"):
        tfdpsc.fit(None, frame, "b", sctd_weighting="empirical")
    with pytest.raises(tfdpsc.InputError, match="' --epsilon'"):
        tfdpsc.fit(None, frame, " --epsilon")
    with pytest.raises(tfdpsc.InputError, match=r"^learning_rate must"):
        tfdpsc.fit(None, frame, "b", learning_rate=-1)
    assert command("train", output_dir=tmp_path, learning_rate=-1) == 2
    assert command("train", output_dir=tmp_path, epochs=1, steps=1) == 2
    assert command("train", output_dir=tmp_path, sctd_weighting="empirical") == 2
    said = capsys.readouterr().err
    assert "--learning_rate must" in said and "--epochs and --steps each" in said
    assert "Give --public_data." in said

    def warn():
        logging.getLogger("tfdpsc.any").warning("Raise --epsilon for %r.", "--delta")

    for_python(warn)()
    warn()
    assert caplog.messages == ["Raise `epsilon` for '--delta'.", "Raise --epsilon for '--delta'."]


def test_only_our_retracing_is_hidden(caplog):
    def retrace():  # TensorFlow itself says this only twice in a process.
        tf.get_logger().warning("5 out of the last 5 calls to f triggered tf.function retracing.")

    with caplog.at_level(logging.WARNING, "tensorflow"):
        for_python(retrace)()
        assert "retracing" not in caplog.text
        retrace()
        assert "retracing" in caplog.text


def test_what_compile_set_is_not_dropped_in_silence(caplog):
    model = dense(6, 3)
    prepared(model, {})
    model.compile("adam", "sparse_categorical_crossentropy")
    prepared(model, {"loss": model.loss, "optimizer": model.optimizer})
    assert caplog.messages == []
    prepared(model, {})
    (message,) = caplog.messages
    assert message.endswith("pass loss=model.loss, optimizer=model.optimizer.")


@pytest.mark.slow
def test_a_search_is_paid_for_or_runs_on_public_data(tmp_path):
    options = {"trials": 2, "step_counts": [10], "classes": [0, 1, 2], "num_checkpoints": 2}
    x, y = blobs(3000)
    private = tfdpsc.tune(dense(6, 3), x, y, epsilon=3, output_dir=tmp_path / "a", **options)
    assert spends(tmp_path / "a") == ["tuning"] and private.privacy.epsilon <= 3

    options["output_dir"] = folder = tmp_path / "b"
    with pytest.raises(tfdpsc.InputError, match="public_data is declared public, but it repeats"):
        tfdpsc.tune(dense(6, 3), x, y, public_data=(x[:500], y[:500]), **options)
    for _ in range(2):
        best = tfdpsc.tune(dense(6, 3), x, y, public_data=blobs(seed=1), **options)
    assert spends(folder) == ["training"] and executions(folder, "PublicTuner") == 1
    assert best.privacy.steps == 10 and best.evaluate(*blobs(seed=2))["accuracy"] > 0.7
    assert any("public_data" in fact for fact in read(folder / "privacy.json")["public"])
