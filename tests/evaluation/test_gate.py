"""The gate's test of a certificate on noisy counts, and the figures that a card takes from them."""

import dataclasses

import numpy as np
import pytest

from tests.selection import worlds
from tfdpsc.components.gate import _is_cut_off
from tfdpsc.evaluation import gate
from tfdpsc.selection import choice
from tfdpsc.selection.settings import Target

TWO, FOUR = worlds.binary(3 * worlds.NORMAL), worlds.many(4, 1.5)
TARGETS = {
    "risk": (TWO, Target(target_risk=0.1)),
    "class risks": (TWO, Target(target_class_risk=("0.08",))),
    "precision": (TWO, Target(target_precision=("0.9",))),
    "class risks of four": (FOUR, Target(target_class_risk=("0.1",))),
    "precision of four": (FOUR, Target(target_precision=("0.85",))),
    "candidates": (FOUR, Target(target_set_coverage=0.9)),
}


def calibrated(world, target):
    release = world.whole_release(target, 30_000, 1.5, 0)
    release = dataclasses.replace(release, skill={"candidate": [0.9, 0.01]})
    return release, choice.best_rule(release, target, ["sr"])


@pytest.mark.parametrize("name", TARGETS)
def test_only_a_false_certificate_is_contradicted(name):
    world, target = TARGETS[name]
    release, decision = calibrated(world, target)
    chances = world.chances
    shifted = dataclasses.replace(world, chances=0.7 * chances + 0.3 * chances.mean(axis=0))

    def stopped(truth):
        tests = (truth.whole_release(target, 3000, 1.5, seed) for seed in range(1, 9))
        return sum(
            bool(gate.judge([release, one], decision, "record", {}).problems) for one in tests
        )

    assert (stopped(world), stopped(shifted)) == (0, 8)


@pytest.mark.parametrize("name", ["risk", "class risks"])
def test_the_intervals_hold_the_true_figures(name):
    world, target = TARGETS[name]
    release, decision = calibrated(world, target)
    answers = world.served(decision)["prediction"]
    right = world.chances[np.arange(worlds.POINTS), answers][answers >= 0]
    truth = {"coverage": np.mean(answers >= 0), "risk": 1 - right.mean()}
    hits = []
    for seed in range(1, 41):
        figures = gate.figures([release, world.whole_release(target, 1000, 2, seed)], decision)
        hits += [low <= truth[key] <= high for key, (_, low, high) in figures["figures"].items()]
        assert max(high - low for _, low, high in figures["figures"].values()) < 0.35
    assert len(hits) == 80 and np.mean(hits) >= 0.9


def test_a_sample_that_a_threshold_picked_is_told_from_one_that_drifted():
    scores = np.exp(np.random.default_rng(0).normal(size=5000))
    threshold = np.quantile(scores, 0.8)
    assert _is_cut_off(scores[scores > threshold], threshold)
    assert _is_cut_off(scores[scores <= threshold], threshold)
    assert not any(_is_cut_off(scores * np.exp(shift), threshold) for shift in (-4, 0, 2.5, 5))
