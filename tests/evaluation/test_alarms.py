"""Warnings, contradictions and drift: raised when they are due, and rarely otherwise."""

import numpy as np
import pytest

from tests.evaluation.samples import answering, rare_outcome
from tfdpsc.evaluation import measurement, performance
from tfdpsc.evaluation.performance import Share
from tfdpsc.serving import assessment


def warnings(outcomes, target=None):
    return " ".join(measurement.warnings_of(outcomes, target, "Here"))


def test_a_rare_outcome_rule_may_be_less_accurate_than_the_largest_class():
    for seed in range(30):
        outcomes = rare_outcome(1000, seed)
        figures = performance.overall(outcomes)
        assert figures["selective_accuracy"] < figures["majority_accuracy"]
        assert warnings(outcomes) == ""


def test_saying_no_to_nearly_everybody():
    found = warnings(rare_outcome(10_000, rule_out=0.3, rule_in=0.7))
    assert "not clearly better than always naming" in found and "never answers 'yes'" in found


@pytest.mark.parametrize("classes", [2, 10])
def test_guessing_is_found_out_even_in_a_small_sample(classes):
    generator, names = np.random.default_rng(0), tuple("abcdefghij"[:classes])
    guesses = (
        answering(*generator.integers(classes, size=(2, 60)), None, names) for _ in range(200)
    )
    assert np.mean(["not clearly better" in warnings(own) for own in guesses]) > 0.98


def test_a_class_needs_enough_rows_to_be_called_unanswered():
    for rows, is_told in ((2, False), (30, True)):
        labels = [0] * 100 + [1] * 100 + [2] * rows
        outcomes = answering(labels, np.minimum(labels, 1), classes=("a", "b", "c"))
        assert ("never answers 'c'" in warnings(outcomes)) == is_told
        assert "not clearly better" not in warnings(outcomes)


def test_coverage():
    outcomes = rare_outcome(2000)
    coverage = outcomes.accepted.mean()
    assert warnings(outcomes, coverage + 0.08) == ""
    assert "far from the target" in warnings(outcomes, coverage + 0.2)
    assert "far from the target" in warnings(outcomes, coverage - 0.2)
    assert "answers 0.0% of inputs" in warnings(rare_outcome(500, rule_out=0, rule_in=1))


def test_probabilities_worse_than_a_constant():
    assert "worse than a constant" in warnings(rare_outcome(5000, scale=0.02))


def test_noise_is_allowed_for():
    sizes = [300, 20, 15, 25]
    outcomes = answering(np.repeat([0, 0, 1, 1], sizes), np.repeat([0, 1, 0, 1], sizes))
    for noise, is_told in ((1, False), (15, True)):
        assert (
            "not clearly better" in " ".join(measurement.faults_of_answers(outcomes, noise))
        ) == is_told


def contradicted(kind, bound, outcomes, false_alarm=0.05):
    certificate = {"kind": kind, "class": "yes", "subgroup": None, "bound": bound}
    everybody = np.ones(len(outcomes), bool)
    check = measurement.check_certificate(certificate, outcomes, everybody, false_alarm)
    return check["contradicted"]


@pytest.mark.parametrize(
    "kind, true, false", [("risk", 0.2, 0.1), ("class_risk", 0.1, 0.03), ("precision", 0.8, 0.9)]
)
@pytest.mark.parametrize("most_rows", [1, 20])
def test_a_true_certificate_is_rarely_contradicted(kind, true, false, most_rows):
    """Half are rejected, a fifth of the answers are wrong, and a person's rows are all alike."""
    generator, found = np.random.default_rng(0), []
    for _ in range(400):
        labels = generator.integers(2, size=800)
        answers = np.where(generator.random(800) < 0.5, labels ^ (generator.random(800) < 0.2), -1)
        people = np.repeat(np.arange(800), generator.integers(1, most_rows + 1, 800))
        outcomes = answering(labels[people], answers[people], people)
        found.append([contradicted(kind, bound, outcomes) for bound in (true, false)])
    false_alarms, detections = np.mean(found, axis=0)
    assert false_alarms <= 0.065 and detections > 0.95


def test_one_person_with_many_wrong_rows_contradicts_nothing():
    labels, answers = [0] * 400, [0] * 200 + [1] * 200
    assert contradicted("risk", 0.05, answering(labels, answers))
    assert not contradicted("risk", 0.05, answering(labels, answers, np.minimum(range(400), 200)))


@pytest.mark.parametrize("rows", [50, 100_000])
def test_drift_keeps_its_false_alarm_rate(rows):
    generator = np.random.default_rng(0)

    def sample(size, chances):
        hits = generator.binomial(size, chances)
        return {("missing", str(i)): Share(h / size, size) for i, h in enumerate(hits)}

    def alarm_rate(now):
        before = [0.3, 0.3, 0.01, 0.0]
        runs = (
            assessment.drift_checks(sample(rows, now), sample(500, before), 0.05)
            for _ in range(300)
        )
        return np.mean([any(check["drifted"] for check in checks) for checks in runs])

    assert alarm_rate([0.32, 0.28, 0.03, 0.02]) <= 0.05
    assert alarm_rate([0.3, 0.3, 0.3, 0.0]) > 0.95
    assert alarm_rate([0.3, 0.0, 0.01, 0.0]) > 0.95
