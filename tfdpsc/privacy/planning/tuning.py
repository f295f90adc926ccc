"""Plans a private search, so that all of it costs the target ε. See `privacy/search.py`."""

import dataclasses
import itertools
import math
from typing import Any

from tfdpsc.errors import InputError
from tfdpsc.privacy.events import BestOf
from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.planning.budget import SearchBudget, release_for, split_budget
from tfdpsc.privacy.planning.noise_search import calibrate_noise
from tfdpsc.privacy.search import VALIDATION_SHARE
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace

_SCORE_NOISE_FACTOR = 2.0  # More than a trial's budget allows, so that it is never the worst.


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
