"""The loop's other duties: people as units, weights, regularizers, checkpoints and the audit."""

import dataclasses

import keras
import numpy as np
import pytest

from tests import support
from tests.support import blobs, dense, trajectory, units_of
from tfdpsc.errors import UnmetError
from tfdpsc.privacy import tf_privacy
from tfdpsc.privacy.budget import split_budget
from tfdpsc.privacy.charge import StepNoise
from tfdpsc.privacy.events import Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.selection.losses import CrossEntropy, SelfAdaptiveTraining
from tfdpsc.training import audit, features, loop, optimizer
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.optimizer import PrivateOptimizer
from tfdpsc.training.settings import TrainingSettings

pytestmark = pytest.mark.unchecked

EXACT = Plan(1.0, 1, 0.5, 0.0, 1.0)


def test_a_person_with_many_rows_moves_the_sum_by_the_clip_norm():
    x, y = blobs(60)
    x[20:], y[20:], people = 50.0, 0, np.minimum(np.arange(60) // 2, 10)
    moves = [
        trajectory(
            dense(6, 3), units_of(x[:n], y[:n], unit_of_row=people[:n], rows_per_unit=4), EXACT
        )
        for n in (20, 60)
    ]
    assert np.linalg.norm(moves[1] - moves[0]) == pytest.approx(0.5, rel=1e-4)


def test_all_of_a_persons_rows_are_drawn_equally_often():
    units = units_of(np.zeros((10, 1)), np.zeros(10), unit_of_row=np.zeros(10), rows_per_unit=4)
    objective = SelfAdaptiveTraining(3, 0.0, 10, 0.0)
    rows = units.batch(np.zeros(5000, int), objective, 0.0, Randomness("0")).rows
    assert np.bincount(rows.ravel()) == pytest.approx([2000] * 10, rel=0.08)


@pytest.mark.parametrize(("label", "norm"), [(0, 0.5), (1, 0.125), (-1, 0.0)])
def test_class_weights_survive_clipping_and_unknown_labels_add_nothing(label, norm):
    units = units_of([[9.0] * 6], [label], class_weights=np.array([4.0, 1.0, 1.0]))
    assert np.linalg.norm(trajectory(dense(6, 3), units, EXACT)) == pytest.approx(norm, rel=1e-4)


def test_a_regularizer_applies_once_a_step_and_is_not_clipped():
    model = dense(
        6,
        3,
        use_bias=False,
        kernel_initializer="ones",
        kernel_regularizer=keras.regularizers.L2(0.2),
    )
    step = trajectory(model, units_of(np.zeros((50, 6)), np.zeros(50)), Plan(1.0, 1, 1e-3, 0, 50))
    assert step[0] == pytest.approx([-0.4] * 18)


@pytest.mark.parametrize("name", ["sgd", "adam"])
def test_the_optimizer_is_tensorflow_privacys_and_compiles_once(name, monkeypatch):
    model, plan = dense(6, 3), Plan(0.1, 5, 1.0, 1.0, 10.0)
    stepper = PrivateOptimizer(model, TrainingSettings(name), StepNoise(support.made_up(plan)))
    modules = [base.__module__ for base in type(stepper.dp_optimizer).__mro__]
    is_theirs = "tensorflow_privacy.privacy.optimizers.dp_optimizer_keras" in modules
    assert is_theirs == tf_privacy.is_installed()
    options = {"optimizer": name, "learning_rate": 0.1, "randomness": Randomness("1")}
    traces, apply = [], keras.optimizers.Optimizer.apply  # Python runs it only to make a graph.
    monkeypatch.setattr(
        keras.optimizers.Optimizer, "apply", lambda *a: traces.append(1) or apply(*a)
    )
    steps = trajectory(model, units_of(*blobs(100)), plan, **options)
    assert (len(steps), len(traces)) == (5, 1)
    if name == "adam":
        assert np.abs(steps[0]) == pytest.approx([0.1] * 21, rel=0.02)
    assert np.abs(steps).min() > 0


class Counting(CrossEntropy):
    """Gives one unit far too large a statistic, and the other none that is finite."""

    def __init__(self):
        super().__init__(3)
        self.means = []

    def statistic(self, outputs):
        return np.array([[5.0], [np.nan]])

    def receive(self, noisy_mean):
        self.means.append(noisy_mean)


def test_a_statistic_shares_the_steps_noise(tmp_path):
    plan, objective = Plan(1.0, 600, 2.0, 0.3, 10.0, statistic_share=0.2), Counting()
    settings = TrainingSettings("sgd", 1e-3, num_checkpoints=1).completed(plan, "linear")
    charge = support.made_up(plan, Randomness("0"))
    loop.take_steps(
        dense(6, 3), units_of(*blobs(2)), objective, settings, charge, CheckpointManager(tmp_path)
    )
    means = objective.means
    statistic_noise = np.std(means) * 10
    assert np.mean(means) * 10 == pytest.approx(1, abs=0.1)
    joint = (plan.gradient_stddev / 2.0) ** -2 + statistic_noise**-2
    assert joint**-0.5 == pytest.approx(0.3, rel=0.02)


def test_checkpoints_are_evenly_spaced_and_end_at_the_last_step():
    assert sorted(CheckpointManager.schedule(100, 4)) == [25, 50, 75, 100]
    assert sorted(CheckpointManager.schedule(3, 50)) == [1, 2, 3]


class Counter:
    count = 0

    def released(self):
        return self.count

    def advance(self, before, after):
        assert before == self.count
        self.count = after


def run(folder, meter, stop_at=None, noise=0.0):
    def on_step(step):
        if step == stop_at:
            raise KeyboardInterrupt

    model, plan = dense(6, 4), Plan(1.0, 12, 1.0, noise, 40.0)
    objective = SelfAdaptiveTraining(3, 0.0, 40, 0.0)
    recipe = TrainingSettings("adam", 0.1, num_checkpoints=4).completed(plan, "linear")
    charge = dataclasses.replace(support.made_up(plan), meter=meter)
    arguments = (objective, recipe, charge, CheckpointManager(folder), on_step)
    outcome = loop.take_steps(model, units_of(*blobs(40)), *arguments)
    return outcome.updates, support.flat_weights(model), objective.state["by_row_sat_targets"]


def interrupted(folder, step, **options):
    meter = Counter()
    with pytest.raises(KeyboardInterrupt):
        run(folder, meter, step, **options)
    return meter


def test_a_resume_restores_weights_optimizer_and_per_example_state(tmp_path):
    whole = run(tmp_path / "whole", Counter())
    resumed = run(tmp_path / "parts", interrupted(tmp_path / "parts", 8))
    assert resumed[0] == whole[0] == 12
    assert resumed[1] == pytest.approx(whole[1], abs=1e-6)
    assert resumed[2] == pytest.approx(whole[2], abs=1e-6)
    assert whole[2].max() < 1


@pytest.mark.parametrize("name", ["weights-00000009.npz", "state-00000009.npz"])
@pytest.mark.parametrize("damage", [lambda b: b[:50], lambda b: b[:400] + b"?" * 9 + b[409:]])
def test_a_damaged_checkpoint_falls_back_and_its_steps_stay_charged(tmp_path, name, damage):
    meter = interrupted(tmp_path, 10)
    (tmp_path / name).write_bytes(damage((tmp_path / name).read_bytes()))
    assert run(tmp_path, meter)[0] == 9
    assert meter.count == 12
    assert CheckpointManager(tmp_path).steps() == [3, 6, 12]


def test_a_spent_run_without_checkpoints_trains_no_more(tmp_path):
    meter = Counter()
    meter.count = 12
    with pytest.raises(UnmetError, match="are spent"):
        run(tmp_path, meter)


def test_features_on_disk_equal_those_in_memory(tmp_path):
    values = np.random.default_rng(0).random((9, 2, 3), dtype=np.float32)
    stored = features.FeatureFile(values.shape, tmp_path)
    stored[0:4], stored[4:9] = values[:4], values[4:]
    rows = np.array([[8, 0], [3, 3]])
    assert np.array_equal(stored[rows], values[rows])
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(("canaries", "delta", "bound"), [(100, 0, 0.702), (1000, 1e-4, 0.673)])
def test_audit_bound_matches_the_papers_examples(canaries, delta, bound):
    assert audit.lower_bound(canaries, 100, 75, delta, 0.05) == pytest.approx(bound, abs=2e-3)


def audited(epsilon=2.0):
    budget = split_budget(PrivacySettings(epsilon=epsilon, steps=30, batch_size=300), 1000)
    return audit.audit_canaries(budget, 10_000, 0.95, "auto", Randomness("0")).figures


def test_the_audit_finds_some_leakage_but_less_than_the_claim():
    assert 0.3 < audited()["epsilon_lower_bound"] < 2.0


def test_the_audit_catches_too_little_noise(monkeypatch):
    normal = optimizer.standard_normal
    monkeypatch.setattr(optimizer, "standard_normal", lambda *a: normal(*a) / 10)
    assert audited()["epsilon_lower_bound"] > 2.0
