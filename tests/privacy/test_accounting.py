import math

import dp_accounting
import numpy as np
import pytest

from tfdpsc.errors import InputError
from tfdpsc.privacy import accounting, tf_privacy
from tfdpsc.privacy.accounting import epsilon_of, total_epsilon
from tfdpsc.privacy.budget import split_budget
from tfdpsc.privacy.comparison import ensembles
from tfdpsc.privacy.events import Gaussian, Part, Spend
from tfdpsc.privacy.histograms import GaussianBudget, noisy_prefix_sums
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import PrivacySettings

pytestmark = pytest.mark.unchecked

DELTA = 1e-5


@pytest.mark.parametrize(
    ("event", "moments", "rdp", "pld"),
    [
        (Gaussian(1.3, 150 / 60000, 6000), 0.9419, 0.724223, 0.640111),
        (Gaussian(0.7, 0.01, 120), 3.9329, 3.2715, 2.461238),
        (Gaussian(1.1, 256 / 60000, 14063), 3.0084, 2.5971, 2.381779),
    ],
)
def test_reference_vectors(event, moments, rdp, pld):
    found = [epsilon_of([event], DELTA, name) for name in ("moments", "rdp", "pld")]
    assert found == pytest.approx([moments, rdp, pld], rel=1e-3)


@pytest.mark.parametrize("steps", [1, 3, 7, 49, 113])
def test_tensorflow_privacy_is_asked_for_the_exact_number_of_steps(steps):
    event = Gaussian(1.0, 0.07, steps)
    curve = accounting._curve([event], accounting._RDP_ORDERS)
    own = accounting._convert(curve, accounting._RDP_ORDERS, DELTA)
    assert accounting._tensorflow_privacy_epsilon(event, DELTA) == pytest.approx(own, rel=1e-9)


def test_the_default_accountant_is_that_of_tensorflow_privacy(monkeypatch):
    library = tf_privacy.load("analysis.compute_dp_sgd_privacy_lib")
    monkeypatch.setattr(library, "compute_dp_sgd_privacy", lambda *_: (1.25, 2))
    assert epsilon_of([Gaussian(1.23456, 0.0123, 45)], DELTA) == 1.25


@pytest.mark.parametrize("accountant", ["rdp", "pld", "moments"])
@pytest.mark.parametrize("noise", [1e3, 1e6, 1e30])
def test_huge_noise_never_reports_zero(accountant, noise):
    assert 0 < epsilon_of([Gaussian(noise, 0.01, 10)], DELTA, accountant) < 0.2


def test_no_noise_and_a_used_up_delta_are_unbounded():
    assert epsilon_of([Gaussian(5.0), Gaussian(0.0)], DELTA) == math.inf
    assert epsilon_of([Gaussian(5.0, delta=DELTA)], DELTA) == math.inf
    assert epsilon_of([Gaussian(5.0, delta=DELTA / 2)], DELTA) == epsilon_of([Gaussian(5.0)], 5e-6)


def test_bad_and_unknown_events_are_refused():
    with pytest.raises(InputError, match="noise_multiplier"):
        Gaussian(math.nan)
    stored = Spend("x", Gaussian(1.0), Part("p")).to_json()
    stored["event"]["kind"] = "future"
    with pytest.raises(InputError, match="future"):
        Spend.from_json(stored)


@pytest.mark.parametrize(
    ("target", "accountant"),
    [(0.1, "rdp"), (1 / 3, "moments"), (3, "rdp"), (50, "rdp"), (1, "pld")],
)
def test_noise_is_calibrated_to_just_under_the_target(target, accountant):
    settings = PrivacySettings(epsilon=target, accountant=accountant, steps=200)
    budget = split_budget(settings, 20_000, discovery_noise=1.0)
    assert 0.995 * target < budget.epsilon <= target
    assert epsilon_of([budget.calibration], budget.delta, accountant) <= budget.epsilon
    assert epsilon_of([budget.plan.event], budget.delta, accountant) < budget.epsilon


def test_an_unreachable_target_is_refused():
    with pytest.raises(InputError, match="No amount of noise"):
        split_budget(PrivacySettings(epsilon=1e-4), 1000)


@pytest.mark.parametrize(("n", "delta"), [(10, 1e-5), (99_999, 1e-5), (100_000, 1e-6), (3e6, 1e-7)])
def test_default_delta_is_below_one_over_n(n, delta):
    assert PrivacySettings().delta_for(int(n)) == delta


def test_ensemble_splits():
    settings = PrivacySettings(epsilon=3, batch_size=500, steps=300)
    composed = split_budget(settings, 50_000, members=5)
    partitioned = split_budget(settings, 50_000, members=5, mode="partitioned")
    assert (composed.runs, partitioned.runs) == (5, 1)
    assert (composed.plan.sampling_prob, partitioned.plan.sampling_prob) == (0.01, 0.05)
    assert 2.99 < epsilon_of([Gaussian(composed.plan.noise_multiplier, 0.01, 1500)], DELTA) <= 3
    assert 2.99 < epsilon_of([partitioned.plan.event], DELTA) <= 3
    _, noise, _, _, spent = ensembles(settings, 50_000, "imported", 5)[-1]
    assert epsilon_of([Gaussian(noise, 0.01, 300)], DELTA / 5) == pytest.approx(3 / 5**0.5, 1e-2)
    assert spent == epsilon_of([Gaussian(noise, 0.01, 1500)], DELTA)


def spend(partition, low, high, noise=2.0):
    return Spend("x", Gaussian(noise), Part(partition, low, high))


def test_parts_compose_in_parallel_only_when_disjoint_under_one_key():
    once, twice = (epsilon_of([Gaussian(2.0, steps=n)], DELTA) for n in (1, 2))
    assert total_epsilon([spend("a", 0, 0.5), spend("a", 0.5, 1)], DELTA) == once
    assert total_epsilon([spend("a", 0, 0.6), spend("a", 0.5, 1)], DELTA) == twice
    assert total_epsilon([spend("a", 0, 0.5), spend("b", 0.5, 1)], DELTA) == twice


def test_many_partitions_are_bounded_by_their_worst_parts():
    spends = [s for key in "abcdef" for s in (spend(key, 0, 0.5, 4.0), spend(key, 0.5, 1, 9.0))]
    assert total_epsilon(spends, DELTA) == epsilon_of([Gaussian(4.0, steps=6)], DELTA)


def test_mixed_events_match_dp_accounting():
    sampled = dp_accounting.PoissonSampledDpEvent(0.1, dp_accounting.GaussianDpEvent(2.0))
    reference = dp_accounting.rdp.RdpAccountant().compose(sampled, 100)
    expected = reference.compose(dp_accounting.GaussianDpEvent(3.0)).get_epsilon(DELTA)
    found = epsilon_of([Gaussian(2.0, 0.1, 100), Gaussian(3.0)], DELTA)
    assert expected <= found < 1.01 * expected


def test_the_generator_is_gaussian_into_its_tails():
    from scipy import stats

    values = Randomness("test").normal((400_001,))
    assert stats.kstest(values, "norm").pvalue > 1e-3
    assert len(np.unique(values)) == len(values)
    assert np.mean(np.abs(values) > 3) == pytest.approx(0.0027, rel=0.15)
    assert abs(np.corrcoef(values[:200_000], values[200_001:])[0, 1]) < 0.01


def test_a_budget_cannot_be_overdrawn():
    budget = GaussianBudget(2.0, 0.0, Randomness())
    assert budget.noisy(np.zeros(50_000), 0.25, 3.0).std() == pytest.approx(12, rel=0.03)
    with pytest.raises(ValueError, match="left"):
        budget.noisy(np.zeros(1), 0.76)


def test_prefix_sums_are_unbiased_and_have_the_stated_noise():
    counts = np.tile(np.arange(64.0), (4000, 1))
    totals, stddev = noisy_prefix_sums(counts, GaussianBudget(2.0, 0, Randomness("test")), 0.5)
    errors = totals - counts.cumsum(axis=1)
    assert errors.std(axis=0) == pytest.approx(stddev, rel=0.06)
    assert np.abs(errors.mean(axis=0)).max() < 0.5


def test_prefix_sums_hide_one_record_as_well_as_the_gaussian_they_are_charged_as():
    """A Gaussian release's privacy is fixed by how far one record shifts it, in units of noise."""
    budget = GaussianBudget(2.0, 0, Randomness("test"))
    noise, _ = noisy_prefix_sums(np.zeros((20_000, 8)), budget, 1.0)
    shifts = np.triu(np.ones((8, 8)))
    distances = np.einsum("ij,jk,ik->i", shifts, np.linalg.inv(np.cov(noise.T)), shifts) ** 0.5
    assert distances.max() == pytest.approx(1 / 2.0, rel=0.03)
