"""From events to ε. Every figure is an upper bound, rounded up.

`rdp` composes Rényi divergences (Mironov, 2017) and converts them as Balle et al. (2020) do. `pld`
composes privacy loss distributions, and `moments` is the accountant of Abadi et al. (2016).
"""

import collections
import decimal
import functools
import itertools
import math
from collections.abc import Collection, Iterable, Sequence

import dp_accounting
import numpy as np
from dp_accounting.rdp import rdp_privacy_accountant
from scipy import special

from tfdpsc.errors import InputError, require_choice, require_fraction
from tfdpsc.privacy import tf_privacy
from tfdpsc.privacy.events import BestOf, Event, Gaussian, Pure, Spend
from tfdpsc.privacy.settings import ACCOUNTANTS

_Orders = tuple[float, ...]
# `compute_dp_sgd_privacy` takes one kind of step only. Mixed events are composed on its orders.
_RDP_ORDERS = (1.25, 1.5, 1.75, 2.0, 2.25, 2.5, 3.0, 3.5, 4.0, 4.5, *range(5, 64), 128, 256, 512)
_MOMENTS_ORDERS = (*(1 + tenths / 10 for tenths in range(1, 100)), *range(12, 64))
MOST_NOISE = 1e5
_MOST_COMBINATIONS = 8
_LARGEST_PLD_EPSILON = 200
_REACH = 14.0  # Standard deviations. What lies further from both peaks is below 2^order · 1e-44.


def epsilon_of(events: Sequence[Event], delta: float, accountant: str = "rdp") -> float:
    """Returns the ε of events that all read the same unit, rounded up to six digits."""
    require_fraction("delta", delta)
    require_choice("accountant", accountant, ACCOUNTANTS)
    if not events:
        return 0.0
    delta -= sum(event.delta for event in events)
    if delta <= 0 or any(map(_lacks_noise, events)):
        return math.inf
    return round_up(_epsilon(_merged(events), delta, accountant))


def total_epsilon(spends: Collection[Spend], delta: float, accountant: str = "rdp") -> float:
    """Returns the ε of the unit that fares worst, wherever each partition has put it."""
    if len({(spend.part.unit, spend.event.replace_one) for spend in spends}) > 1:
        raise InputError(
            "Spends that protect a person (--group_column) and those that protect a record have "
            "no common total, nor have spends with --sampling=fixed and those without. Keep to "
            "what the ledger began with, or use another output folder and ledger."
        )
    if any(_lacks_noise(spend.event) for spend in spends):
        return math.inf
    if combinations := _combinations(spends):
        return max(epsilon_of(events, delta, accountant) for events in combinations)
    orders = _MOMENTS_ORDERS if accountant == "moments" else _RDP_ORDERS
    curve, event_delta = _worst_curve(spends, orders)
    return round_up(_convert(curve, orders, delta - event_delta))


def pld_falls_back(spends: Sequence[Spend], delta: float) -> bool:
    """Says whether the `pld` total is finite, and takes the Rényi bound for some unit.

    It does so above ε = 200, for events other than Poisson-sampled Gaussians, and for a ledger
    with many split keys. Whoever shows that total must say so.
    """
    if not 0 < total_epsilon(spends, delta, "pld") < math.inf:
        return False
    combinations = _combinations(spends)
    return not combinations or any(
        epsilon_of(events, delta, "pld") == epsilon_of(events, delta, "rdp")
        for events in combinations
    )


def replace_one_epsilon(spends: Sequence[Spend], delta: float, accountant: str = "rdp") -> float:
    """Returns an ε at `delta` for replacing one unit by another, or infinity if none is found.

    Spends under replace-one adjacency give their own total. For the others, a replacement is two
    steps: zero one unit out, and put the other in its place. By group privacy, (e, d) for one step
    gives (2e, (1 + exp(e))·d) for two. This finds the least e that the Rényi curves allow at
    d = delta / (1 + exp(e)). The events' own δ must fit into d, so there may be none.
    """
    total = total_epsilon(spends, delta, accountant)
    if not 0 < total < math.inf or spends[0].event.replace_one:
        return total
    curve, event_delta = _worst_curve(spends, _RDP_ORDERS)
    allowed = 0.0
    for _ in range(1000):  # Rises to the least fixed point, and ends just above it.
        needed = _convert(curve, _RDP_ORDERS, delta * special.expit(-allowed) - event_delta)
        if needed <= allowed:
            return round_up(2 * allowed)
        allowed = needed + 1e-8
    return math.inf


def statement_epsilon(event: Gaussian, delta: float) -> float:
    """Returns the ε of tensorflow-privacy's statement, which takes dp-accounting's own orders."""
    orders = tuple(rdp_privacy_accountant.DEFAULT_RDP_ORDERS)
    return _convert(_curve([event], orders), orders, delta)


def logarithmic_parameter(mean: float) -> float:
    """Returns p of the logarithmic distribution with this mean, as `BestOf` is accounted for."""
    return 1 - rdp_privacy_accountant._gamma_truncated_negative_binomial(0, mean)


def _exposures(spends: Collection[Spend]) -> list[set[tuple[Event, ...]]]:
    """Lists, for each partition, the sets of events that one unit can meet in it.

    The worst lie where a part begins.
    """
    exposures = collections.defaultdict(set)
    for key, start in dict.fromkeys((spend.part.partition, spend.part.low) for spend in spends):
        met = [s.event for s in spends if s.part.partition == key and s.part.holds(start)]
        exposures[key].add(tuple(sorted(met, key=repr)))
    return list(exposures.values())


def _combinations(spends: Collection[Spend]) -> list[tuple[Event, ...]]:
    """Lists all that one unit can meet under all split keys, or nothing if that is too much."""
    partitions = _exposures(spends)
    if len(partitions) > 1 and math.prod(map(len, partitions)) > _MOST_COMBINATIONS:
        return []
    return [tuple(itertools.chain(*combination)) for combination in itertools.product(*partitions)]


def _worst_curve(spends: Collection[Spend], orders: _Orders) -> tuple[np.ndarray, float]:
    """Sums each partition's worst Rényi divergence at every order, and its worst own δ."""
    partitions = _exposures(spends)
    curves = [np.max([_curve(events, orders) for events in group], 0) for group in partitions]
    deltas = [max(sum(event.delta for event in events) for events in group) for group in partitions]
    return np.sum(curves, 0), sum(deltas)


def _lacks_noise(event: Event) -> bool:
    """Below this σ the accountants overflow, and ε is above 100,000."""
    if isinstance(event, BestOf):
        return any(map(_lacks_noise, event.candidates))
    return isinstance(event, Gaussian) and event.noise_multiplier < 1e-3


def _merged(events: Iterable[Event]) -> tuple[Event, ...]:
    """Joins Gaussian events that differ only in their steps and their own δ."""
    steps: collections.Counter[tuple[float, float, bool]] = collections.Counter()
    merged: list[Event] = []
    for event in events:
        if isinstance(event, Gaussian):
            # Counting less noise than there is errs on the safe side, and keeps the sums stable.
            noise = min(event.noise_multiplier, MOST_NOISE)
            steps[noise, event.sampling_prob, event.replace_one] += event.steps
        else:
            merged.append(event)
    merged += [Gaussian(noise, q, n, replace_one=fixed) for (noise, q, fixed), n in steps.items()]
    return tuple(sorted(merged, key=repr))


@functools.lru_cache(maxsize=1024)
def _epsilon(events: tuple[Event, ...], delta: float, accountant: str) -> float:
    if accountant == "moments":
        return _convert(_curve(events, _MOMENTS_ORDERS), _MOMENTS_ORDERS, delta)
    # Only Poisson-sampled Gaussians have more than a Rényi bound.
    plain = tuple(e for e in events if isinstance(e, Gaussian) and not e.replace_one)
    if plain == events:
        if accountant == "pld":
            return _pld_epsilon(plain, delta)
        if len(plain) == 1 and (epsilon := _tensorflow_privacy_epsilon(plain[0], delta)) > 0:
            return epsilon
    return _convert(_curve(events, _RDP_ORDERS), _RDP_ORDERS, delta)


def _tensorflow_privacy_epsilon(event: Gaussian, delta: float) -> float:
    """Returns `compute_dp_sgd_privacy`'s ε, or 0 if it is missing or huge noise defeats it."""
    if not tf_privacy.is_installed():
        return 0.0
    compute = tf_privacy.load("analysis.compute_dp_sgd_privacy_lib").compute_dp_sgd_privacy
    # It rounds epochs up to whole steps, so half a step less gives the exact count.
    epochs = (event.steps - 0.5) * event.sampling_prob
    try:
        return float(compute(1, event.sampling_prob, event.noise_multiplier, epochs, delta)[0])
    except ValueError:
        return 0.0


def _dp_event(event: Gaussian) -> dp_accounting.DpEvent:
    step = dp_accounting.GaussianDpEvent(event.noise_multiplier / (2 if event.replace_one else 1))
    if event.sampling_prob < 1 and event.replace_one:
        # Only the ratio of the two sizes counts.
        step = dp_accounting.SampledWithoutReplacementDpEvent(1, event.sampling_prob, step)
    elif event.sampling_prob < 1:
        step = dp_accounting.PoissonSampledDpEvent(event.sampling_prob, step)
    return dp_accounting.SelfComposedDpEvent(step, event.steps)


@functools.lru_cache(maxsize=1024)
def _divergences(event: Event, orders: _Orders) -> np.ndarray:
    if isinstance(event, Pure):
        return event.steps * np.minimum(event.epsilon, np.array(orders) * event.epsilon**2 / 2)
    if isinstance(event, BestOf):
        # RepeatAndSelectDpEvent's own formula, which here gets the candidates' worst curve.
        worst = np.max([_curve([candidate], orders) for candidate in event.candidates], axis=0)
        select = rdp_privacy_accountant._compute_rdp_repeat_and_select
        return np.array(select(orders, worst, event.mean_trials, 0))
    relations = dp_accounting.NeighboringRelation
    relation = relations.REPLACE_ONE if event.replace_one else relations.ADD_OR_REMOVE_ONE
    q, curve = event.sampling_prob, np.empty(len(orders))
    is_integrated = (np.mod(orders, 1) > 0) & (q < 1 and not event.replace_one)
    for index in np.flatnonzero(is_integrated):
        one_step = sampled_gaussian_divergence(q, event.noise_multiplier, orders[index])
        curve[index] = event.steps * one_step
    accountant = dp_accounting.rdp.RdpAccountant(np.array(orders)[~is_integrated], relation)
    curve[~is_integrated] = accountant.compose(_dp_event(event)).rdp
    return np.maximum(curve, 0)


def _curve(events: Iterable[Event], orders: _Orders) -> np.ndarray:
    return np.sum([_divergences(event, orders) for event in _merged(events)], axis=0)


def _convert(curve: np.ndarray, orders: _Orders, delta: float) -> float:
    """Turns Rényi divergences into ε: the classic way on the classic orders, else Balle's."""
    if delta <= 0:
        return math.inf
    alpha = np.array(orders)
    if orders is _MOMENTS_ORDERS:
        return float(np.min(curve - math.log(delta) / (alpha - 1)))
    return float(np.min(curve + np.log1p(-1 / alpha) - np.log(delta * alpha) / (alpha - 1)))


def _pld_epsilon(events: tuple[Gaussian, ...], delta: float) -> float:
    rdp_epsilon = _epsilon(events, delta, "rdp")
    if rdp_epsilon > _LARGEST_PLD_EPSILON:
        return rdp_epsilon  # Also an upper bound, where the distribution would not fit in memory.
    # Any grid gives an upper bound. This one follows the spread of one step's privacy loss.
    spread = math.sqrt(_curve(events, (2,))[0] / sum(event.steps for event in events))
    interval = min(max(spread / 40, 2e-5 * rdp_epsilon), 1e-3 * rdp_epsilon)
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=max(interval, 1e-6))
    accountant.compose(dp_accounting.ComposedDpEvent(list(map(_dp_event, events))))
    return min(float(accountant.get_epsilon(delta)), rdp_epsilon)


def round_up(epsilon: float) -> float:
    if not epsilon < math.inf:
        return math.inf
    ceiling = decimal.Context(prec=6, rounding=decimal.ROUND_CEILING)
    return float(ceiling.create_decimal(max(epsilon, 1e-6)))


def sampled_gaussian_divergence(q: float, sigma: float, order: float) -> float:
    """Returns ln E[(1 − q + q·r)^order] / (order − 1), where r is the ratio of N(1, σ²) to N(0, σ²)
    and the mean is under the latter (Mironov, Talwar and Zhang, 2019, section 3.3).

    The integrand is analytic and falls off like a Gaussian, so an even grid gets it to rounding.

    At an order that is not whole, dp-accounting sums a series. Its old versions give the exact
    value and its new ones a looser bound, so ε would depend on the version.
    """
    step = min(max(sigma, 0.05), 1.0) / 4
    window = np.arange(-math.ceil(_REACH / step), math.ceil(_REACH / step) + 1)
    z = step * np.union1d(window, window + round(order / sigma / step))
    log_ratio = np.logaddexp(math.log1p(-q), math.log(q) + z / sigma - 0.5 / sigma**2)
    log_sum = special.logsumexp(order * log_ratio - z**2 / 2)
    return float(log_sum + math.log(step / math.sqrt(2 * math.pi))) / (order - 1)
