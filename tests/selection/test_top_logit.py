"""The top logit as a score, and the figures for inputs that belong to no class."""

import types

import numpy as np
import pytest
import tensorflow as tf
from scipy import special
from sklearn.metrics import roc_auc_score

from tfdpsc.evaluation.performance import Outcomes
from tfdpsc.selection.noisy_counts import threshold_grid
from tfdpsc.selection.scores import softmax_response, top_logit
from tfdpsc.serving import assessment

LOGITS = np.random.default_rng(0).normal(size=(2000, 10)).astype(np.float32)


def score(logits, method=top_logit):
    outputs = types.SimpleNamespace(logits=tf.constant(logits, tf.float32))
    return method([outputs])[1].numpy()


def test_it_is_sure_of_a_good_fit_where_the_softmax_is_sure_of_a_clear_lead():
    close_call, poor_fit = [9, 8, 0, 0, 0, 0], [4, 0, 0, 0, 0, 0]
    assert np.argmin(score([close_call, poor_fit])) == 0
    assert np.argmin(score([close_call, poor_fit], softmax_response)) == 1


def test_a_shift_of_all_logits_changes_nothing_and_equal_logits_are_least_sure():
    assert score(LOGITS + 5 * LOGITS[:, :1]) == pytest.approx(score(LOGITS), rel=1e-4)
    assert score([[3, 3, 3]]) == [1]


@pytest.mark.parametrize("scale", [0.02, 1, 30, 1000])
def test_the_fixed_thresholds_divide_the_rows_finely_at_any_scale(scale):
    bins = np.searchsorted(threshold_grid(1.0), score(scale * LOGITS))
    assert np.bincount(bins).max() < 0.03 * len(LOGITS)


@pytest.mark.parametrize("name, method", [("sr", softmax_response), ("top_logit", top_logit)])
def test_served_probabilities_rank_as_the_method_does(name, method):
    logits = 8 * LOGITS[:200]  # Some top probabilities round to 1.
    found = assessment.scores_from(special.softmax(logits, axis=1))[name]
    assert np.argsort(found).tolist() == np.argsort(score(logits, method)).tolist()


def test_other_scores_are_compared_where_they_reject_as_many_known_rows():
    labels, prediction = np.array([0, 0, 0, 1, -1, -1]), np.array([0, 0, -1, 0, 0, -1])
    outcomes = Outcomes.of(("a", "b"), labels, np.tile([0.6, 0.4], (6, 1)), prediction)
    served, other = np.array([1, 2, 9, 3, 0, 8]), np.array([1, 2, 3, 7, 5, 6])
    found = assessment.unknown_figures(outcomes, served, {"other": other})
    assert (found["count"], found["rejected"], found["known_rejected"]) == (2, 0.5, 0.25)
    assert found["auroc"] == pytest.approx(roc_auc_score(labels < 0, served))
    assert found["scores"] == {
        "served": {"auroc": 3 / 8, "rejected": 0.5, "selective_accuracy": 0.5},
        "other": {"auroc": 6 / 8, "rejected": 1.0, "selective_accuracy": 1.0},
    }
