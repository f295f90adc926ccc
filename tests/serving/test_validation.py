"""Each gate refuses an export that is broken in its way."""

import dataclasses
import shutil

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.core.protobuf import saved_model_pb2

from tests.serving.exports import VECTORS
from tfdpsc.errors import UnmetError
from tfdpsc.selection import rules
from tfdpsc.serving import decoding, saved_model, signatures, synthetic

pytestmark = pytest.mark.xdist_group("exports")


@pytest.fixture
def rewritten(export_of, tmp_path):
    """Exports a good model again, under whatever is patched, and returns the problems."""

    def problems(name="sr", threshold=None):
        made = export_of(name)
        saved_model.write_saved_model(
            made.selector, made.method, rules.SingleThreshold(threshold or made.threshold), tmp_path
        )
        return dataclasses.replace(made, folder=tmp_path).problems()

    return problems


@pytest.fixture
def altered(export_of, rewritten, monkeypatch):
    """The same, with the graph's inputs or outputs altered."""

    def problems(before=lambda x: x, after=lambda outputs: {}):
        selector = export_of("sr").selector
        original = selector.decide

        def decide(inputs, *rest):
            outputs = original(tf.reshape(before(inputs), [-1, 6]), *rest)
            return {**outputs, **after(outputs)}

        monkeypatch.setattr(selector, "decide", decide)
        return rewritten()

    return problems


@pytest.fixture
def copy(export_of, tmp_path):
    made = export_of("sr")
    return dataclasses.replace(made, folder=shutil.copytree(made.folder, tmp_path / "copy"))


def in_a_branch(function):
    return lambda x: tf.cond(tf.shape(x)[0] > 10**6, lambda: function(x), lambda: x)


@pytest.mark.parametrize(
    ("function", "words"),
    [
        (lambda x: tf.numpy_function(np.abs, [x], tf.float32), "calls back into Python"),
        (lambda x: xla.sort(x), "XLA operations (XlaSort)"),
    ],
)
def test_the_scan_reaches_functions_that_no_probe_runs(altered, function, words):
    assert words in altered(before=in_a_branch(function))


def test_no_function_is_left_that_must_be_compiled(altered, tmp_path):
    assert altered(before=in_a_branch(tf.function(tf.abs, jit_compile=True))) == ""
    assert b"_XlaMustCompile" not in (tmp_path / "saved_model.pb").read_bytes()


def test_an_output_without_a_batch_axis(altered):
    problems = altered(after=lambda outputs: {"score": tf.reduce_mean(outputs["score"])})
    assert "score has shape ()" in problems


def test_an_output_with_too_few_rows(altered):
    assert "label has shape" in altered(after=lambda outputs: {"label": outputs["label"][1:]})


def test_other_weights(export_of):
    wrong = dataclasses.replace(export_of("sr"), folder=export_of("de").folder)
    assert "differ from the offline ones" in wrong.problems()


def test_other_classes_and_labels(altered):
    problems = altered(after=lambda out: {"probabilities": tf.roll(out["probabilities"], 1, 1)})
    assert "other classes" in problems and "do not follow" in problems


def test_rows_that_mix_and_nan_that_passes(altered):
    def mixed(x):
        x = tf.where(tf.math.is_finite(x), tf.clip_by_value(x, -9, 9), 50.0)
        return x - 0.5 * tf.reduce_mean(x, axis=0)

    problems = altered(before=mixed)
    assert "depends on the other rows" in problems and "accepts a row with NaN" in problems


def test_a_threshold_that_is_one_float_too_high(export_of, rewritten):
    above = np.nextafter(np.float32(export_of("sr").threshold), np.float32(1))
    assert "the next float32" in rewritten(threshold=float(above))


def test_a_strict_comparison(export_of, rewritten, monkeypatch):
    export_of("sr")
    for module in (saved_model, rules):
        monkeypatch.setattr(module, "accepts", lambda score, threshold: score < threshold)
    assert "accept a score of exactly" in rewritten()


def test_bisection_finds_a_threshold_that_is_off_in_the_model_alone(
    export_of, rewritten, monkeypatch
):
    export_of("sr")
    monkeypatch.setattr(rules, "accepts", lambda score, limit: score <= limit * 1.00002)
    problems = rewritten()
    assert "exactly the scores up to" in problems and "next float32" not in problems


def test_the_search_finds_a_side_that_no_probe_is_on():
    probes = {"inputs": VECTORS.synthetic_inputs(24)}
    threshold = probes["inputs"].sum(axis=1).min() - 0.1

    def serve(batch):
        score = batch["inputs"].sum(axis=1)
        return {"score": score, "accepted": score <= threshold}

    near = serve(*synthetic.around_threshold(serve, probes))
    assert near["accepted"].tolist() == [True, True, False, False]
    np.testing.assert_allclose(near["score"], threshold, atol=0.03)


def test_a_row_that_fails_its_batch(altered):
    assert "fails a whole batch" in altered(before=lambda x: tf.debugging.check_numerics(x, "x"))


@pytest.mark.slow
def test_an_encoded_signature_that_reads_other_values(export_of, rewritten, monkeypatch):
    export_of("table")
    original = decoding.parse_examples

    def parse(serialized, columns):
        inputs, _ = original(serialized, columns)
        return {**inputs, "age_years": 90 - inputs["age_years"]}, True

    monkeypatch.setattr(decoding, "parse_examples", parse)
    assert "examples answers differently" in rewritten("table")


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("saved_model.pb", "no readable saved_model.pb"),
        (signatures.WARMUP_PATH, "warm-up requests are missing or damaged"),
    ],
)
def test_a_file_that_is_cut_short(copy, path, words):
    (copy.folder / path).write_bytes((copy.folder / path).read_bytes()[:30])
    assert words in copy.problems()


def test_variables_that_are_cut_short(copy):
    path = copy.folder / "variables/variables.data-00000-of-00001"
    path.write_bytes(path.read_bytes()[:30])
    assert "fails to load the export" in copy.problems()


def test_a_good_export_passes(copy):
    assert copy.problems() == ""


def test_a_checker_that_dies_gives_no_verdict(copy, tmp_path, monkeypatch):
    monkeypatch.setattr("tfdpsc.serving.validation._LIBRARIES", [tmp_path / "absent.so"])
    with pytest.raises(UnmetError, match=r"ended with status 1.*absent\.so"):
        copy.problems()


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda found: found.pop("score"), "no signature score"),
        (lambda found: found["serving_default"].inputs.clear(), "that takes ['inputs']"),
        (lambda found: found["serving_default"].outputs.pop("label"), "label has shape"),
    ],
)
def test_a_signature_that_lacks_a_part(copy, change, words):
    path = copy.folder / "saved_model.pb"
    saved = saved_model_pb2.SavedModel.FromString(path.read_bytes())
    change(saved.meta_graphs[0].signature_def)
    path.write_bytes(saved.SerializeToString())
    assert words in copy.problems()


def test_a_model_for_one_number_of_rows(altered):
    assert "fails on ordinary inputs" in altered(before=lambda x: tf.ensure_shape(x, [24, 6]))
