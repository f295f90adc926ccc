"""The figures, their intervals and the subgroups."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from tests.evaluation.samples import answering, rare_outcome
from tfdpsc.evaluation import measurement, performance
from tfdpsc.evaluation.performance import Outcomes, Share

pytestmark = pytest.mark.unchecked


@pytest.mark.parametrize("classes", [2, 4])
def test_the_figures_are_those_of_scikit_learn(classes):
    generator = np.random.default_rng(0)
    probabilities = generator.dirichlet(np.arange(1, classes + 1), 500)
    labels = np.array([generator.choice(classes, p=p) for p in probabilities])
    top, accepted = probabilities.argmax(axis=1), generator.random(500) < 0.7
    names = tuple("abcd"[:classes])
    outcomes = Outcomes.of(names, labels, probabilities, np.where(accepted, top, -1))
    found, own = performance.overall(outcomes), performance.per_class(outcomes)
    given = probabilities[:, 1] if classes == 2 else probabilities
    assert found["auroc"] == pytest.approx(
        reference.roc_auc_score(labels, given, multi_class="ovr")
    )
    assert found["brier"] == pytest.approx(reference.brier_score_loss(labels, given))
    balanced = reference.balanced_accuracy_score(labels, top)
    assert found["balanced_accuracy"] == pytest.approx(balanced)
    assert found["majority_accuracy"] == pytest.approx(np.bincount(labels).max() / 500)
    precision = reference.precision_score(labels[accepted], top[accepted], average=None)
    recall = reference.recall_score(
        labels, np.where(accepted, top, classes), average=None, zero_division=0
    )
    assert [own[name]["precision"] for name in names] == pytest.approx(precision)
    assert [own[name]["sensitivity"] for name in names] == pytest.approx(recall[:classes])
    grid = [[own[true]["answers"].get(name, 0) for name in names] for true in names]
    assert grid == reference.confusion_matrix(labels[accepted], top[accepted]).tolist()


@pytest.mark.parametrize("hits", [0, 7, 40])
def test_an_interval_over_records_is_the_exact_binomial_one(hits):
    exact = stats.binomtest(hits, 40).proportion_ci()
    assert Share(hits / 40, 40).interval() == pytest.approx(tuple(exact))


def test_copies_of_a_persons_row_do_not_narrow_an_interval():
    once = answering([0] * 40, [0] * 30 + [1] * 10)
    often = answering(np.repeat(once.labels, 9), np.repeat(once.answers, 9), np.arange(360) // 9)
    assert often.share(often.is_right) == once.share(once.is_right)


def test_a_label_outside_the_classes_is_a_wrong_answer():
    outcomes = answering([0, 1, -1, -1], [0, 1, 1, -1])
    assert performance.overall(outcomes)["selective_accuracy"] == pytest.approx(2 / 3)
    assert performance.per_class(outcomes)["yes"]["precision"] == 0.5


def test_reliability_shows_probabilities_that_are_too_low():
    for scale, ratio in ((1, 1), (0.25, 4)):
        stated, true, *_ = performance.reliability(rare_outcome(20_000, scale=scale))[-1]
        assert true / stated == pytest.approx(ratio, rel=0.1)


def divided(values, **options):
    found = measurement.divide(np.array([str(value) for value in values], object), **options)
    assert (np.sum(list(found.values()), axis=0) == 1).all()
    return {name: int(rows.sum()) for name, rows in found.items()}


def test_ages_are_cut_into_decades_that_keep_the_few_old_apart():
    ages = np.r_[np.tile(np.arange(22, 60), 25), np.arange(60, 85)]
    found = divided([*ages, "", "NA", "ninety"])
    assert list(found)[:2] == ["under 30", "30 to 39"]
    assert list(found.items())[4:] == [
        *(("60 to 69", 10), ("70 and over", 15)),
        *(("(other)", 1), ("(missing)", 2)),
    ]


def test_other_kinds_of_column():
    generator = np.random.default_rng(0)
    assert divided(["F", "f", "M", 10, 9]) == {"9": 1, "10": 1, "F": 2, "M": 1}
    assert divided(range(100), is_category=True)["(other)"] == 70
    assert max(divided(generator.lognormal(0, 2, 1000)).values()) < 250
    mostly_zero = divided([0] * 900 + generator.integers(100, 9000, 100).tolist())
    assert max(mostly_zero.values()) == 900 and len(mostly_zero) > 4
    days = np.datetime64("2024-01-01") + np.arange(60)
    assert divided(days) == {"2024-01": 31, "2024-02": 29}
    assert "1950 to 1959" in divided(np.datetime64("1930-01-01") + 400 * np.arange(60))
    assert measurement.divide(np.array([], object)) == {}


def test_per_class_figures():
    probabilities = np.eye(3)[[0, 1, 1, 1]]
    outcomes = Outcomes.of("abc", np.array([0, 0, 0, 1]), probabilities, np.array([0, 1, -1, -1]))
    a, b, c = (
        [figures[key] for key in ("count", "coverage", "error", "selective_error")]
        for figures in performance.per_class(outcomes).values()
    )
    assert a == pytest.approx([3, 2 / 3, 2 / 3, 0.5])
    assert (b, c) == ([1, 0.0, 0.0, None], [0, None, None, None])
