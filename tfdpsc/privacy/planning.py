"""The budgets of a private search and of PATE, and how any budget is fitted into a ledger's limit.

All follow from public values alone. What is chosen here is charged, and so checked.
"""

import bisect
import dataclasses
import itertools
import logging
import math
from collections.abc import Callable
from typing import Any

from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import accounting
from tfdpsc.privacy.budget import (
    Budget,
    SearchBudget,
    VoteBudget,
    calibrate_noise,
    discovery_for,
    least_noise,
    release_for,
    split_budget,
)
from tfdpsc.privacy.events import BestOf, Gaussian, Part, Spend
from tfdpsc.privacy.ledger import LedgerState
from tfdpsc.privacy.pate import Aggregation
from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace

VALIDATION_SHARE = 0.1  # Of the training split, on which a private search scores its trials.
_SCORE_NOISE_FACTOR = 2.0  # More than a trial's budget allows, so that it is never the worst.
# The default noise, as a share of the teachers. It seldom overturns a near-unanimous vote.
_NOISE_PER_TEACHER = {"confident": 1 / 6, "gnmax": 1 / 6, "lnmax": 1 / 8, "sparse_vector": 1 / 320}
_CHECKS_PER_ANSWER, _CHECK_NOISE_RATIO, _THRESHOLD_SHARE = 1.5, 3.0, 0.5
_UNSTABLE_DELTA_SHARE = 0.5
_MOST_QUERIES = 5000
_FEWEST_USEFUL_ANSWERS = 20
_LOG = logging.getLogger(__name__)
_TRIM, _MOST_TRIMS = 0.95, 60


def candidate_plans(settings: PrivacySettings, space: SearchSpace, **data: Any) -> list[Plan]:
    """Returns a plan for each point of the space. Each costs the settings' ε on its own."""
    usual = split_budget(settings, **data).plan
    batch, is_timed = round(usual.expected_batch_size), settings.steps or settings.epochs
    batches = space.batch_sizes or ({batch} if settings.batch_size else {max(1, batch // 2), batch})
    counts = space.step_counts or ({usual.steps} if is_timed else {usual.steps, 2 * usual.steps})
    clips: Any = space.l2_norm_clips or {usual.l2_norm_clip}
    if not (space.l2_norm_clips or settings.l2_norm_clip) and usual.l2_norm_clip:
        clips.add(4 * usual.l2_norm_clip)
    variants = (
        dataclasses.replace(settings, batch_size=b, steps=n, epochs=None, l2_norm_clip=c)
        for b, n, c in itertools.product(sorted(batches), sorted(counts), sorted(clips))
    )
    return [split_budget(variant, **data).plan for variant in variants]


def plan_search(
    settings: PrivacySettings,
    space: SearchSpace,
    num_units: int,
    train_fraction: float,
    family: str,
    discovery_noise: float | None,
    columns: float = 0,
) -> SearchBudget:
    """Scales all candidates' noise together until the whole search costs the target ε."""
    target = settings.target_epsilon
    if target is None or target == math.inf or settings.accountant == "pld":
        raise InputError(
            "A private search needs a finite --epsilon and the rdp or moments accountant. To "
            "search without privacy, give the data as --public_data."
        )
    data: dict[str, Any] = {"num_units": num_units, "family": family, "columns": columns}
    whole = split_budget(
        settings, train_fraction=train_fraction, discovery_noise=discovery_noise, **data
    )
    # A search costs about twice one trial, so start from plans for half the budget.
    half = dataclasses.replace(settings, epsilon=target / 2)
    plans = candidate_plans(
        half, space, train_fraction=train_fraction * (1 - VALIDATION_SHARE), **data
    )
    score = release_for(target / 2, whole.delta, whole.accountant, settings.replace_one)

    def scaled(factor: float) -> tuple[tuple[Plan, ...], BestOf]:
        noisier = tuple(
            dataclasses.replace(plan, noise_multiplier=plan.noise_multiplier * factor)
            for plan in plans
        )
        score_noise = score.noise_multiplier * factor * _SCORE_NOISE_FACTOR
        events = (
            *dict.fromkeys(p.event for p in noisier),
            dataclasses.replace(score, noise_multiplier=score_noise),
        )
        return noisier, BestOf(events, space.trials)

    others = [whole.discovery] if whole.discovery else []
    factor = calibrate_noise(
        lambda f: [scaled(f)[1], *others], target, whole.delta, whole.accountant
    )
    candidates, search = scaled(factor)
    return SearchBudget(
        **{**vars(whole), "plan": candidates[-1]}, search=search, candidates=candidates
    )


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
            queries, event_delta = min(most, _MOST_QUERIES), delta * _UNSTABLE_DELTA_SHARE
            return Aggregation(mechanism, teachers, queries, answers, noise, delta=event_delta)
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


def largest_next_epsilon(state: LedgerState) -> float:
    """Returns the largest --epsilon that `within_grant` is sure to fit, for a run on new splits."""
    limit = state.limit
    if limit == math.inf or not state.entries or state.delta is None:
        return limit
    if state.epsilon >= limit:
        return 0.0
    spends, delta = [entry.spend for entry in state.entries.values()], state.delta

    def release(noise: float) -> Gaussian:
        return Gaussian(noise, replace_one=spends[0].event.replace_one)

    def fits(noise: float) -> bool:
        extra = Spend("next", release(noise), Part("next", unit=spends[0].part.unit))
        return accounting.total_epsilon([*spends, extra], delta, state.accountant) <= limit

    noise = least_noise(fits)
    if noise is None:
        return 0.0
    # A run's events are not one Gaussian, so leave a little room.
    return 0.97 * accounting.epsilon_of([release(noise)], delta, state.accountant)


def within_grant(
    plan: Callable[[PrivacySettings], Budget], settings: PrivacySettings, ledger: LedgerState
) -> Budget:
    """Plans a run, and lowers its ε a little where that keeps `largest_next_epsilon`'s promise.

    Two runs of one ε can add different amounts to a total, as their Rényi curves differ. A run
    that asks for more than was promised is left as it is, for the ledger to refuse.
    """
    ledger.drop_orphans()
    budget, asked = plan(settings), settings.target_epsilon
    if asked is None or _fits(budget, ledger) or asked > largest_next_epsilon(ledger):
        return budget
    for trims in range(1, _MOST_TRIMS):
        trimmed = plan(dataclasses.replace(settings, epsilon=asked * _TRIM**trims))
        if _fits(trimmed, ledger):
            _LOG.warning(
                "This run takes ε = %.3g, and not %g, to fit its ledger.", trimmed.epsilon, asked
            )
            return trimmed
    return budget


def _fits(budget: Budget, ledger: LedgerState) -> bool:
    spends = [entry.spend for entry in ledger.entries.values()]
    if ledger.limit == math.inf or not spends or not budget.private:
        return True
    train, calibration = (Part("next", unit=spends[0].part.unit).shard(n, 2) for n in (0, 1))
    spends += [Spend("next", event, train) for event in budget.training_events]
    spends.append(Spend("next", budget.calibration, calibration))
    totals = (
        accounting.total_epsilon(spends, budget.delta, a)
        for a in {budget.accountant, ledger.accountant}
    )
    return min(totals) <= ledger.limit
