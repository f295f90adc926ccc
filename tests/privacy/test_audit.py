"""`tfdpsc audit` fails a trainer whose noise or clipping is not what it claims."""

import json
import shutil
import tarfile
import types

import keras
import pytest

from benchmarks.noise import plain_noise
from tests.support import ROOT, read, tfdpsc
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection.losses import CrossEntropy
from tfdpsc.training import audit, loop, optimizer
from tfdpsc.training.audit import audit_canaries, stand_in
from tfdpsc.training.optimizer import PrivateOptimizer
from tfdpsc.training.settings import TrainingSettings

pytestmark = pytest.mark.unchecked

PLAN = Plan(0.1, 30, 0.5, 2.0, 100.0)


def noise(plan=PLAN):
    return audit.measure_noise(stand_in(TrainingSettings()), plan, Randomness("0"))


def scale_noise(monkeypatch, factor):
    normal = optimizer.standard_normal
    monkeypatch.setattr(optimizer, "standard_normal", lambda *a: normal(*a) * factor)


def scale_clip(monkeypatch, factor):
    make = loop.make_engine
    monkeypatch.setattr(
        loop, "make_engine", lambda n, unit, c, size: make(n, unit, factor and c * factor, size)
    )


@pytest.mark.parametrize(
    "plan",
    [
        Plan(0.1, 30, 0.5, 2.0, 100.0, sampling="fixed"),
        Plan(0.1, 30, 0.5, 2.0, 100.0, 0.2, "shuffle", 0.5, 0.1),
    ],
)
def test_the_right_noise_passes(plan):
    found = noise(plan)
    assert (found.problems, found.figures["noise_ratio"]) == ([], pytest.approx(1, abs=0.03))


@pytest.mark.parametrize("factor", [0.9, 0.5])
def test_too_little_noise_fails(monkeypatch, factor):
    scale_noise(monkeypatch, factor)
    found = noise()
    assert found.figures["noise_ratio"] == pytest.approx(factor, abs=0.03)
    assert "noise on the weights" in found.problems[0]


def test_noise_that_repeats_fails(monkeypatch):
    filling = Randomness.filling
    monkeypatch.setattr(Randomness, "filling", lambda _, memory: filling(Randomness("1"), memory))
    assert noise().problems


def test_one_small_variable_without_noise_fails(monkeypatch):
    step = PrivateOptimizer.step

    def spare_last_bias(self, *arguments):
        step(self, *arguments)
        self._variables[-1].assign([0.0] * 10)

    monkeypatch.setattr(PrivateOptimizer, "step", spare_last_bias)
    assert "bias is 0.000 times" in noise().problems[0]


@pytest.mark.parametrize(
    ("plan", "engine"),
    [
        (Plan(0.1, 30, 0.3, 0.01, 100.0, 0.2, "fixed", 0.5, 0.1), "auto"),
        pytest.param(Plan(0.1, 30, 7.0, 300.0, 100.0), "vectorized", marks=pytest.mark.slow),
    ],
)
def test_the_low_bits_pass_on_the_grid_and_fail_without_it(plan, engine):
    found = audit.read_low_bits(plan, engine, Randomness("0"))
    assert found.problems == [] and min(found.figures["low_bits"]["off_rays"]) > 0
    with plain_noise():
        found = audit.read_low_bits(plan, engine, Randomness("0"))
    assert min(found.figures["low_bits"]["off_grid"]) > 60_000 and len(found.problems) == 2
    assert (
        found.figures["low_bits"]["off_rays"][0] == 0
        and found.figures["low_bits"]["off_rays"][1] > 100
    )


@pytest.mark.parametrize(("factor", "least"), [(1.02, 1.019), (None, 1000)])
def test_a_loose_or_missing_clip_fails(monkeypatch, factor, least):
    scale_clip(monkeypatch, factor)
    found = audit.measure_clipping(stand_in(TrainingSettings()), PLAN, Randomness("0"))
    assert found.figures["clip_ratio"] > least
    assert "moved the summed gradient" in found.problems[0]


def test_canaries_are_found_in_fixed_batches_that_were_planned_for_more_units():
    plan = Plan(0.5, 10, 1.0, 0.1, 5000.0, sampling="fixed")
    budget = types.SimpleNamespace(plan=plan, delta=1e-5, epsilon=2)
    assert audit_canaries(budget, 400, 0.95, "auto", Randomness("0")).problems


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["float32", "mixed_float16", "mixed_bfloat16"])
def test_tokens_dropout_and_constraints_raise_no_false_alarm(precision):
    layers = keras.layers
    keras.utils.set_random_seed(0)
    last = layers.Dense(3, kernel_constraint="max_norm", kernel_regularizer="l2")
    hidden = [layers.Embedding(50, 16), layers.Flatten(), layers.Dense(16), layers.Dropout(0.5)]
    model = keras.Sequential([keras.Input((4,)), *hidden, last])
    recipe = TrainingSettings(precision=precision)
    subject = audit.Subject(model, 3, lambda rows: CrossEntropy(3), recipe, 3)
    for measure in (audit.measure_noise, audit.measure_clipping):
        assert measure(subject, PLAN, Randomness("0")).problems == []


@pytest.mark.slow
def test_the_command_passes_the_trainer_and_fails_a_broken_one(monkeypatch, capsys):
    flags = {"steps": 30, "batch_size": 3000}
    assert tfdpsc("audit", **flags) == 0
    scale_clip(monkeypatch, None)
    with plain_noise(), monkeypatch.context() as patch:
        scale_noise(patch, 0.9)
        assert tfdpsc("audit", **flags) == 3
    shown = capsys.readouterr().err
    for words in ("the noise on", "the clip norm", "the canaries show", "their grid", "low bits"):
        assert words in shown


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "objective", "outputs", "rows"),
    [("people", "SelfAdaptiveTraining", 3, 4), ("tuned", "CrossEntropy", 3, 1)],
)
def test_a_folders_own_run_is_audited_without_its_data(
    tmp_path, monkeypatch, capsys, name, objective, outputs, rows
):
    with tarfile.open(ROOT / "tests/compatibility/frozen/feddd52.tar.xz") as archive:
        archive.extractall(tmp_path, filter="tar")
    out, train, runs = tmp_path / name, loop.take_steps, []
    for split in out.glob("pipeline/ExampleGen/examples/*/Split-*"):
        shutil.rmtree(split)
    ledger, summary = read(out / "ledger.json"), read(out / "summary.json")
    monkeypatch.setattr(loop, "take_steps", lambda *a: runs.append(a) or train(*a))
    scale_noise(monkeypatch, 0.9)

    assert tfdpsc("audit", output_dir=out, canaries=100, json=True) == 3
    result = json.loads(capsys.readouterr().out)
    assert result["noise_ratio"] == pytest.approx(0.9, abs=0.045)
    assert result["clip_ratio"] == pytest.approx(1, abs=1e-3)
    model, units, loss, recipe, charge = runs[0][:5]
    plan, canaries = charge.mechanism, runs[-1][4].mechanism
    assert (type(loss).__name__, model.output_shape[-1]) == (objective, outputs)
    assert (units.rows_per_unit, recipe.engine) == (rows, summary["training"]["engine"])
    for field in ("noise_multiplier", "l2_norm_clip", "sampling_prob"):
        assert getattr(plan, field) == getattr(canaries, field) == summary["privacy"][field]
    assert read(out / "ledger.json") == ledger
