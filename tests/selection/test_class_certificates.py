"""Certificates by class and subgroup, and recalibration, against known populations."""

import numpy as np
import pytest
from scipy import special, stats

from tests.selection.worlds import NORMAL, POINTS, binary, many
from tfdpsc.data import splits
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection import choice, claims, noisy_counts, rate_tests, recalibration, rules
from tfdpsc.selection.settings import Target

pytestmark = pytest.mark.unchecked

BETA, UNITS, NOISE = 0.1, 6000, 4.0
RARE = 1.8 * NORMAL - 3.5  # 8% positives.
IS_ODD = np.arange(POINTS) % 2
WORLDS = {
    "rare": binary(RARE),
    "tied": binary(np.round(2 * RARE) / 2, RARE, outside=0.01),
    "people": binary(RARE, has_people=True),
    "unequal": binary(RARE, np.where(IS_ODD, RARE, 0.7 * RARE)),
    "with others": binary(
        RARE,
        np.where(np.arange(POINTS) % 3 == 2, 0.7 * RARE, RARE),
        subgroups=np.arange(POINTS) % 3,
    ),
    # Every threshold misses a precision of 0.5 by a hair.
    "flat": binary(2 * NORMAL, np.full(POINTS, special.logit(0.499))),
    "five": many(5, 2.5, rarity=1.0),
    "77": many(77, 4.5),
}
RISKS, PRECISIONS = ("c1:0.2", "c0:0.1"), ("c1:0.3", "c0:0.96")
CASES = {
    "class risk": ("rare", {"target_class_risk": RISKS}),
    "class risk, tied": ("tied", {"target_class_risk": RISKS}),
    "class risk, people": ("people", {"target_class_risk": RISKS}),
    "class risk, five": ("five", {"target_class_risk": ("0.2",)}),
    "precision": ("rare", {"target_precision": PRECISIONS}),
    "precision, tied": ("tied", {"target_precision": ("c1:0.3", "c0:0.94")}),
    "precision, people": ("people", {"target_precision": PRECISIONS}),
    "precision, five": ("five", {"target_precision": ("0.75",)}),
    "subgroups, risk": ("unequal", {"target_risk": 0.1, "certify_by": "g"}),
    "subgroups, class risk": ("with others", {"target_class_risk": ("0.3",), "certify_by": "g"}),
    "subgroups, five": ("five", {"target_risk": 0.1, "certify_by": "g"}),
    "all": (
        "tied",
        {"target_class_risk": RISKS, "target_precision": ("c1:0.3",), "target_risk": 0.13},
    ),
    "all, five": (
        "five",
        {"target_class_risk": ("0.3",), "target_precision": ("c0:0.8",), "target_risk": 0.15},
    ),
}


def chosen(world, target, seed=0, units=UNITS, noise=NOISE):
    return choice.best_rule(world.release(target, units, noise, seed), target, ["sr"])


def simulated(name, options, draws, **sizes):
    """Returns the share of draws with a false certificate, and each draw's true coverage."""
    world, target = WORLDS[name], Target(confidence=1 - BETA, **options)
    broken, coverages = 0, np.zeros(draws)
    for seed in range(draws):
        try:
            decision = chosen(world, target, seed, **sizes)
        except UnmetError:
            continue
        answers = world.answers(decision)
        broken += any(world.is_broken(answers, promise) for promise in decision.certificates)
        coverages[seed] = np.mean(answers >= 0)
    return broken / draws, coverages


@pytest.mark.parametrize("draws", [3, pytest.param(1000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("case", CASES)
def test_all_certificates_hold_together(case, draws):
    broken, coverages = simulated(*CASES[case], draws)
    assert broken <= max(BETA, 1 / draws)
    assert np.median(coverages) > 0.25


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options", "sizes"),
    [
        ("flat", {"target_precision": ("c1:0.5",)}, {}),
        ("rare", {"target_class_risk": RISKS}, {"noise": 0.0}),
        ("rare", {"target_class_risk": RISKS}, {"noise": 0.3}),
        ("77", {"target_class_risk": ("0.25",)}, {"units": 12_000, "noise": 1.0}),
    ],
)
def test_certificates_hold_at_the_extremes(name, options, sizes):
    broken, coverages = simulated(name, options, 200 if name == "77" else 1000, **sizes)
    assert broken <= BETA
    assert name == "flat" or np.median(coverages) > 0.4


def ignore_the_noise(monkeypatch):
    honest = noisy_counts.LeadCounts.stddev
    monkeypatch.setattr(noisy_counts.LeadCounts, "stddev", lambda *given: honest(*given) / 20)
    return "flat", {"target_precision": ("c1:0.5",)}, {"noise": 10.0}


def ignore_the_search(monkeypatch):
    def each_at_beta(levels, passes):
        return np.array([passes(index, BETA) for index in range(len(levels))])

    monkeypatch.setattr(rate_tests, "with_fallback", each_at_beta)
    return "flat", {"target_precision": ("c1:0.5",)}, {}


def count_every_row_of_a_person(monkeypatch):
    monkeypatch.setattr(splits, "one_row_per_unit", lambda rows, _: np.arange(len(rows)))
    return *CASES["class risk, people"], {}


def pool_the_subgroups(monkeypatch):
    honest = claims.Claim.certified
    monkeypatch.setattr(
        claims.Claim, "certified", lambda c, parts, b: honest(c, [noisy_counts.merged(parts)], b)
    )
    return *CASES["subgroups, risk"], {}


@pytest.mark.slow
@pytest.mark.parametrize(
    "fault", [ignore_the_noise, ignore_the_search, count_every_row_of_a_person, pool_the_subgroups]
)
def test_the_simulation_catches_a_broken_correction(monkeypatch, fault):
    name, options, sizes = fault(monkeypatch)
    broken, _ = simulated(name, options, 100, **sizes)
    assert broken > 1.5 * BETA


@pytest.mark.parametrize("stddev", [0.3, 3.0, 30.0])
@pytest.mark.parametrize(("units", "rate"), [(40, 0.5), (900, 0.2), (3000, 0.01), (500, 0.9)])
def test_the_tail_bound_is_above_the_exact_tail_and_near_it(units, rate, stddev):
    excess = -np.linspace(1, 4, 7) * np.sqrt(units * rate * (1 - rate) + stddev**2)
    bound = rate_tests.lower_tail(excess, units, rate, stddev)
    for n in (units // 2, units - 1, units):
        wrong = np.arange(n + 1)
        exact = stats.norm.cdf(excess[:, None] - wrong + n * rate, scale=stddev)
        exact = exact @ stats.binom.pmf(wrong, n, rate)
        assert np.all(bound >= exact)
    assert np.all((bound < 12 * exact) | (exact < 1e-3))


def test_the_stated_noise_is_the_noise_on_a_sum():
    rows = np.zeros((0, 2), np.float32), np.zeros(0, int), np.zeros(0, int)
    budget = GaussianBudget(2.0, 0.0, Randomness("1"))
    parts = noisy_counts.release_leads("true", *rows, 600, budget.part(0.5))
    terms = claims.binary_rule(150, 280).excess(0.3)
    assert np.std([p.value(terms) for p in parts]) == pytest.approx(parts[0].stddev(terms), rel=0.1)
    assert parts[0].noise == pytest.approx(2 / 0.5**0.5)


@pytest.mark.parametrize("label", [0, 1, -1])
@pytest.mark.parametrize("logits", [[0, 0], [3e38, -3e38], [np.nan] * 2, [1, 1, 0], [0, 5, -1]])
def test_a_unit_is_in_one_cell_of_a_layout_at_most(logits, label):
    row = np.array([logits], np.float32), np.array([label]), np.array([1])
    budget = GaussianBudget(0.0, 0.0, Randomness())
    for layout in ("true", "answer", "pooled", "rival", "set"):
        parts = noisy_counts.release_leads(layout, *row, 2, budget.part(0.2))
        assert np.abs(np.diff([part.totals for part in parts], prepend=0)).sum() < 1 + 1e-9


def test_no_lead_can_equal_an_edge():
    assert not np.any(noisy_counts.EDGES.astype(np.float32) == noisy_counts.EDGES)


@pytest.mark.parametrize("case", CASES)
def test_the_shipped_rule_is_the_simulated_one_and_its_estimates_are_near(case):
    name, options = CASES[case]
    world = WORLDS[name]
    decision = chosen(world, Target(**options), units=20_000)
    logits = np.concatenate([world.logits, np.full_like(world.logits[:1], np.nan)])
    served = rules.rule_of(decision).apply(logits, np.zeros(POINTS + 1))
    answers = world.answers(decision)
    assert served["prediction"].tolist() == [*answers, -1]
    assert np.array_equal(served["accepted"], served["score"] <= decision.threshold)
    assert decision.estimated_coverage == pytest.approx(np.mean(answers >= 0), abs=0.05)
    right = world.chances[np.arange(POINTS), answers][answers >= 0].mean()
    assert decision.estimated_accuracy == pytest.approx(right, abs=0.05)


@pytest.mark.parametrize("case", ["all, five", "subgroups, class risk"])
def test_the_levels_of_all_tests_add_up_to_beta(monkeypatch, case):
    """The certificates have too much slack for a simulation to show a level that is spent twice."""
    levels, (name, options) = [], CASES[case]
    honest = rate_tests.with_fallback

    def noted(starts, passes):
        levels.append(np.sum(starts))
        return honest(starts, passes)

    monkeypatch.setattr(rate_tests, "with_fallback", noted)
    chosen(WORLDS[name], Target(confidence=1 - BETA, **options))
    assert sum(levels) == pytest.approx(BETA)


def test_a_risk_by_subgroup_also_comes_from_a_release_for_class_risks():
    world, target = WORLDS["unequal"], Target(target_risk=0.1, certify_by="g")
    first = Target(target_class_risk=RISKS, certify_by="g")
    decision = choice.best_rule(world.release(first, UNITS, NOISE, 0), target, ["sr"])
    answers = world.answers(decision)
    assert np.mean(answers >= 0) > 0.5
    assert not any(world.is_broken(answers, promise) for promise in decision.certificates)


def test_an_empty_other_gets_no_certificate_and_a_full_one_does():
    target = Target(target_class_risk=("c0:0.3",), certify_by="g")
    for name, count in (("unequal", 2), ("with others", 3)):
        assert len(chosen(WORLDS[name], target).certificates) == count


def test_a_missed_precision_names_its_subgroup_and_one_best_that_works():
    def best_for(bound):
        with pytest.raises(UnmetError, match=r"for 'c1' .* \"even\" of g cannot") as raised:
            chosen(world, Target(target_precision=(f"c1:{bound}",), certify_by="g"))
        return str(raised.value).split("The best that can is ")[1].split(". ")[0]

    world = binary(RARE + 2, np.where(IS_ODD, RARE + 2, 0.2 * RARE))
    best = best_for(0.7)
    assert best == best_for(0.6)
    assert chosen(world, Target(target_precision=(f"c1:{best}",), certify_by="g")).certificates


def test_class_names_may_hold_colons_and_one_number_means_the_rest():
    found = claims.claims_of(Target(target_class_risk=("0.1", "a:b:0.3")), ["x", "a:b", "y"])
    assert [(claim.index, claim.bound) for claim in found] == [(0, 0.1), (1, 0.3), (2, 0.1)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"target_class_risk": ("maybe:0.1",)}, "none of the model's classes: no, yes"),
        ({"target_class_risk": ("yes",)}, "CLASS:NUMBER"),
        ({"target_class_risk": ("yes:20",)}, "below 1"),
        ({"target_precision": ("nan",)}, "below 1"),
        ({"target_precision": ("yes:0.2", "yes:0.3")}, "two numbers for yes"),
        ({"target_precision": ("yes:0.2", "YES:0.3")}, "twice"),
        ({"target_precision": ("0.2",), "target_coverage": 0.5}, "Give only one"),
        ({"certify_by": "sex"}, "something to certify"),
    ],
)
def test_bad_targets(options, words):
    with pytest.raises(InputError, match=words):
        claims.claims_of(Target(**options), ["no", "yes"])


def recalibrated(world, units, seed):
    """Returns the excess Brier score before and after, and the mean probability over the truth."""
    found = recalibration.fit(world.release(Target(), units, NOISE, seed).layouts["true"][0])
    seen, true = world.logits[:, 1], world.chances[:, 1]
    before, after = (special.expit(a * seen + b) for a, b in ((1, 0), found or (1, 0)))
    return np.mean((before - true) ** 2), np.mean((after - true) ** 2), after.mean() / true.mean()


@pytest.mark.parametrize(("slope", "shift"), [(1.0, -1.2), (1.6, 0.0), (1.0, 2.0)])
def test_recalibration_mends_probabilities(slope, shift):
    true = 1.2 * NORMAL - 2.5
    before, after, ratio = np.transpose(
        [recalibrated(binary(slope * true + shift, true), 8000, seed) for seed in range(5)]
    )
    assert np.all(after < before / 3) and np.all(abs(ratio - 1) < 0.15)


@pytest.mark.parametrize("draws", [4, pytest.param(100, marks=pytest.mark.slow)])
@pytest.mark.parametrize("units", [100, 1000, 8000])
@pytest.mark.parametrize("middle", [-4.6, -1.1])  # 2% and 30% positives.
def test_recalibration_leaves_good_probabilities_alone(middle, units, draws):
    world = binary(1.2 * NORMAL + middle)
    harm = np.array([recalibrated(world, units, seed)[1] for seed in range(draws)])
    p = world.chances[:, 1]
    assert harm.mean() < 0.02 * np.mean(p * (1 - p))


def test_a_single_threshold_keeps_its_answers_the_likeliest_when_recalibrated():
    logits = WORLDS["rare"].logits
    plain, shifted = (
        rules.SingleThreshold(1.0, found).apply(logits, np.zeros(POINTS))
        for found in (None, [1.0, 1.5])
    )
    assert np.array_equal(shifted["probabilities"].argmax(axis=1), plain["prediction"])
    assert np.array_equal(shifted["prediction"], plain["prediction"])
    assert shifted["probabilities"][:, 1].mean() > 2 * plain["probabilities"][:, 1].mean()
