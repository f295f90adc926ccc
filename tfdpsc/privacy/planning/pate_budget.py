"""Turns one (ε, δ) into PATE's noise and caps, from public values alone."""

import bisect
import dataclasses
import math

from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import accounting
from tfdpsc.privacy.pate import Aggregation
from tfdpsc.privacy.planning.budget import VoteBudget, discovery_for, release_for, split_budget
from tfdpsc.privacy.planning.noise_search import calibrate_noise
from tfdpsc.privacy.settings import PrivacySettings

# The default noise, as a share of the teachers. It seldom overturns a near-unanimous vote.
_NOISE_PER_TEACHER = {"confident": 1 / 6, "gnmax": 1 / 6, "lnmax": 1 / 8, "sparse_vector": 1 / 320}
_CHECKS_PER_ANSWER, _CHECK_NOISE_RATIO, _THRESHOLD_SHARE = 1.5, 3.0, 0.5
_UNSTABLE_DELTA_SHARE = 0.5
_MOST_QUERIES = 5000
_FEWEST_USEFUL_ANSWERS = 20


def plan_pate(
    settings: PrivacySettings,
    mechanism: str,
    teachers: int,
    max_answers: int | None,
    *,
    num_units: int,
    num_public: int | None,
    discovery_noise: float | None,
) -> VoteBudget:
    """Returns a budget whose `plan` is the student's, which reads no private data.

    `num_public` is the number of rows to label, or None where queries come one by one.
    """
    target, accountant = settings.target_epsilon, settings.accountant
    if target is None or settings.sampling != "poisson" or settings.clip_quantile:
        raise InputError(
            "PATE takes epsilon, and not DP-SGD's noise_multiplier, sampling or clip_quantile. "
            "Leave those out."
        )
    delta = settings.delta_for(num_units)
    whole = release_for(target, delta, accountant, replace_one=False)
    discovery = discovery_for(discovery_noise, whole, delta)
    others = [discovery] if discovery else []
    most = num_public or max(_MOST_QUERIES, math.ceil(_CHECKS_PER_ANSWER * (max_answers or 0)))

    def plan(answers: int, noise: float) -> Aggregation:
        if mechanism == "sparse_vector":
            queries, own_delta = min(most, _MOST_QUERIES), delta * _UNSTABLE_DELTA_SHARE
            return Aggregation(mechanism, teachers, queries, answers, noise, delta=own_delta)
        if mechanism != "confident":
            return Aggregation(mechanism, teachers, answers, answers, noise)
        checks = min(most, math.ceil(_CHECKS_PER_ANSWER * answers))
        check = (_CHECK_NOISE_RATIO * noise, _THRESHOLD_SHARE * teachers)
        return Aggregation(mechanism, teachers, checks, answers, noise, *check)

    def overspends(answers: int) -> bool:
        event = plan(answers, _NOISE_PER_TEACHER[mechanism] * teachers).event
        return accounting.epsilon_of([event, *others], delta, accountant) > target

    affordable = bisect.bisect_left(range(1, min(most, _MOST_QUERIES) + 1), True, key=overspends)
    answers, noise = min(max_answers or max(affordable, 1), most), 0.0
    if target < math.inf:
        # Calibrated as a multiple, since the search takes σ to be near 1.
        scale = 1.0 if mechanism == "sparse_vector" else math.sqrt(answers)
        noise = scale * calibrate_noise(
            lambda s: [plan(answers, scale * s).event, *others], target, delta, accountant
        )
    aggregation = plan(answers, noise)
    if mechanism == "sparse_vector":
        is_hopeless = aggregation.least_distance >= teachers / 2
    else:
        is_hopeless = max_answers is None and affordable < min(_FEWEST_USEFUL_ANSWERS, most)
    if is_hopeless:
        raise UnmetError(
            f"At epsilon = {target:g} the noise would drown the votes of {teachers} teachers. "
            "Nothing was spent. PATE needs hundreds of teachers, and so tens of thousands of "
            "records: raise --teachers or --epsilon, or use `tfdpsc run`."
        )
    plain = dataclasses.replace(settings, epsilon=math.inf, delta=None, l2_norm_clip=None)
    return VoteBudget(
        plan=split_budget(plain, num_public or num_units).plan,
        members=1,
        partitioned=False,
        discovery=discovery,
        calibration=whole,
        delta=delta,
        accountant=accountant,
        target_epsilon=target if target < math.inf else None,
        insecure_seed=settings.insecure_seed,
        aggregation=aggregation,
    )
