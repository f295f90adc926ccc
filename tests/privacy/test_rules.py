"""The privacy rules, through the real trainer.

Each rule is one check. It must pass as the code stands, and fail under every listed sabotage.
"""

import copy
import dataclasses
import hashlib
import itertools
import math
import random
import shutil
import subprocess
import sys

import dp_accounting
import keras
import numpy as np
import pytest

import tfdpsc
from tests import support
from tests.support import blobs, dense, read, trajectory, units_of
from tfdpsc.components import calibrator
from tfdpsc.data import splits
from tfdpsc.data.records import load_records
from tfdpsc.models import probing
from tfdpsc.privacy import accounting, sampling, tf_privacy
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection.noisy_counts import threshold_grid
from tfdpsc.training import loop, optimizer

pytestmark = pytest.mark.unchecked


def reference_epsilon(privacy, accountant=dp_accounting.rdp.RdpAccountant):
    step = dp_accounting.GaussianDpEvent(privacy.noise_multiplier)
    step = dp_accounting.PoissonSampledDpEvent(privacy.sampling_prob, step)
    return accountant().compose(step, privacy.steps).get_epsilon(privacy.delta)


def aligned(rows, width):
    """Records whose gradients are all huge, and all point the same way along feature 0."""
    x, y = np.zeros((rows, width), np.float32), np.arange(rows) % 2
    x[:, 0] = 100 * (1 - 2 * y)
    return x, y


def one_plan(tmp_path):
    """What the weights show of q, steps, C and σ is what the report says."""
    rate, model = 1e-6, dense(3000, 2, use_bias=False)
    fitted = tfdpsc.fit(
        model, *aligned(2000, 3000), epsilon=2, steps=30, batch_size=200, l2_norm_clip=0.5,
        learning_rate=rate, momentum=0.0, num_checkpoints=1,
    )  # fmt: skip
    privacy, moved = fitted.privacy, fitted.model.get_weights()[0] / rate
    clip, batch = privacy.l2_norm_clip, privacy.expected_batch_size
    gradients_summed = np.linalg.norm(moved[0]) * batch / clip
    assert gradients_summed == pytest.approx(2000 * privacy.sampling_prob * privacy.steps, rel=0.07)
    noise = moved[1:].std() * batch / clip / math.sqrt(privacy.steps)
    assert noise == pytest.approx(privacy.noise_multiplier, rel=0.05)
    assert privacy.epsilon == pytest.approx(reference_epsilon(privacy), rel=0.01)


def poisson_batches(tmp_path):
    """Batch sizes, read off the updates, are binomial. Empty batches count and get noise."""
    plan = Plan(0.05, 300, 1.0, 0.01, 2.0)
    x, y = aligned(40, 50)
    model = dense(50, 2, use_bias=False)
    steps = trajectory(model, units_of(x, y), plan, learning_rate=1e-6) * 2e6
    sizes = np.rint(np.linalg.norm(steps[:, :2], axis=1))
    assert len(sizes) == 300
    assert sizes.var() > 0.5
    assert sizes.max() >= 5
    assert np.mean(sizes == 0) == pytest.approx(0.95**40, abs=0.09)
    assert sizes.mean() == pytest.approx(2, abs=0.4)
    assert sizes.var() == pytest.approx(1.9, abs=0.8)
    assert steps[sizes == 0, 2:].std(axis=1).min() > 0.005


def awkward_model():
    inputs, shared = keras.Input((6,)), keras.layers.Dense(6, activation="relu")
    hidden = keras.layers.Dropout(0.3)(shared(shared(inputs)) + inputs)
    return keras.Model(inputs, keras.layers.Dense(3)(hidden))


def bounded_sensitivity(tmp_path):
    """Other records' dropout masks differ between runs, so the extreme ones are drawn alone."""
    x = np.array([[1e3] * 6, [-1e12] * 6, [3e38] * 6, [np.nan] * 6, [np.inf] * 6], np.float32)
    x = np.repeat(x, 3, axis=0)
    plan, turns = Plan(1.0, len(x), 0.5, 0.0, 1.0), itertools.count()
    units = units_of(x, np.arange(len(x)) % 3, class_weights=np.array([50.0, 50.0, 1.0]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampling, "draw_batch", lambda *_: np.array([next(turns)]))
        norms = np.linalg.norm(trajectory(awkward_model(), units, plan), axis=1)
    assert norms.max() == pytest.approx(0.5, rel=1e-4)
    assert not norms[9:].any()


def noise_once(tmp_path):
    """With zero gradients, a step is noise of σ·C over the expected batch size, for any draw."""
    plan = Plan(0.5, 6, 0.3, 2.0, 7.0)
    units = units_of(np.zeros((600, 4000)), np.zeros(600))
    steps = trajectory(dense(4000, 2, use_bias=False), units, plan)
    assert steps.std(axis=1) == pytest.approx([2.0 * 0.3 / 7.0] * 6, rel=0.05)


def fresh_randomness(tmp_path):
    """No seed makes noise or batches repeat between variables, steps or runs."""
    runs, batches = [], []
    for _ in range(2):
        keras.utils.set_random_seed(1)
        layers = [keras.layers.Dense(40, use_bias=False) for _ in range(2)]
        model = keras.Sequential([keras.Input((40,)), *layers])
        plan = Plan(0.5, 2, 1.0, 1.0, 1.0)
        runs.append(trajectory(model, units_of(np.zeros((4, 40)), np.zeros(4)), plan))
        batches.append(sampling.draw_batch(plan, 200, 1, Randomness(), "").tolist())
    correlations = np.corrcoef(np.reshape(runs, (8, 1600)))
    assert np.abs(correlations - np.eye(8)).max() < 0.15
    assert batches[0] != batches[1]


def speed_changes_nothing(tmp_path):
    plan, model = Plan(0.3, 2, 0.5, 1.0, 30.0), dense(6, 3, kernel_initializer="he_normal")
    results = []
    engines = [("layerwise", 4), ("layerwise", 64), ("vectorized", 7)]
    for engine, chunk in engines + [("tfp", 3)] * tf_privacy.is_installed():
        with pytest.MonkeyPatch.context() as patch:
            make = loop.make_engine
            patch.setattr(loop, "make_engine", lambda *a, c=chunk, m=make: m(*a, size=c))
            units = units_of(*blobs(100))
            results.append(
                trajectory(model, units, plan, randomness=Randomness("0"), engine=engine)
            )
        assert results[-1] == pytest.approx(results[0], abs=1e-6)


def mixing_layers_refused(tmp_path):
    def model(trainable):
        norm = keras.layers.BatchNormalization(name="norm", trainable=trainable)
        return keras.Sequential([keras.Input((6,)), keras.layers.Dense(4), norm, dense(4, 3)])

    try:
        tfdpsc.fit(model(True), *blobs(), steps=1, output_dir=tmp_path)
        refusal = ""
    except tfdpsc.InputError as error:
        refusal = str(error)
    assert "norm" in refusal
    assert support.spends(tmp_path) == []
    assert tfdpsc.fit(model(False), *blobs(), steps=1).privacy.private


def all_else_is_paid_for(tmp_path):
    """The classes and the threshold come from noisy releases that the ledger holds."""
    x, y = blobs(3000)
    labels = np.array(["a", "b", "c"], dtype="<U9")[y]
    labels[:8] = [f"secret{i}" for i in range(8)]
    np.savez(tmp_path / "d.npz", x_train=x, y_train=labels)
    out = tmp_path / "out"
    flags = {"data": tmp_path / "d.npz", "output_dir": out, "steps": 5, "method": "sr"}
    assert support.train_and_evaluate(**flags) == 0
    assert read(out / "summary.json")["classes"] == ["a", "b", "c"]
    assert sorted(support.spends(out)) == ["calibration", "schema discovery", "training"]

    released = read(out / "pipeline/Calibrator/release/1/release.json")["tallies"]["sr"]
    scores = np.load(out / "pipeline/Scorer/scores/1/scores.npz")["scores"][0]
    exact = np.searchsorted(np.sort(scores), threshold_grid(1.0), side="right")
    error = np.sum([released[name] for name in ("right", "wrong", "pilot")], axis=0) - exact
    noise = read(out / "privacy.json")["spends"][-1]["event"]["noise_multiplier"]
    assert np.diff(error).std() > 3 * noise

    # Later targets must manage without the calibration data.
    shutil.rmtree(out / "pipeline/ExampleGen/examples/1/Split-calibration")
    (out / "pipeline/Scorer/scores/1/scores.npz").unlink()
    assert support.tfdpsc("evaluate", **{**flags, "method": "sctd"}, target_coverage=0.5) == 0
    assert len(support.spends(out)) == 3


def hashed_splits(tmp_path):
    """Under one key, one more record changes one split by that record. q ignores real sizes."""
    x, y = blobs(500)
    x[1:40], y[1:40] = x[0], y[0]
    found = []
    for first in (0, 1):
        np.savez(tmp_path / "d.npz", x_train=x[first:], y_train=y[first:], class_names=list("abc"))
        out = tmp_path / f"out{first}"
        flags = {"data": tmp_path / "d.npz", "steps": 1, "batch_size": 50, "insecure_seed": 7}
        assert support.tfdpsc("train", output_dir=out, **flags) == 0
        folders = sorted((out / "pipeline/ExampleGen/examples/1").glob("Split-*"))
        found.append([sorted(row.tobytes() for row in load_records(f).x) for f in folders])
        privacy = read(out / "privacy.json")["privacy"]
        assert privacy["sampling_prob"] == pytest.approx(50 / (0.65 * (500 - first)))
        assert (privacy["private"], privacy["epsilon"]) == (False, None)
    changed = [(more, less) for more, less in zip(*found, strict=True) if more != less]
    assert len(changed) == 1
    assert sorted([*changed[0][1], x[0].tobytes()]) == changed[0][0]


def honest_epsilon(tmp_path):
    fitted = tfdpsc.fit(dense(6, 3), *blobs(), epsilon=1 / 3, steps=3, output_dir=tmp_path)
    orders = accounting._RDP_ORDERS
    true = reference_epsilon(fitted.privacy, lambda: dp_accounting.rdp.RdpAccountant(orders))
    assert 0 < true <= fitted.privacy.epsilon <= 1 / 3
    report = read(tmp_path / "privacy.json")
    assert "N = 600" in report["public"][0]
    assert any("initial weights" in fact for fact in report["public"])
    assert any("summary.json" in limit for limit in report["not_covered"])


def wrapped(owner, name, change):
    """A sabotage that replaces a function by `change(original, *arguments)`."""

    def apply(patch):
        original = getattr(owner, name)
        patch.setattr(owner, name, lambda *a, **k: change(original, *a, **k))

    return apply


def replaced(owner, name, value):
    return lambda patch: patch.setattr(owner, name, value)


def a_new_release(run, is_public):
    releases = (calibrator._release(run, number, is_public) for number in range(9))
    return next(release for release in releases if not release.is_done)


def redraw_if_empty(draw, *arguments):
    while not len(batch := draw(*arguments)):
        pass
    return batch


def scaled_engine(factor):
    def change(make, *arguments, **options):
        engine = make(*arguments, **options)
        honest = engine.clipped_sum

        def clipped_sum(features, batch):
            result, scale = honest(features, batch), factor(engine)
            return dataclasses.replace(result, gradients=[g * scale for g in result.gradients])

        engine.clipped_sum = clipped_sum
        return engine

    return wrapped(loop, "make_engine", change)


def divide_by_drawn_size(init, self, model, settings, noise):
    noise = copy.copy(noise)
    noise.plan = dataclasses.replace(noise.plan, expected_batch_size=300.0)
    init(self, model, settings, noise)


def first_bits(take, self):
    return vars(self).setdefault("kept", take(self))


HALF_NOISE = wrapped(optimizer, "standard_normal", lambda normal, *a: normal(*a) / 2)
SABOTAGES = {
    one_plan: {
        "half the noise": HALF_NOISE,
        "twice the rate": wrapped(Randomness, "coins", lambda f, s, n, q: f(s, n, 2 * q)),
    },
    poisson_batches: {
        "fixed size": replaced(sampling, "draw_batch", lambda *_: np.array([0, 1])),
        "redrawn": wrapped(sampling, "draw_batch", redraw_if_empty),
        "cut short": wrapped(sampling, "draw_batch", lambda draw, *a: draw(*a)[:4]),
    },
    bounded_sensitivity: {"loose clipping": scaled_engine(lambda engine: 1.01)},
    noise_once: {
        "half the noise": HALF_NOISE,
        "drawn size": wrapped(optimizer.PrivateOptimizer, "__init__", divide_by_drawn_size),
    },
    fresh_randomness: {
        "global seed": replaced(Randomness, "key", lambda self: random.randbytes(32)),
        "bits kept": wrapped(optimizer.GradientNoise, "take_bits", first_bits),
        "one key": replaced(Randomness, "key", lambda self: hashlib.sha256(b"").digest()),
    },
    speed_changes_nothing: {"chunk means": scaled_engine(lambda engine: 4 / engine.chunking.size)},
    mixing_layers_refused: {"no check": replaced(probing, "find_problems", lambda model: [])},
    all_else_is_paid_for: {
        "exact counts": replaced(GaussianBudget, "noisy", lambda self, values, *_: values),
        "exact classes": replaced(GaussianBudget, "frequent", lambda self, counts, _: counts),
        "read again": replaced(calibrator, "_covering", a_new_release),
    },
    hashed_splits: {
        "by row number": replaced(
            splits, "unit_positions", lambda r, _: np.arange(len(r)) * 0.618 % 1
        ),
    },
    honest_epsilon: {
        "rounded down": replaced(accounting, "round_up", lambda e: math.floor(e * 1e3) / 1e3),
    },
}
# Part of the very statement that must fail. Any other failure would be an accident.
CAUGHT_BY = {
    "one_plan-half the noise": "assert noise ==",
    "one_plan-twice the rate": "assert gradients_summed ==",
    "poisson_batches-fixed size": "sizes.var()",
    "poisson_batches-redrawn": "sizes == 0) ==",
    "poisson_batches-cut short": "sizes.max()",
    "bounded_sensitivity-loose clipping": "norms.max()",
    "noise_once-half the noise": "steps.std(",
    "noise_once-drawn size": "steps.std(",
    "fresh_randomness-global seed": "correlations",
    "fresh_randomness-bits kept": "correlations",
    "fresh_randomness-one key": "correlations",
    "speed_changes_nothing-chunk means": "results[-1] ==",
    "mixing_layers_refused-no check": "in refusal",
    "all_else_is_paid_for-exact counts": "np.diff(error)",
    "all_else_is_paid_for-exact classes": '["classes"]',
    "all_else_is_paid_for-read again": "target_coverage=0.5",
    "hashed_splits-by row number": "len(changed)",
    "honest_epsilon-rounded down": "true <=",
}


@pytest.mark.parametrize("rule", SABOTAGES, ids=lambda rule: rule.__name__)
def test_rule_holds(rule, tmp_path):
    rule(tmp_path)


WHOLE_RUNS = (one_plan, all_else_is_paid_for, hashed_splits, honest_epsilon, mixing_layers_refused)


@pytest.mark.parametrize(
    ("rule", "sabotage"),
    [
        pytest.param(
            rule,
            sabotage,
            id=f"{rule.__name__}-{name}",
            marks=[pytest.mark.slow] * (rule in WHOLE_RUNS),
        )
        for rule, sabotages in SABOTAGES.items()
        for name, sabotage in sabotages.items()
    ],
)
def test_breaking_the_rule_is_noticed(rule, sabotage, tmp_path, monkeypatch, request):
    sabotage(monkeypatch)
    with pytest.raises(AssertionError) as caught:
        rule(tmp_path)
    failed = caught.traceback[-1]
    assert failed.name == rule.__name__
    assert CAUGHT_BY[request.node.callspec.id] in str(failed.statement)


def test_processes_and_forks_draw_differently():
    script = (
        "import os, random, numpy; random.seed(0); numpy.random.seed(0)\n"
        "from tfdpsc.privacy.randomness import Randomness\n"
        "source = Randomness(); source.normal((1,)); child = os.fork()\n"
        "os.write(1, f'{source.normal(())}\\n'.encode()); child and os.wait()"
    )
    draws = [subprocess.check_output([sys.executable, "-c", script]).split() for _ in range(2)]
    assert len({*draws[0], *draws[1]}) == 4
