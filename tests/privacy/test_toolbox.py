"""Sampling schemes, adaptive clipping and tuning."""

import dataclasses

import dp_accounting
import numpy as np
import pytest

from tests.support import blobs, dense, made_up, read, spends, tfdpsc, trajectory, units_of
from tfdpsc.components.tuner import Tuner
from tfdpsc.data.records import load_records
from tfdpsc.privacy import comparison, sampling, tf_privacy
from tfdpsc.privacy.accounting import epsilon_of
from tfdpsc.privacy.budget import plan_search, split_budget
from tfdpsc.privacy.charge import StepNoise
from tfdpsc.privacy.events import BestOf, Gaussian, Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace
from tfdpsc.training import loop, trials
from tfdpsc.training.optimizer import AdaptiveClip

pytestmark = pytest.mark.unchecked


@pytest.mark.slow
def test_schemes_and_accountants_against_references():
    settings = PrivacySettings(noise_multiplier=1, batch_size=64, steps=780, delta=1e-6)
    found = comparison.table(split_budget(settings, 10_000))
    assert found["poisson"][1] == pytest.approx(1.6, abs=0.05)
    assert found["shuffle"][1] == pytest.approx(13, abs=0.5)
    assert found["poisson"] == sorted(found["poisson"])
    step = dp_accounting.SampledWithoutReplacementDpEvent(
        10_000, 64, dp_accounting.GaussianDpEvent(0.5)
    )
    reference = dp_accounting.rdp.RdpAccountant(
        list(range(2, 20)), dp_accounting.NeighboringRelation.REPLACE_ONE
    )
    expected = reference.compose(step, 780).get_epsilon(1e-6)
    assert found["fixed"][:2] == [None, pytest.approx(expected, rel=1e-3)]


def uses(plan, rows=30):
    """Reads off the real trainer's updates which record was in which batch."""
    units = units_of(1e3 * np.eye(rows), np.zeros(rows))
    steps = trajectory(dense(rows, 2, use_bias=False), units, plan, learning_rate=1e-9)
    return steps[:, ::2] > 0


def test_fixed_batches_have_one_size_and_are_uniform():
    used = uses(Plan(0.2, 150, 1.0, 0.0, 6, sampling="fixed"))
    assert set(used.sum(axis=1)) == {6}
    assert used.mean(axis=0) == pytest.approx([0.2] * 30, abs=0.16)


def test_a_shuffled_epoch_uses_each_record_once_and_part_of_one_costs_all_of_it():
    plan = Plan(0.2, 15, 1.0, 0.0, 6, sampling="shuffle")
    epochs = uses(plan).reshape(3, 5, 30)
    assert (epochs.sum(axis=1) == 1).all()
    assert not np.array_equal(epochs[0], epochs[1])
    assert dataclasses.replace(plan, steps=16, noise_multiplier=2).event == Gaussian(2, 1.0, 4)


def test_a_resume_keeps_the_epochs_deal(quick, monkeypatch):
    drawn, draw = {}, sampling.draw_batch

    def spy(plan, count, step, *rest):
        if step == 6 and step not in drawn:
            drawn[step] = []
            raise KeyboardInterrupt
        drawn[step] = draw(plan, count, step, *rest)
        return drawn[step]

    monkeypatch.setattr(sampling, "draw_batch", spy)
    flags = {**quick, "sampling": "shuffle", "batch_size": 195}
    assert [tfdpsc("train", **flags) for _ in range(2)] == [130, 0]
    epoch = np.concatenate([drawn[step] for step in range(1, 11)])
    assert sorted(epoch) == list(range(len(epoch)))


def test_sat_is_refused_with_fixed_batches(quick, capsys):
    assert tfdpsc("run", **quick, sampling="fixed", method="sat") == 2
    assert "displaces another" in capsys.readouterr().err


@pytest.mark.slow
def test_fixed_batches_ship_under_replace_one_and_do_not_mix(quick, capsys):
    out = quick["output_dir"]
    assert tfdpsc("run", **quick, sampling="fixed") == 0
    assert tfdpsc("verify", model_dir=out / "serving/1") == 0
    report = read(out / "privacy.json")
    assert (report["adjacency"], report["privacy"]["epsilon"] <= 3) == ("replace one record", True)
    assert report["spends"][1]["event"]["noise_multiplier"] == pytest.approx(2 * 1.4967, rel=1e-3)
    assert len(load_records(out / "pipeline/ExampleGen/examples/1/Split-train")) == 1950
    assert tfdpsc("train", **quick) == 2
    assert "no common total" in capsys.readouterr().err
    assert tfdpsc("train", **quick, sampling="replacement") == 2
    assert "many times" in capsys.readouterr().err


@pytest.mark.slow
def test_replace_one_splits_ignore_content(tmp_path):
    positions = []
    for seed in (0, 1):
        x, y = blobs(200, seed)
        np.savez(tmp_path / "d.npz", x_train=x, y_train=y, class_names=list("abc"))
        flags = {"data": tmp_path / "d.npz", "steps": 1, "sampling": "fixed", "insecure_seed": 1}
        assert tfdpsc("train", output_dir=tmp_path / str(seed), **flags) == 0
        train = load_records(tmp_path / f"{seed}/pipeline/ExampleGen/examples/1/Split-train")
        positions.append(np.isin(x[:, 0], train.x[:, 0]))
    assert np.array_equal(*positions)


@pytest.mark.slow
def test_plan_compares_and_plots(tmp_path, capsys):
    flags = {"num_examples": 5000, "steps": 4, "compare": True, "plot": tmp_path / "e.png"}
    assert tfdpsc("plan", **flags) == 0
    shown = capsys.readouterr().out
    assert all(word in shown for word in ("advanced", "shuffle", "fixed"))
    assert (tmp_path / "e.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("engine", ["layerwise", "tfp"][: 1 + tf_privacy.is_installed()])
@pytest.mark.parametrize("guess", [0.01, 300.0])
def test_the_clip_norm_finds_the_median_and_the_bound_holds(guess, engine):
    x = np.linspace(1, 5, 8)[:, None] * 2**0.5  # Gradient norms from 1 to 5.
    plan = Plan(1.0, 90, guess, 0.0, 8.0, clip_quantile=0.5, clip_share=0.1)
    model, units = dense(1, 2, use_bias=False), units_of(x, np.zeros(8))
    steps = trajectory(model, units, plan, learning_rate=1e-7 / guess, engine=engine)
    fill = np.linalg.norm(steps, axis=1) / 1e-7
    assert fill.max() <= 1.001
    assert fill[-1] == pytest.approx(np.minimum(np.linspace(1, 5, 8) / 3, 1).mean(), abs=0.05)


def test_the_clip_count_and_the_gradient_are_one_gaussian_mechanism():
    plan = Plan(0.1, 1, 2.0, 3.0, 100.0, clip_quantile=0.5, clip_share=0.1)
    clip, counts = AdaptiveClip(StepNoise(made_up(plan, Randomness("0")))), []
    for _ in range(600):
        clip.state["clip_ratio"] = np.array(1.0, np.float32)
        clip.update(np.zeros(0))
        counts.append(np.log(clip.state["clip_ratio"]) / 0.2 * 100)
    precision = (0.5 / np.std(counts)) ** 2 + (2.0 / plan.gradient_stddev) ** 2
    assert precision**-0.5 == pytest.approx(3.0, rel=0.01)


def test_best_of_matches_the_reference():
    run = Gaussian(4.0, 1024 / 50000, 10_000)
    found = [epsilon_of(e, 1e-5) for e in ([run], [BestOf((run,), 10)], [run] * 10)]
    assert found[:2] == pytest.approx([2.275, 3.806], rel=1e-3)
    assert 8.48 < found[2] < 8.52  # tensorflow-privacy's orders are coarser than the reference's.
    assert epsilon_of([BestOf((Gaussian(50.0), run), 10)], 1e-5) == found[1]


def test_the_number_of_trials_is_logarithmic():
    charge = made_up(BestOf((Gaussian(1.0),), 10), Randomness("0"))
    counts = np.array([trials.draw_trial_count(charge) for _ in range(600)])
    assert counts.mean() == pytest.approx(10, abs=2)
    assert np.mean(counts == 1) == pytest.approx(0.269, abs=0.06)


@pytest.mark.slow
def test_every_candidate_is_inside_the_charged_event():
    space = SearchSpace(5, batch_sizes=(50, 400), step_counts=(10, 80))
    data = {"num_units": 5000, "train_fraction": 0.8, "family": "linear", "discovery_noise": 30.0}
    budget = plan_search(PrivacySettings(epsilon=2), space, **data)
    assert 1.99 < budget.epsilon <= 2
    assert {plan.event for plan in budget.candidates} == set(budget.search.candidates[:-1])
    assert {round(plan.sampling_prob * 3600, 6) for plan in budget.candidates} == {50, 400}


@pytest.mark.slow
def test_a_private_search_resumes_and_shows_only_its_best(quick, monkeypatch, capsys):
    out, trial, finished = quick["output_dir"], Tuner._trial, []
    counts = iter([7, 1])

    def interrupting(*arguments):
        if len(finished) == 3 and "stop" not in finished:
            finished.append("stop")
            raise KeyboardInterrupt
        finished.append(trial(*arguments))
        return finished[-1]

    monkeypatch.setattr(trials, "draw_trial_count", lambda *_: next(counts))
    monkeypatch.setattr(Tuner, "_trial", interrupting)
    flags = {**quick, "learning_rates": "1e-6,0.1", "batch_size": 200, "l2_norm_clip": 1}
    assert [tfdpsc("tune", **flags) for _ in range(2)] == [130, 0]
    finished.remove("stop")
    assert len(finished) == 7
    best = max(finished, key=lambda result: result["score"])["model"]
    summary = read(out / "summary.json")
    assert summary["examples_per_second"] == pytest.approx(best["examples_per_second"])
    assert 2.99 < summary["privacy"]["epsilon"] == summary["privacy"]["ledger_epsilon"] <= 3
    assert spends(out) == ["tuning", "calibration"]
    assert tfdpsc("verify", model_dir=out / "serving/1") == 0
    assert not list(out.rglob("trials"))
    assert "step " not in capsys.readouterr().err
    charged = read(out / "ledger.json")["entries"][0]
    assert (charged["steps_released"], charged["spend"]["event"]["mean_trials"]) == (1, 10)
    assert tfdpsc("export", output_dir=out, epsilon=1) == 3


@pytest.mark.slow
def test_a_public_search_is_free_and_its_best_is_trained(quick, tmp_path):
    x, y = blobs(800, seed=5)
    np.savez(tmp_path / "public.npz", x_train=x, y_train=y)
    flags = {"public_data": tmp_path / "public.npz", "learning_rates": "1e-7,0.2", "trials": 2}
    for _ in range(2):
        assert tfdpsc("tune", **quick, **flags, batch_size=200, l2_norm_clip=1) == 0
    out = quick["output_dir"]
    assert "--learning_rate=0.2\n" in (out / "best.flags").read_text()
    assert read(out / "summary.json")["training"]["learning_rate"] == 0.2
    assert spends(out) == ["training", "calibration"]


@pytest.mark.slow
def test_a_public_search_trains_with_the_class_weights_and_the_loss(
    blobs_file, tmp_path, monkeypatch
):
    seen, train = [], loop.take_steps

    def spy(model, units, objective, *others, **options):
        seen.append((sorted(set(units._row_weights.tolist())), objective.entropy_weight))
        return train(model, units, objective, *others, **options)

    monkeypatch.setattr(loop, "take_steps", spy)
    flags = {"class_weights": "a:2", "entropy_weight": 0.25, "trials": 2, "steps": 3}
    assert tfdpsc("tune", public_data=blobs_file, output_dir=tmp_path, **flags) == 0
    assert seen == [([0.5, 1.0], 0.25)] * 2
