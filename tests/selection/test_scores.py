"""Scores and metrics against values worked out by hand."""

import types

import numpy as np
import pytest
import tensorflow as tf

from tfdpsc.evaluation.performance import Curve
from tfdpsc.selection import losses
from tfdpsc.selection.scores import doubt, empirical_weights, make_method, top_margin
from tfdpsc.selection.settings import LossSettings, ScoreSettings

G = 1 / (1 + 3**-0.3)  # SelectiveNet's selector, for an output of log 3.


def score(name, margins, rates=None, **settings):
    """`margins` [rows, checkpoints] are class 0's lead over class 1."""
    margins = np.array(margins, np.float32)
    history = tf.constant(np.stack([margins, 0 * margins], axis=-1))
    member = types.SimpleNamespace(positions=np.arange(1, margins.shape[1] + 1) / margins.shape[1])
    outputs = types.SimpleNamespace(history=lambda chosen: tf.gather(history, chosen, axis=1))
    method = make_method(name, [member], LossSettings(), ScoreSettings(**settings), rates)
    found = method.score([outputs])[1].numpy()
    assert found.max() <= method.bound
    return found


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (1 + 27) / 64),
        ({"sctd_k": 1.0}, 1.0),
        ({"sctd_form": "max"}, 27 / 64),
        ({"sctd_form": "avg"}, 28 / 100),
        ({"sctd_weighting": "reversed"}, (63 + 37) / 64),
        ({"serve_checkpoints": 2}, 0.0),
    ],
)
def test_sctd_forms(settings, expected):
    found = score("sctd", [[-1, 1, -1, 1]], sctd_tie_break=False, **settings)
    assert found == pytest.approx([expected])


def test_empirical_weights_are_the_formula_less_a_constant():
    rate, a = np.array([0.4, 0.2, 0.05]), np.array([[0, 0, 0], [1, 0, 0], [0, 1, 1]])
    formula = ((a - rate) ** 2 / (rate * (1 - rate))).sum(axis=1)
    assert a @ empirical_weights(rate) == pytest.approx(formula - formula[0])


def test_sr_breaks_sctd_ties_and_reorders_nothing_else():
    rows = [[1, 1, 1, 40], [1, 1, 1, 30], [1, 1, 1, 0.1], [-1, 1, 1, 40], [-1, 1, 1, 30]]
    assert np.all(np.diff(score("sctd", rows)) > 0)
    assert len(set(score("sctd", rows, sctd_tie_break=False))) == 2


def test_soft_sctd():
    expected = 1 / 8 * 0.75 + 0.25
    assert score("sctd_soft", [[-np.log(3), np.log(3)]]) == pytest.approx([expected])


def test_sr_ranks_where_the_softmax_saturates():
    logits = tf.constant([[gap, 0.0, 0.0] for gap in (0.0, 17.0, 30.0, 100.0, 500.0)])
    found = doubt(top_margin(logits)).numpy()
    assert found[0] == pytest.approx(2 / 3)
    assert np.all(np.diff(found) < 0)
    assert found[-1] > 0


@pytest.mark.parametrize(
    ("training", "outputs", "extra", "expected"),
    [
        ("plain", [0.5, 0.3, 0.2], [], -np.log(0.5)),
        ("dg", [0.4, 0.2, 0.18, 0.22], [1], -np.log(0.4 + 0.22 / 2.2)),
        ("dg", [0.4, 0.2, 0.2, 0.2], [0], -np.log(0.5)),
        ("sat", [0.4, 0.2, 0.1, 0.3], [0.7], -0.7 * np.log(0.4) - 0.3 * np.log(0.3)),
        (
            "sn",
            [2, 1, 1, 3, 1, 2, 1],
            [0.1],
            (G * np.log(2) - (6.4 - np.log(2)) * np.log(G) + np.log(4)) / 2,
        ),
    ],
)
@pytest.mark.parametrize("entropy_weight", [0.0, 0.01])
def test_losses(training, outputs, extra, expected, entropy_weight):
    objective = losses.make_objective(training, LossSettings(entropy_weight), 0, 3, 1)
    loss = objective.loss(tf.math.log(np.float32([outputs])), tf.constant([[0.0, *extra]]))
    p = np.array(outputs[:3]) / sum(outputs[:3])
    assert loss.numpy() == pytest.approx([expected - entropy_weight * (p @ np.log(p))], rel=1e-5)


def test_curve_by_hand():
    curve = Curve.of(np.array([0.1, 0.2, 0.3, 0.4]), np.array([True, False, True, True]))
    auc = (1 + 1 / 2 + 2 / 3 + 3 / 4) / 4
    expected = {"accuracy": 0.75, "normalized_score": 3.75 / 4 - auc, "auc": auc, "aurc": 1 - auc}
    assert curve.metrics() == pytest.approx({**expected, "augrc": 3 / 16})
    assert (curve.coverage_at(0.75), curve.coverage_at(0.9)) == (1.0, 0.25)


def test_ties_get_their_expected_accuracy_in_any_order():
    scores, is_right = np.array([0, 1, 1, 1, 1]), np.array([True, True, True, False, False])
    for order in ([0, 1, 2, 3, 4], [4, 3, 0, 2, 1]):
        found = Curve.of(scores[order], is_right[order]).accuracy
        assert found == pytest.approx([1, 1.5 / 2, 2 / 3, 2.5 / 4, 3 / 5])


def test_a_perfect_ranking_reaches_the_bound():
    generator = np.random.default_rng(0)
    is_right = generator.random(1000) < 0.7
    curve = Curve.of(generator.random(1000) / 2 + 0.5 * ~is_right, is_right)
    assert curve.accuracy == pytest.approx(curve.bound)
