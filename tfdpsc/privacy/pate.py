"""PATE's noisy votes: the plan, its cost, and the one object that answers under it.

One unit is in one teacher's shard. So it takes at most one vote from a class and gives it to
another. See Papernot et al. (2017, 2018) and Bassily, Thakkar and Thakurta (2018).

No noisy number leaves this file, only which of them is largest. That is coarser than the grid in
`randomness.py`, and hides the low bits in the same way. Rounding first would only add ties.
"""

import dataclasses
import math
from typing import NoReturn

import numpy as np
from scipy import special

from tfdpsc.errors import UnmetError, require_choice, require_count
from tfdpsc.privacy.events import Gaussian, Pure
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import AGGREGATORS

ABSTAINS = -1
_ORDERS = np.array([*np.arange(1.5, 20, 0.5), *range(20, 257, 4)])


@dataclasses.dataclass(frozen=True)
class Aggregation:
    """Fixed before any vote is seen. The caps are charged, whether or not they are reached.

    Attributes:
        mechanism: One of `AGGREGATORS`.
        teachers: How many vote.
        max_queries: The cap on queries.
        max_answers: The cap on noisy answers or, for sparse_vector, on unstable queries.
        noise: The Laplace scale (lnmax) or the standard deviation (gnmax, confident) on each
            count. For sparse_vector, 1/ε of each run of queries up to an unstable one.
        check_noise: The standard deviation on confident's top count.
        threshold: The noisy top count that confident needs.
        delta: The chance that sparse_vector takes an unstable query for a stable one.
    """

    mechanism: str
    teachers: int
    max_queries: int
    max_answers: int
    noise: float
    check_noise: float = 0.0
    threshold: float = 0.0
    delta: float = 0.0

    def __post_init__(self) -> None:
        require_choice("aggregator", self.mechanism, AGGREGATORS)
        for name in ("teachers", "max_queries", "max_answers"):
            require_count(name, getattr(self, name))

    @property
    def event(self) -> Gaussian | Pure:
        if self.noise == 0 or (self.mechanism == "confident" and self.check_noise == 0):
            return Gaussian(0.0)
        if self.mechanism == "lnmax":
            return Pure(2 / self.noise, self.max_answers)
        if self.mechanism == "sparse_vector":
            return Pure(1 / self.noise, self.max_answers, self.delta)
        # Gaussians compose by adding 1/σ². The counts move by √2, and the top count by 1.
        checks = self.max_queries / self.check_noise**2 if self.mechanism == "confident" else 0
        return Gaussian((2 * self.max_answers / self.noise**2 + checks) ** -0.5)

    @property
    def least_distance(self) -> float:
        """What sparse_vector's noisy distance must pass.

        Laplace(4b) − Laplace(2b) exceeds w with probability below ⅔·exp(−w/4b). This is a union
        bound over every query and every threshold that it might meet.
        """
        if self.noise == 0:
            return 0.0
        chances = self.max_queries * self.max_answers
        return 4 * self.noise * math.log(2 * chances / (3 * self.delta))

    def __str__(self) -> str:
        start = f"{self.teachers} teachers, {self.mechanism} aggregator, "
        if self.mechanism == "sparse_vector":
            return start + (
                f"at most {self.max_queries} queries and {self.max_answers} unstable ones, "
                f"threshold distance {self.least_distance:.4g}"
            )
        text = f"{start}at most {self.max_answers} answers with noise {self.noise:.4g}"
        if self.mechanism == "confident":
            text += (
                f" and {self.max_queries} checks with noise {self.check_noise:.4g} against "
                f"{self.threshold:g} votes"
            )
        return text


def distance_to_instability(votes: np.ndarray) -> int:
    """Returns how many units can change without changing the winner. One unit moves it by 1."""
    second, first = np.sort(votes)[-2:]
    return max(0, math.ceil((first - second) / 2) - 1)


class Aggregator:
    """Answers queries until one of the plan's caps is reached.

    Attributes:
        queries: How many were asked.
        charged: How many count against `max_answers`.
    """

    def __init__(self, plan: Aggregation, randomness: Randomness) -> None:
        self.plan, self._randomness = plan, randomness
        self.queries = self.charged = 0
        self._bar: float | None = None

    def __reduce__(self) -> NoReturn:
        raise TypeError("An aggregator cannot be copied: the copy would spend its budget again.")

    @property
    def is_exhausted(self) -> bool:
        return self.queries >= self.plan.max_queries or self.charged >= self.plan.max_answers

    def answer(self, votes: np.ndarray) -> int:
        """Returns a class or `ABSTAINS`, from each class's count of votes."""
        if self.is_exhausted:
            raise UnmetError("The teachers' budget is spent, and they answer no more.")
        plan, randomness = self.plan, self._randomness
        self.queries += 1
        if plan.mechanism == "sparse_vector":
            return self._exactly_if_stable(votes)
        if plan.mechanism == "confident":
            top = votes.max() + plan.check_noise * float(randomness.normal(()))
            if top < plan.threshold:
                return ABSTAINS
        self.charged += 1
        draw = randomness.laplace if plan.mechanism == "lnmax" else randomness.normal
        return int(np.argmax(votes + plan.noise * draw(votes.shape)))

    def _exactly_if_stable(self, votes: np.ndarray) -> int:
        noise, laplace = self.plan.noise, self._randomness.laplace
        if self._bar is None:
            self._bar = self.plan.least_distance + 2 * noise * float(laplace(()))
        if distance_to_instability(votes) + 4 * noise * float(laplace(())) > self._bar:
            return int(np.argmax(votes))
        self.charged += 1
        self._bar = None
        return ABSTAINS


def data_dependent_epsilon(
    plan: Aggregation, votes: np.ndarray, answers: np.ndarray, delta: float
) -> float | None:
    """Returns the ε of these very votes, where Papernot et al. (2018, section 4) give one.

    It is computed without noise. So it is private itself, and is no guarantee to publish.
    """
    if plan.noise == 0 or plan.mechanism == "sparse_vector":
        return None
    curve = np.zeros(len(_ORDERS))
    for counts, answer in zip(votes[: len(answers)], answers, strict=True):
        if plan.mechanism == "confident":
            log_q = special.log_ndtr(-abs(counts.max() - plan.threshold) / plan.check_noise)
            curve += _gaussian_rdp(float(log_q), math.sqrt(2) * plan.check_noise, _ORDERS)
        if answer != ABSTAINS:
            bound = _lnmax_rdp if plan.mechanism == "lnmax" else gnmax_rdp
            curve += bound(counts, plan.noise, _ORDERS)
    converted = curve + np.log1p(-1 / _ORDERS) - np.log(delta * _ORDERS) / (_ORDERS - 1)
    return max(float(converted.min()), 0.0)


def gnmax_rdp(votes: np.ndarray, noise: float, orders: np.ndarray) -> np.ndarray:
    """Returns one answer's Rényi divergences."""
    log_q = special.logsumexp(special.log_ndtr(-_gaps(votes) / (math.sqrt(2) * noise)))
    return _gaussian_rdp(min(float(log_q), math.log1p(-1 / len(votes))), noise, orders)


def _gaps(votes: np.ndarray) -> np.ndarray:
    return votes.max() - np.delete(votes, votes.argmax()).astype(np.float64)


def _gaussian_rdp(log_q: float, noise: float, orders: np.ndarray) -> np.ndarray:
    """Their Theorem 6, for a mechanism of RDP α/noise² whose likeliest outcome fails with q."""
    worst = orders / noise**2
    low = noise * math.sqrt(-log_q)
    high = low + 1
    if low <= 1 or -log_q <= low / noise**2:
        return worst
    if log_q > (low - 1) * low / noise**2 - low * math.log(high / (low - 1)):
        return worst
    log_usual = math.log1p(-math.exp(log_q))
    log_a = log_usual - math.log1p(-math.exp((log_q + low / noise**2) * (1 - 1 / low)))
    log_b = high / noise**2 - log_q / low
    moment = np.logaddexp(log_usual + (orders - 1) * log_a, log_q + (orders - 1) * log_b)
    return np.where(orders < high, np.minimum(worst, moment / (orders - 1)), worst)


def _lnmax_rdp(votes: np.ndarray, scale: float, orders: np.ndarray) -> np.ndarray:
    """Theorem 3 and Lemma 4 of Papernot et al. (2017)."""
    each, leads = 2 / scale, _gaps(votes) / scale
    worst = np.minimum(each, orders * each**2 / 2)
    log_q = float(special.logsumexp(np.log((2 + leads) / 4) - leads))
    if log_q >= -np.logaddexp(each, 0):
        return worst
    log_usual = math.log1p(-math.exp(log_q))
    log_a = log_usual - math.log1p(-math.exp(each + log_q))
    moment = np.logaddexp(log_usual + (orders - 1) * log_a, log_q + (orders - 1) * each)
    return np.minimum(worst, moment / (orders - 1))
