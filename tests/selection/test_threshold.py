"""The certificate against simulated models whose true risk is known."""

import math

import numpy as np
import pytest
from scipy import special, stats

from tfdpsc.errors import UnmetError
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection import choice, noisy_counts, rate_tests
from tfdpsc.selection.release import Release
from tfdpsc.selection.settings import Target

RISK, CONFIDENCE, ROWS, DRAWS = 0.05, 0.9, 3000, 1000
RANK = (np.arange(2000) + 0.5) / 2000
SMOOTH = special.expit(14 * RANK - 12).astype(np.float32)
# A population of equally likely points: each one's score, and its chance to be wrong.
WORLDS = {
    "smooth": (SMOOTH, 0.4 * RANK**3),
    "tied": (np.floor(RANK * 40).astype(np.float32) / 40, 0.15 * RANK),
    "saturated": (np.where(RANK < 0.6, 0, SMOOTH), np.where(RANK < 0.6, 0.02, 0.2)),
    "just over everywhere": (SMOOTH, np.full(2000, RISK * 1.01)),
    "not monotone": (SMOOTH, np.where((RANK > 0.4) & (RANK < 0.5), 0.24, 0.008) + 0.2 * RANK**9),
}


def tallies(world, noise, seed, names=("a",), rows=ROWS):
    generator, randomness = np.random.default_rng(seed), Randomness(str(seed))
    budget, found = GaussianBudget(noise, 0.0, randomness), {}
    for name, share in noisy_counts.favouring(names, names[0], 0.6).items():
        points = generator.integers(0, len(RANK), rows)
        is_right = generator.random(rows) >= world[1][points]
        found[name] = noisy_counts.release_counts(
            world[0][points], is_right, 1.0, budget.part(share), randomness
        )
    return found


def chosen(counts, names, target, rows):
    return choice.best_rule(Release(counts, {}, rows), target, names)


def outcomes(world, noise, names=("a",), draws=DRAWS):
    """Returns the true risk and coverage of each draw's threshold; zeros where there is none."""
    results = []
    for seed in range(draws):
        drawn = tallies(world, noise, seed, names)
        found = rate_tests.widest_certified(drawn, RISK, 1 - CONFIDENCE, ROWS)
        accepted = world[0] <= (drawn[found[0]].thresholds[found[1][-1]] if found else -1)
        results.append((world[1][accepted].sum() / max(accepted.sum(), 1), accepted.mean()))
    return np.array(results).T


@pytest.mark.parametrize("draws", [10, pytest.param(DRAWS, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("name", "noise", "names"),
    [
        *((name, 1.5, ("a",)) for name in WORLDS),
        ("tied", 0.0, ("a",)),
        ("just over everywhere", 0.0, ("a", "b", "c")),
    ],
)
def test_true_risk_exceeds_the_target_no_more_often_than_allowed(name, noise, names, draws):
    risks, coverages = outcomes(WORLDS[name], noise, names, draws)
    # A few draws can show only a gross fault.
    assert np.mean(risks > RISK) <= (1 - CONFIDENCE if draws == DRAWS else 0.3)
    if name != "just over everywhere":
        assert np.median(coverages) > 0.35


@pytest.mark.slow
def test_the_simulation_catches_a_test_that_ignores_the_noise(monkeypatch):
    honest = rate_tests.p_value
    monkeypatch.setattr(rate_tests, "p_value", lambda w, n, r, _: honest(max(w, 0), n, r, 0))
    risks, _ = outcomes(WORLDS["just over everywhere"], 6.0, draws=200)
    assert np.mean(risks > RISK) > 1.5 * (1 - CONFIDENCE)


@pytest.mark.parametrize(("errors", "stddev"), [(3.2, 2.0), (-30.0, 5.0), (60.0, 0.5), (900, 3.0)])
def test_p_value_is_the_exact_convolution(errors, stddev):
    counts = np.arange(501)
    exact = stats.binom.pmf(counts, 500, 0.1) @ stats.norm.cdf(errors - counts, scale=stddev)
    assert rate_tests.p_value(errors, 500, 0.1, stddev) == pytest.approx(exact, abs=1e-12)


def test_299_flawless_rows_certify_one_percent():
    assert rate_tests.p_value(0, 299, 0.01, 0) <= 0.05 < rate_tests.p_value(0, 298, 0.01, 0)
    assert math.ceil(rate_tests.rows_needed(0, 0.01, 0.05, 0)) == 299
    with pytest.raises(UnmetError, match="at least 318 calibration records"):
        rate_tests.require_enough_rows(Target(target_risk=0.01), 300, 0.0)


def test_a_missed_target_names_a_risk_and_a_size_that_work():
    world, target = (SMOOTH, 0.012 + 0.2 * RANK**6), Target(target_risk=0.02)
    drawn = tallies(world, 0.0, 3, rows=800)
    with pytest.raises(UnmetError) as raised:
        chosen(drawn, ["a"], target, 800)
    words = str(raised.value).replace(",", "").split()
    risk, rows = float(words[words.index("is") + 1]), int(words[words.index("needs") + 2])
    assert chosen(drawn, ["a"], Target(target_risk=risk), 800).target_risk > 0.02
    assert 800 < rows < 50_000


def test_the_best_risk_is_one_figure_whatever_was_asked():
    drawn, bests = tallies((SMOOTH, 0.05 + 0.2 * RANK**6), 1.5, 0), set()
    for risk in (0.001, 0.013, 0.047):
        with pytest.raises(UnmetError) as raised:
            chosen(drawn, ["a"], Target(target_risk=risk), ROWS)
        bests.add(float(str(raised.value).split("The best that can is ")[1].split(",")[0]))
    (best,) = bests
    assert chosen(drawn, ["a"], Target(target_risk=best), ROWS).estimated_coverage > 0


@pytest.mark.parametrize("coverage", [0.3, 0.8, 1.0])
def test_target_coverage_is_met(coverage):
    decision = chosen(tallies(WORLDS["smooth"], 1.5, 0), ["a"], Target(coverage), ROWS)
    assert np.mean(decision.threshold >= SMOOTH) == pytest.approx(coverage, abs=0.03)


def test_auto_leaves_its_favourite_only_for_a_clear_winner():
    good, bad = WORLDS["smooth"], (SMOOTH, np.full(2000, 0.1))
    for favourite, other, expected in [(good, bad, "a"), (bad, good, "b"), (good, good, "a")]:
        drawn = {**tallies(favourite, 1.5, 0), "b": tallies(other, 1.5, 0)["a"]}
        assert chosen(drawn, ["a", "b"], Target(), ROWS).score == expected
