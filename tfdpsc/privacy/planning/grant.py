"""What is left of a ledger's limit, and how a run is fitted into it."""

import dataclasses
import logging
import math
from collections.abc import Callable

from tfdpsc.privacy import accounting
from tfdpsc.privacy.events import Gaussian, Part, Spend
from tfdpsc.privacy.ledger import LedgerState
from tfdpsc.privacy.planning.budget import Budget
from tfdpsc.privacy.planning.noise_search import least_noise
from tfdpsc.privacy.settings import PrivacySettings

_LOG = logging.getLogger(__name__)
_TRIM, _MOST_TRIMS = 0.95, 60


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
