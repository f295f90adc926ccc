"""The noisy vote: its cost, its noise and its caps."""

import copy
import math

import numpy as np
import pytest
from scipy import stats

from tfdpsc import UnmetError
from tfdpsc.privacy import accounting, pate
from tfdpsc.privacy.budget import plan_pate
from tfdpsc.privacy.pate import ABSTAINS, Aggregation, Aggregator, distance_to_instability
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import AGGREGATORS, PrivacySettings

DRAWS = 4000


def votes(*counts):
    return np.pad(counts, (0, 10 - len(counts)))


def answers(plan, counts):
    aggregator = Aggregator(plan, Randomness("votes"))
    return np.array([aggregator.answer(np.array(counts)) for _ in range(DRAWS)])


def planned(mechanism, teachers=250, max_answers=None, epsilon=3, discovery_noise=None):
    sizes = {"num_units": 60_000, "num_public": 9000, "discovery_noise": discovery_noise}
    return plan_pate(PrivacySettings(epsilon), mechanism, teachers, max_answers, **sizes)


def test_the_published_run_costs_what_it_should():
    plan = Aggregation("confident", 250, 640, 286, 40.0, 150.0, 200.0)
    assert accounting.epsilon_of([plan.event], 1e-5) == pytest.approx(2.758, rel=1e-3)


@pytest.mark.parametrize(
    ("counts", "expected"),
    [((250,), 2.33317786e-05), ((200, 30, 20), 1.18035445e-03), ((130, 120), 0.00625)],
)
def test_data_dependent_vectors(counts, expected):
    found = pate.gnmax_rdp(votes(*counts), 40.0, np.array([10.0]))
    assert found == pytest.approx([expected], rel=1e-6)


@pytest.mark.parametrize("mechanism", ["confident", "gnmax", "lnmax"])
def test_agreement_lowers_the_data_dependent_epsilon(mechanism):
    budget = planned(mechanism)
    plan, given = budget.aggregation, np.zeros(budget.aggregation.max_answers, int)
    agreed, split = (
        pate.data_dependent_epsilon(plan, np.tile(counts, (len(given), 1)), given, 1e-5)
        for counts in (votes(250), votes(125, 125))
    )
    assert agreed < 0.6 * split < split <= budget.epsilon * 1.001


@pytest.mark.parametrize("mechanism", AGGREGATORS)
@pytest.mark.parametrize("max_answers", [None, 3])
def test_the_caps_and_discovery_fill_the_target(mechanism, max_answers):
    budget = planned(mechanism, 1000, max_answers, discovery_noise=20.0)
    assert 2.99 < budget.epsilon <= 3
    assert accounting.epsilon_of([budget.aggregation.event], 1e-5) < budget.epsilon


@pytest.mark.parametrize("mechanism", AGGREGATORS)
def test_too_few_teachers_are_refused(mechanism):
    with pytest.raises(UnmetError, match="drown"):
        planned(mechanism, teachers=12)


def test_gnmax_flips_as_often_as_its_charged_noise_says():
    plan = Aggregation("gnmax", 100, DRAWS, DRAWS, 20.0)
    one_answer = plan.event.noise_multiplier * math.sqrt(DRAWS)
    # A unit moves the lead by 2, which is the sensitivity that σ is measured in.
    expected = stats.norm.sf(20 / 2 / one_answer)
    assert answers(plan, (60, 40)).mean() == pytest.approx(expected, abs=0.02)


def test_lnmax_flips_as_often_as_its_charged_noise_says():
    plan = Aggregation("lnmax", 100, DRAWS, DRAWS, 20.0)
    lead = 20 * plan.event.epsilon / 2
    expected = (2 + lead) / 4 * math.exp(-lead)
    assert answers(plan, (60, 40)).mean() == pytest.approx(expected, abs=0.02)


def test_confident_abstains_by_a_noisy_top_count():
    plan = Aggregation("confident", 100, DRAWS, DRAWS, 1.0, 10.0, 70.0)
    given = answers(plan, (60, 40))
    assert np.mean(given == ABSTAINS) == pytest.approx(stats.norm.cdf(1), abs=0.02)
    assert set(given) == {0, ABSTAINS}


@pytest.mark.parametrize(("counts", "asked"), [((100, 0), 5), ((20, 20), 9)])
def test_either_cap_ends_the_answers(counts, asked):
    aggregator = Aggregator(Aggregation("confident", 100, 9, 5, 1.0, 1.0, 70.0), Randomness())
    with pytest.raises(UnmetError, match="spent"):
        for _ in range(20):
            aggregator.answer(np.array(counts))
    assert aggregator.queries == asked
    with pytest.raises(TypeError, match="cannot be copied"):
        copy.deepcopy(aggregator)


def test_one_vote_moves_the_distance_by_one_and_never_a_stable_winner():
    generator = np.random.default_rng(0)
    for _ in range(2000):
        before = generator.multinomial(20, generator.dirichlet([1, 1, 1])) + 1
        after = before + np.eye(4, 3)[generator.integers(4)] - np.eye(4, 3)[generator.integers(4)]
        distance = distance_to_instability(before)
        assert abs(distance - distance_to_instability(after)) <= 1
        assert distance == 0 or before.argmax() == after.argmax()


def test_sparse_vector_answers_stable_queries_exactly_and_pays_for_the_others():
    aggregator = Aggregator(planned("sparse_vector", 1000, 3).aggregation, Randomness())
    assert {aggregator.answer(votes(0, 950, 50)) for _ in range(1000)} == {1}
    assert [aggregator.answer(votes(501, 499)) for _ in range(3)] == [ABSTAINS] * 3
    assert aggregator.is_exhausted


def test_sparse_vector_passes_a_tie_no_more_often_than_its_delta():
    plan, randomness = Aggregation("sparse_vector", 100, 1, 1, 2.0, delta=0.1), Randomness("tie")
    passed = [Aggregator(plan, randomness).answer(votes(50, 50)) >= 0 for _ in range(DRAWS)]
    assert 0.08 < np.mean(passed) < 0.11
