"""Every noisy number that the host releases lies on its public grid, whatever the exact one was."""

import numpy as np
import pytest
from scipy import special, stats

from tests.support import made_up, units_of
from tfdpsc.privacy.charge import StepNoise
from tfdpsc.privacy.events import FEATURE_MEAN, BestOf, Gaussian, Plan
from tfdpsc.privacy.histograms import frequent_threshold
from tfdpsc.privacy.randomness import Randomness, grid_step, snapped
from tfdpsc.training import trials
from tfdpsc.training.devices import ReplicaGroup
from tfdpsc.training.loop import Steps

EXACT = np.random.default_rng(0).random(200) / 20
PLAN = Plan(1.0, 25, 1.0, 1.5, 1.0, 0.25, "poisson", 0.5, 0.0625 * 4)


def charge(mechanism):
    return made_up(mechanism, Randomness("0"))


def mean():
    units = units_of(EXACT[None], [0])
    source = Steps(units, charge(PLAN), 0, "00", ReplicaGroup())
    return source.release(FEATURE_MEAN, lambda rows: units.features[rows])


# Each with the step of its grid.
RELEASES = {
    "mean": (mean, 2**-7),
    "clip count": (lambda: list(map(StepNoise(charge(PLAN)).noisy_clip_count, EXACT)), 2**-8),
    "statistic": (lambda: list(map(StepNoise(charge(PLAN)).noisy_statistic, EXACT)), 2**-7),
    "counts": (lambda: charge(Gaussian(300.0)).histograms().noisy(EXACT, 0.25), 2),
    "score": (
        lambda: [trials.noisy_score(charge(BestOf((Gaussian(0.1),), 3)), x) for x in EXACT],
        2**-12,
    ),
}


@pytest.mark.parametrize("name", RELEASES)
def test_a_release_fills_its_grid_and_nothing_between(name):
    release, step = RELEASES[name]
    assert set(np.array(release()) / step % 2) == {0, 1}


def test_the_size_of_a_value_does_not_change_its_noise():
    normal = Randomness("0").normal((10_000,))
    small, large = (snapped(np.full(10_000, x + 0.25), normal, 1.0) - x for x in (0, 2.0**42))
    np.testing.assert_array_equal(small, large)


def test_a_zero_does_not_show_the_exact_values_sign():
    noisy = Randomness("0").noised(np.full(10_000, -1e-9), 1.0)
    assert (noisy == 0).any() and not np.signbit(noisy[noisy == 0]).any()


@pytest.mark.parametrize("stddev", np.geomspace(0.3, 3000, 9))
def test_rounding_does_not_let_a_rare_key_pass_more_often(stddev):
    step = grid_step(stddev)
    least_passing = (frequent_threshold(stddev, 1e-7) // step + 1) * step
    assert special.ndtr((1 - (least_passing - step / 2)) / stddev) <= 1e-7


@pytest.mark.parametrize(("name", "law"), [("normal", stats.norm), ("laplace", stats.laplace)])
def test_the_samplers_are_dense_far_into_their_tails(name, law, monkeypatch):
    draw = getattr(Randomness("0"), name)
    assert stats.kstest(draw((100_000,)), law.cdf).pvalue > 0.01
    monkeypatch.setattr(Randomness, "words", lambda *_: np.uint64([0, 0, 0, 0, 1, 2**40]))
    tails = 2 * law.sf(np.abs(values := draw((3,)))) * 2.0**128
    assert tails == pytest.approx([1, 1, 2**40]) and values[0] == -values[1]
