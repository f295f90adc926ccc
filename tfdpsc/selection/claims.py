"""What a target by class or subgroup asks to be certified, and the test of each such claim.

A rule is one step for each class. At step j, a class is answered where its lead is above
−`EDGES[j]`, or is ruled out where its lead is below `EDGES[j]`. Each claim gets an equal share of
β and certifies a set of steps. So all claims hold together, whichever certified rule is shipped.
"""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from scipy import special

from tfdpsc.data.schema import class_indices
from tfdpsc.errors import InputError
from tfdpsc.selection import rate_tests
from tfdpsc.selection.lead_counts import EDGES, STEPS, TOTAL, LeadCounts, Term
from tfdpsc.selection.rate_tests import Rate
from tfdpsc.selection.settings import Target, class_bounds

HALF = STEPS // 2  # Steps below this answer a class only where it is the likeliest.
_OTHER_BETA_SHARE = 0.2
_OTHER_FLOOR = 4  # Standard deviations.
_PAIR_STRIDE = 5
# A calibrated model passes most clearly near the lead whose own chance of error is the bound. So
# most of β goes to these distances from it, and the rest evenly to all steps.
_STARTS = {1.2: 0.15, 0.3: 0.45, -0.5: 0.1}


@dataclasses.dataclass(frozen=True, eq=False)
class Claim:
    """One bound, with the rules that it is tested on.

    Attributes:
        kind: A certificate's kind.
        index: Its class, if it has one.
        bound: As the user gave it.
        rate: The error rate of each rule, in the rows of `layout`.
        pairs: For a risk with two classes, the two steps of each rule. Other rules are one step.
    """

    kind: str
    index: int | None
    bound: float
    layout: str
    rate: Rate
    pairs: tuple[np.ndarray, np.ndarray] | None = None

    @property
    def error_bound(self) -> float:
        return 1 - self.bound if self.kind == "precision" else self.bound

    def certified(self, parts: Sequence[LeadCounts], beta: float) -> np.ndarray:
        """Marks the rules for which the claim holds in each of these subgroups.

        A rule fails as soon as it fails in one, so the largest p-value needs no correction.
        """
        p_values = np.max([self.rate.p_values(part, self.error_bound) for part in parts], axis=0)
        if self.kind == "class_risk":
            return rate_tests.in_sequence(p_values, beta)
        return rate_tests.with_fallback(p_values, beta * self._weights(len(p_values)))

    def _weights(self, count: int) -> np.ndarray:
        """Divides 1 among the rules. It reads the bound alone, and nothing of the release."""
        if count > STEPS:  # Pairs of steps, on a grid.
            return np.full(count, 1 / count)
        weights = np.full(count, (1 - sum(_STARTS.values())) / count)
        for distance, weight in _STARTS.items():
            step = np.searchsorted(EDGES, special.logit(self.error_bound) - distance)
            weights[min(int(step), count - 1)] += weight
        return weights

    def units_needed(self, noise: float, beta: float) -> int:
        """Returns how many records of its class and subgroup a model without errors needs."""
        stddev = LeadCounts(np.empty(0), noise).stddev(self.rate.excess(self.error_bound))
        level = beta if self.kind == "class_risk" else beta * self._weights(len(stddev)).max()
        return rate_tests.units_needed(self.error_bound, level, float(np.median(stddev)))

    def described(self, classes: Sequence[str]) -> str:
        name = "" if self.index is None else f" for {classes[self.index]!r}"
        return f"a {self.kind.replace('_', ' ')} of {self.bound:g}{name}"


def claims_of(target: Target, classes: Sequence[str], layouts: Collection[str] = ()) -> list[Claim]:
    """Lists a target's claims, for a release that has these layouts.

    Raises:
        InputError: It names an unknown class.
    """
    steps, is_binary = np.arange(STEPS), len(classes) == 2
    claims = []
    for k, bound in _by_index("target_class_risk", target.target_class_risk, classes).items():
        rate = Rate([(1, k, steps)], _above(k, steps))
        claims.append(Claim("class_risk", k, bound, "true", rate))
    for k, bound in _by_index("target_precision", target.target_precision, classes).items():
        layout, rate = "answer", top_answers(k, steps[:HALF])
        if is_binary:
            layout, rate = "true", binary_answers(k, steps)
        claims.append(Claim("precision", k, bound, layout, rate))
    if (risk := target.target_risk) is None:
        return claims
    if not is_binary or ("pooled" in layouts and not claims):
        rate = top_answers(0, steps[:HALF])
        return [*claims, Claim("risk", None, risk, "pooled", rate)]
    pairs = (steps[: HALF + 1], np.minimum(steps[: HALF + 1], HALF - 1))
    if claims:  # They need a threshold for each class, so all pairs on a coarser grid are tried.
        first, second = np.meshgrid(steps[::_PAIR_STRIDE], steps[_PAIR_STRIDE - 1 :: _PAIR_STRIDE])
        is_disjoint = first + second < STEPS
        pairs = (first[is_disjoint], second[is_disjoint])
    return [*claims, Claim("risk", None, risk, "true", binary_rule(*pairs), pairs)]


def top_answers(k: int, steps: Any) -> Rate:
    """The answers `k` in the `answer` layout; all answers, for 0 in the `pooled` one."""
    return Rate([(1, 2 * k, steps)], [(1, 2 * k + 1, steps)])


def binary_answers(k: int, steps: Any) -> Rate:
    """The answers `k` of two classes, in the `true` layout. A label outside both is wrong."""
    mirrored = STEPS - 1 - steps
    outside: list[Term] = _above(2, mirrored) if k else [(1, 2, steps)]
    return Rate([(1, 1 - k, steps), *outside], _above(k, mirrored))


def binary_rule(first: Any, second: Any) -> Rate:
    """All answers of two classes, at these steps."""
    one, other = binary_answers(0, first), binary_answers(1, second)
    return Rate([*one.wrong, *other.wrong], [*one.right, *other.right])


def everybody(counts: LeadCounts) -> list[Term]:
    """All units of a layout."""
    return [(1, row, TOTAL) for row in range(len(counts.totals))]


def subgroup_betas(beta: float, count: int) -> list[float]:
    """Returns each subgroup's level. The named ones are tested together, and `other` apart."""
    return [beta * (1 - _OTHER_BETA_SHARE)] * (count - 1) + [beta * _OTHER_BETA_SHARE]


def least_seen(counts: LeadCounts) -> float:
    """Returns the noisy size up to which the subgroup `other` cannot be told from an empty one."""
    return max(_OTHER_FLOOR * float(counts.stddev(everybody(counts))), 0.5)


def _above(row: int, steps: Any) -> list[Term]:
    return [(1, row, TOTAL), (-1, row, steps)]


def _by_index(flag: str, entries: Sequence[str], classes: Sequence[str]) -> dict[int, float]:
    bounds = class_bounds(flag, entries)
    found = dict.fromkeys(range(len(classes)), bounds.pop(None)) if None in bounds else {}
    names = [str(name) for name in bounds]
    indices = class_indices(classes, names).tolist()
    for name, index in zip(names, indices, strict=True):
        if index < 0:
            raise InputError(
                f"{flag} names {name!r}, which is none of the model's classes: "
                f"{', '.join(classes)}. Correct it, or declare it with --classes."
            )
        if indices.count(index) > 1:
            raise InputError(f"{flag} names the class {classes[index]!r} twice. Name it once.")
        found[index] = bounds[name]
    return dict(sorted(found.items()))
