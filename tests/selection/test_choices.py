"""Rows, options, costs, class shares, candidates and probabilities, against known populations."""

import dataclasses

import numpy as np
import pytest
from scipy import special

from tests.selection.worlds import NORMAL, POINTS, binary, many
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.report_text import certificate, sentence
from tfdpsc.selection import choice, population, rules
from tfdpsc.selection.release import LabelledLogits, make_release
from tfdpsc.selection.settings import Target

BETA, NOISE, SR = 0.1, 4.0, ["sr"]
RARE, FIVE = binary(1.8 * NORMAL - 3.5), many(5, 2.0, rarity=1.0)
# Frequent visitors are the hard cases: the model's log-odds for them are far too low.
ROWS = np.where(np.arange(POINTS) % 4 == 0, 4, 1)
VISITS = binary(1.8 * NORMAL - 1.5 - 2.0 * (ROWS > 1), 1.8 * NORMAL - 1.5)
DRAWS = pytest.mark.parametrize("draws", [3, pytest.param(40, marks=pytest.mark.slow)])


def weighted(world, by_point=1.0, by_class=1.0):
    """The same model, in a population where some points or classes are more common."""
    chances = world.chances * np.reshape(by_point, (-1, 1)) * by_class
    return dataclasses.replace(world, chances=chances)


def decided(world, target, seed=0, units=4000, noise=NOISE, rows=None, first=None):
    release = world.whole_release(first or target, units, noise, seed, rows)
    return choice.choose(release, target, SR)


def cost(world, answers, errors, reject):
    stakes = world.chances[:, :-1] * errors
    wrong = stakes.sum(axis=1) - stakes[np.arange(POINTS), answers]
    return np.where(answers < 0, reject * world.chances.sum(1), wrong).sum() / world.chances.sum()


def least_cost(world, errors, reject):
    stakes = world.chances[:, :-1] * errors
    each = np.minimum(stakes.sum(axis=1) - stakes.max(axis=1), reject * world.chances.sum(axis=1))
    return each.sum() / world.chances.sum()


@DRAWS
def test_a_promise_by_row_holds_for_rows_and_one_by_person_does_not(draws):
    target = Target(target_class_risk=("c1:0.2",), confidence=1 - BETA)
    by_row, broken = weighted(VISITS, ROWS), {"row": 0, "person": 0}
    for seed in range(draws):
        for per, rows in (("row", ROWS), ("person", None)):
            decision = decided(VISITS, target, seed, 12_000, rows=rows)
            broken[per] += by_row.is_broken(VISITS.answers(decision), decision.certificates[0])
    assert broken["row"] <= BETA * draws < broken["person"] / 2


def test_probabilities_and_coverage_count_rows():
    decision = decided(VISITS, Target(), units=20_000, rows=ROWS)
    served = VISITS.served(decision)
    stated, true = (
        np.average(p[:, 1], weights=ROWS) for p in (served["probabilities"], VISITS.chances)
    )
    assert decision.rows_per_person == 4 and stated == pytest.approx(true, abs=0.015)
    assert np.average(served["accepted"], weights=ROWS) == pytest.approx(0.8, abs=0.02)


@pytest.mark.parametrize(("rows", "cap"), [(1, 1), (2, 2), (20, 24), (500, 64)])
def test_the_cap_follows_the_rows_that_people_have(rows, cap):
    randomness = Randomness("0")
    budget = GaussianBudget(NOISE, 0.0, randomness)
    is_kept, chosen, share = population.sample_by_row(np.full(3000, rows), 3000, budget, randomness)
    assert chosen == cap and is_kept.mean() == pytest.approx(share, abs=0.12)


def test_one_person_moves_the_whole_release_by_one_noise_at_most(monkeypatch):
    """Sums (shift / noise)² over all that is noised, for a person who is or is not in the pilot."""
    honest = Randomness.noised

    def noised_values(count, seed):
        seen = []

        def noted(self, values, stddev):
            seen.append(np.ravel(values) / stddev)
            return honest(self, np.zeros(np.shape(values)), stddev)

        monkeypatch.setattr(Randomness, "noised", noted)
        logits, labels = np.array([[90, 0, -90]], "f")[:count], np.array([2])[:count]
        units = LabelledLogits("abc", logits, labels, row_counts=np.full(count, 99))
        results, randomness = {"sr": (np.zeros(count), np.zeros(count, bool))}, Randomness(seed)
        budget = GaussianBudget(1.0, 0.0, randomness)
        make_release(results, {"sr": 1.0}, "sr", units, Target(), 1, budget, randomness)
        return np.concatenate(seen)

    shifts = [np.sum(noised_values(1, str(seed)) ** 2) for seed in range(25)]
    assert not noised_values(0, "0").any() and shifts == pytest.approx([1] * 25, abs=1e-3)
    assert max(shifts) <= 1 + 1e-9


def test_a_stored_certificate_keeps_its_words():
    stored = certificate("risk", 0.1)
    words = "For a random row of a new person, an answer is wrong at most 10% of the time."
    assert sentence(stored, "person") == words
    (new,) = decided(VISITS, Target(target_risk=0.2), rows=ROWS).certificates
    assert "a new row" in sentence(new, "person") and "as common as" in sentence(new, "person")


def picked(release, row, **more):
    flag, value = row["flags"][2:].split("=")
    value = (value,) if flag == "target_class_risk" else float(value)
    return choice.choose(release, Target(**{flag: value}, **more), SR)


def share_with_a_false_row(draws):
    world, broken = binary(2.5 * NORMAL), 0
    for seed in range(draws):
        release = world.whole_release(Target(), 4000, 0.0, seed)
        rows = choice.offered(release, Target(confidence=0.75), SR)
        decisions = [picked(release, row, confidence=0.75) for row in rows]
        assert len(rows) > 4
        broken += any(
            world.is_broken(world.answers(d), c) for d in decisions for c in d.certificates
        )
    return broken / draws


@pytest.mark.slow
def test_the_certificate_holds_whichever_row_is_picked(monkeypatch):
    assert share_with_a_false_row(20) <= 0.25
    best_rule = choice.best_rule  # Each row then has the whole level, as if it had no rivals.
    monkeypatch.setattr(choice, "best_rule", lambda *arguments: best_rule(*arguments[:3]))
    assert share_with_a_false_row(20) > 0.25


@pytest.mark.parametrize("world", [RARE, FIVE], ids=["two", "five"])
def test_a_rows_flag_selects_the_rule_that_it_describes(world):
    release = world.whole_release(Target(), 12_000, NOISE, 0)
    rows = choice.offered(release, Target(), SR)
    assert len(rows) > 2 and all(row["certified"] for row in rows)
    for row in rows:
        decision = picked(release, row)
        answers = world.served(decision)["prediction"]
        assert (decision.estimated_coverage, decision.confidence) == (row["coverage"], 0.95)
        assert np.mean(answers < 0) == pytest.approx(row["referrals_per_1000"] / 1000, abs=0.03)
        for k, error in enumerate((row["class_errors"] or {}).values()):
            true = np.average((answers >= 0) & (answers != k), weights=world.chances[:, k])
            assert error == pytest.approx(true, abs=0.05)


def test_the_first_target_keeps_the_whole_level_and_few_records_still_have_options():
    target = Target(target_class_risk=("0.1",))
    release = RARE.whole_release(target, 8000, NOISE, 0)
    later = choice.choose(dataclasses.replace(release, made_for={}), target, SR)
    assert later.estimated_coverage < choice.choose(release, target, SR).estimated_coverage
    rows = choice.offered(RARE.whole_release(Target(), 60, NOISE, 0), Target(), SR)
    assert rows and not any(row["certified"] for row in rows)


@pytest.mark.parametrize(
    ("world", "errors", "reject"),
    [
        (RARE, [1, 10], 0.3),
        (RARE, [1, 10], None),
        (dataclasses.replace(RARE, logits=0.6 * RARE.logits + np.float32([0, 1.5])), [1, 10], 0.3),
        (FIVE, [1, 1, 1, 1, 1], 0.2),
        (dataclasses.replace(FIVE, logits=FIVE.logits / 3), [1, 1, 1, 1, 20], 0.4),
    ],
)
def test_the_rule_costs_little_more_than_the_best(world, errors, reject):
    entries = tuple(f"c{k}:{price}" for k, price in enumerate(errors))
    decision = decided(world, Target(error_costs=entries, reject_cost=reject), first=Target())
    answers = world.served(decision)["prediction"]
    assert reject or np.all(answers >= 0)
    assert cost(world, answers, errors, reject or 99) < 1.1 * least_cost(
        world, errors, reject or 99
    )


@pytest.mark.parametrize(
    ("world", "limit"),
    [
        (RARE, {"target_class_risk": ("c1:0.25",)}),
        (RARE, {"target_risk": 0.04}),
        (FIVE, {"target_risk": 0.06}),
        (FIVE, {"target_class_risk": ("0.15",)}),
        (FIVE, {"target_precision": ("0.85",)}),
    ],
)
def test_certified_targets_limit_the_cheapest_rule(world, limit):
    def served(**costs):
        decision = decided(world, Target(**limit, **costs), units=15_000)
        answers = world.served(decision)["prediction"]
        assert not any(world.is_broken(answers, promise) for promise in decision.certificates)
        return answers

    served(reject_cost=0.9)  # It would answer all.
    assert cost(world, served(reject_cost=0.02), 1, 0.02) < 0.9 * cost(world, served(), 1, 0.02)


EVENED = binary(3.5 * NORMAL)
CLINIC = weighted(EVENED, by_class=[0.9, 0.1, 0])


def precision(answers):
    return CLINIC.chances[answers == 1, 1].sum() / CLINIC.chances[answers == 1].sum()


@DRAWS
def test_a_precision_holds_at_the_declared_shares(draws):
    plain = Target(target_precision=("c1:0.6",), confidence=1 - BETA)
    declared, broken = dataclasses.replace(plain, class_shares=("c1:0.1",)), 0
    assert precision(EVENED.answers(decided(EVENED, plain))) < 0.45
    for seed in range(draws):
        answers = EVENED.answers(decided(EVENED, declared, seed, 12_000))
        broken += precision(answers) < 0.6
    assert broken <= BETA * draws


def test_probabilities_coverage_and_costs_are_for_the_declared_shares():
    shares, weights = {"class_shares": ("c1:0.1",)}, CLINIC.chances.sum(axis=1)
    served = EVENED.served(decided(EVENED, Target(**shares)))
    assert np.average(served["probabilities"][:, 1], weights=weights) == pytest.approx(
        0.1, abs=0.02
    )
    assert np.average(served["accepted"], weights=weights) == pytest.approx(0.8, abs=0.04)
    answers = EVENED.answers(decided(EVENED, Target(**shares, reject_cost=0.2)))
    assert cost(CLINIC, answers, 1, 0.2) < 1.1 * least_cost(CLINIC, 1, 0.2)

    world = many(5, 1.0)
    clinic = weighted(world, by_class=[0.02, *[0.245] * 4, 0])
    target = Target(class_shares=("c0:0.02",), reject_cost=0.3)
    served = world.served(decided(world, target))
    stated = np.average(served["probabilities"][:, 0], weights=clinic.chances.sum(axis=1))
    assert stated == pytest.approx(0.02, abs=0.005)
    assert choice.offered(world.whole_release(target, 500, NOISE, 0), target, SR) == []


SET_WORLDS = {
    "rare class": (FIVE, None),
    "ties": (dataclasses.replace(FIVE, logits=np.round(FIVE.logits / 2)), None),
    "saturated": (dataclasses.replace(FIVE, logits=FIVE.logits * 7), None),
    "two classes": (binary(1.8 * NORMAL - 1, outside=0.01), None),
    "several rows": (VISITS, ROWS),
}


@DRAWS
@pytest.mark.parametrize("name", SET_WORLDS)
def test_candidates_hold_the_true_class_as_often_as_certified(name, draws):
    (world, rows), held = SET_WORLDS[name], []
    target = Target(target_set_coverage=0.93, confidence=1 - BETA)
    chances = world.chances * (1 if rows is None else rows[:, None])
    for seed in range(draws):
        listed = world.served(decided(world, target, seed, 6000, rows=rows))["candidates"]
        held.append(np.sum(chances[:, :-1] * listed) / chances.sum())
    assert np.sum(np.array(held) < 0.93) <= max(BETA * draws, 1) and np.median(held) < 0.98


@pytest.mark.parametrize("world", [RARE, FIVE], ids=["two", "five"])
def test_candidates_are_free_and_change_no_answer(world):
    release = world.whole_release(Target(), 8000, NOISE, 0)
    plain, listed = (
        choice.best_rule(release, Target(target_risk=0.06, target_set_coverage=c), SR)
        for c in (0, 0.95)
    )
    assert np.array_equal(world.served(plain)["prediction"], world.served(listed)["prediction"])
    broken = np.full_like(world.logits[:1], np.nan)
    assert rules.rule_of(listed).apply(broken, np.full(1, 2.0))["candidates"].all()
    with pytest.raises(UnmetError, match=r"set coverage of 0.9999 .* The best that can is 0.9"):
        choice.best_rule(release, Target(target_set_coverage=0.9999), SR)


def excess_brier(world, probabilities):
    return np.square(probabilities - world.chances[:, :-1]).sum(axis=1).mean()


@pytest.mark.parametrize("shift", [0.0, 3.0], ids=["plain", "class weights"])
def test_a_weak_models_probabilities_beat_a_constant(shift):
    true = 0.48 * NORMAL - 2.7  # AUROC 0.63.
    world = binary(2.5 * (true + 2.7) - 3 + shift, true)
    constant = excess_brier(world, world.chances[:, :-1].mean(axis=0))
    assert excess_brier(world, special.softmax(world.logits, axis=1)) > constant
    for seed in range(4):
        served = world.served(decided(world, Target(), seed, 6000))
        assert excess_brier(world, served["probabilities"]) < constant


@pytest.mark.parametrize("scale", [0.3, 1.0, 5.0])
def test_a_temperature_mends_many_classes(scale):
    world = dataclasses.replace(FIVE, logits=FIVE.logits * np.float32(scale))
    decision = decided(world, Target())
    assert (decision.temperature is None) == (scale == 1)
    assert excess_brier(world, world.served(decision)["probabilities"]) < 0.004


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ({"error_costs": ("c9:2",)}, "none of the model's classes"),
        ({"error_costs": ("c1:nan",)}, "Each number in error_costs"),
        ({"reject_cost": 0.0}, "reject_cost"),
        ({"reject_cost": 1.0, "target_coverage": 0.5}, "Give only one"),
        ({"reject_cost": 1.0, "class_shares": ("c0:0.6", "c1:0.5")}, "add up to 1.1"),
        ({"class_shares": ("c0:0.1",), "target_risk": 0.1}, "more than two classes"),
        ({"class_shares": ("c0:0.1",), "target_risk": 0.1, "certify_by": "g"}, "within a subgroup"),
        ({"certify_per": "visit"}, "certify_per"),
        ({"target_set_coverage": 1.0}, "below 1"),
    ],
)
def test_bad_targets(flags, words):
    with pytest.raises(InputError, match=words):
        decided(FIVE, Target(**flags), units=50)
