"""The claims of a target by class, by subgroup or for candidates, and the test of each.

A rule is one step for each class. At step j, a class is answered where its lead is above
−`EDGES[j]`, or is ruled out where its lead is below `EDGES[j]`. Each claim gets an equal share of
β and certifies a set of steps. So all claims hold together, whichever certified rule is shipped.
"""

import dataclasses
import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema, class_indices
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.report_text import FLOORS, certificate
from tfdpsc.selection import people, rate_tests
from tfdpsc.selection.noisy_counts import (
    EDGES,
    STEPS,
    TOTAL,
    LeadCounts,
    LeadRelease,
    Term,
    num_rows,
)
from tfdpsc.selection.rate_tests import Rate, Uncertified, above, share_below
from tfdpsc.selection.settings import Target
from tfdpsc.selection.subgroups import Subgroups

_LOG = logging.getLogger(__name__)
HALF = STEPS // 2  # Steps below this answer a class only where it is the likeliest.
_OTHER_BETA_SHARE = 0.2
_OTHER_FLOOR = 4  # Standard deviations.
_PAIR_STRIDE = 5
_MOST_NAMED = 5
_SET_STARTS = (-np.inf, -9.0)  # Log-odds. Few true classes are below the second.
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
        shares: The shares of two classes that it must hold for, if not the records' own.
    """

    kind: str
    index: int | None
    bound: float
    layout: str
    rate: Rate
    pairs: tuple[np.ndarray, np.ndarray] | None = None
    shares: np.ndarray | None = None

    @property
    def error_bound(self) -> float:
        return 1 - self.bound if self.kind in FLOORS else self.bound

    def certified(self, parts: Sequence[LeadCounts], beta: float) -> np.ndarray:
        """Marks the rules for which the claim holds in each of these subgroups.

        A rule fails as soon as it fails in one, so the largest p-value needs no correction.
        """
        if self.shares is not None:
            # The rate is at its worst where most of each class is below every edge.
            worst = [rate_tests.ceilings(parts[0], k, beta / 2) for k in range(2)]
            counts = LeadCounts(np.array([*worst, worst[0]]), 0.0).weighted(self.shares)
            return counts.value(self.rate.excess(self.error_bound)) < 0
        p_values = np.max([self.rate.p_values(part, self.error_bound) for part in parts], axis=0)
        levels = beta * self._weights(len(p_values))
        return rate_tests.with_fallback(levels, lambda index, level: p_values[index] <= level)

    def _weights(self, count: int) -> np.ndarray:
        """Divides 1 among the rules. It reads the bound alone, and nothing of the release."""
        if self.kind == "class_risk":  # It can only rise, so the first failure ends the search.
            return np.eye(1, count)[0]
        if self.kind == "set_coverage":  # Noise in the far, empty bins must not end the search.
            return np.bincount(np.searchsorted(EDGES, _SET_STARTS), [0.2, 0.8], count)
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
        level = beta * self._weights(len(stddev)).max()
        return rate_tests.units_needed(self.error_bound, level, float(np.median(stddev)))

    def described(self, classes: Sequence[str]) -> str:
        name = "" if self.index is None else f" for {classes[self.index]!r}"
        return f"a {self.kind.replace('_', ' ')} of {self.bound:g}{name}"


Certified = dict[Claim, np.ndarray]


class Certifier:
    """The test of a target's claims on one release: in every subgroup, or on all records.

    The subgroup `other` is left out where the noise hides it, as an empty one would pass no test.
    That choice reads the release, so `other` keeps a share of β to itself either way.
    """

    def __init__(
        self, release: LeadRelease, claims: Sequence[Claim], target: Target, rivals: int = 1
    ) -> None:
        self._release, self._claims, self._confidence = release, claims, target.confidence
        self._beta = (1 - target.confidence) / rivals / max(len(claims), 1)
        self._subgroups: Sequence[dict[str, str] | None] = [None]
        if claims and target.certify_by and (division := release.subgroups):
            other = release.layouts[self._claims[0].layout][-1]
            is_seen = other.value(everybody(other)) > _least_seen(other)
            names = division.names if is_seen else division.names[:-1]
            self._subgroups = [{"column": division.column, "value": name} for name in names]

    def certify(self) -> Certified:
        """Returns, for each of the target's claims, the marks of the rules that it holds for.

        Raises:
            UnmetError: A claim holds for none.
        """
        certified = {claim: self._certified(claim) for claim in self._claims}
        if failed := [claim for claim in self._claims if not certified[claim].any()]:
            more = f" {len(failed) - 1} more of the targets fail too." if failed[1:] else ""
            raise Uncertified(lambda: self._why_not(failed[0]) + more)
        return certified

    def certificates(self) -> list[dict[str, Any]]:
        """Returns what a certified rule promises."""
        names: dict[int | None, str] = dict(enumerate(self._release.classes))
        return [
            certificate(claim.kind, claim.bound, names.get(claim.index), subgroup)
            for claim in self._claims
            for subgroup in self._subgroups
        ]

    def _certified(self, claim: Claim) -> np.ndarray:
        parts, betas = self._parts(claim)
        named = max(len(self._release.layouts[claim.layout]) - 1, 1)
        passed = claim.certified(parts[:named], betas[0])
        return passed & claim.certified(parts[named:], betas[-1]) if parts[named:] else passed

    def _why_not(self, claim: Claim) -> str:
        """Names the subgroup that is furthest from passing, and the best bound that passes."""
        parts, betas = self._parts(claim)
        worst = int(np.argmax([claim.rate.p_values(p, claim.error_bound).min() for p in parts]))
        part, subgroup = parts[worst], self._subgroups[worst]
        where = ' in the subgroup "{value}" of {column}'.format(**subgroup) if subgroup else ""
        message = (
            f"At confidence {self._confidence:g}, {claim.described(self._release.classes)} cannot "
            f"be certified{where}. "
        )
        bounds = np.arange(1, 100) / 100
        for bound in bounds[::-1] if claim.kind in FLOORS else bounds:
            if self._certified(dataclasses.replace(claim, bound=float(bound))).any():
                message += f"The best that can is {bound:g}. "
                if (bound > claim.bound) == (claim.kind in FLOORS):
                    message += "It is stricter, and passes because the noise happens to favour it. "
                break
        if claim.shares is not None:
            return (
                message + "That is for the --class_shares. Loosen it, or use --target_class_risk."
            )
        size = max(float(np.max(part.value(claim.rate.units))), 0)
        if claim.layout == "true" and claim.index is not None:
            size = max(part.totals[claim.index, TOTAL], 0)
        needed = claim.units_needed(part.noise, betas[worst])
        cure = "calibrate on more" if size < 2 * needed else "train a better model"
        return message + (
            f"A model without errors would need about {needed:,} such calibration records, and "
            f"there are about {size:,.0f}. Loosen the target, or {cure}."
        )

    def _parts(self, claim: Claim) -> tuple[Sequence[LeadCounts], list[float]]:
        parts = self._release.layouts[claim.layout]
        if self._subgroups == [None]:
            return [self._release.pooled[claim.layout]], [self._beta]
        count = len(self._subgroups)
        return parts[:count], _subgroup_betas(self._beta, len(parts))[:count]


def claims_of(target: Target, classes: Sequence[str], layouts: Collection[str] = ()) -> list[Claim]:
    """Lists a target's claims about the answers, for a release that has these layouts.

    Raises:
        InputError: It names an unknown class.
    """
    steps, is_binary, shares = np.arange(STEPS), len(classes) == 2, _shares(target, classes)
    claims = []
    for k, bound in by_class(target, "target_class_risk", classes).items():
        claims.append(Claim("class_risk", k, bound, "true", share_below(k, steps)))
    for k, bound in by_class(target, "target_precision", classes).items():
        layout, rate = "answer", top_answers(k, steps[:HALF])
        if is_binary:
            layout, rate = "true", binary_answers(k, steps)
        claims.append(Claim("precision", k, bound, layout, rate, shares=shares))
    if (risk := target.target_risk) is None:
        return claims
    is_lopsided = bool(claims) or target.has_stakes
    if not is_binary or ("pooled" in layouts and not is_lopsided):
        rate = top_answers(0, steps[:HALF])
        return [*claims, Claim("risk", None, risk, "pooled", rate)]
    pairs = (steps[: HALF + 1], np.minimum(steps[: HALF + 1], HALF - 1))
    if is_lopsided:  # Each class needs its own threshold, so all pairs on a coarser grid are tried.
        first, second = np.meshgrid(steps[::_PAIR_STRIDE], steps[_PAIR_STRIDE - 1 :: _PAIR_STRIDE])
        is_disjoint = first + second < STEPS
        pairs = (first[is_disjoint], second[is_disjoint])
    return [*claims, Claim("risk", None, risk, "true", binary_rule(*pairs), pairs, shares)]


def set_claims(target: Target, classes: Sequence[str]) -> list[Claim]:
    """Lists the claim about the candidates, if there is one (Angelopoulos et al., 2022).

    At step j, a class is a candidate where its log-odds are above `EDGES[j]`.
    """
    if (bound := target.target_set_coverage) is None:
        return []
    shares = _shares(target, classes) if len(classes) == 2 else None
    counted = set_rate(len(classes), np.arange(HALF))
    return [Claim("set_coverage", None, bound, *counted, shares=shares)]


def set_rate(num_classes: int, steps: Any) -> tuple[str, Rate]:
    """Returns the layout and the rate of the true classes that are no candidates."""
    if num_classes > 2:
        return "set", share_below(0, steps)
    missed = [(1, 0, steps), (1, 1, steps), (1, 2, TOTAL)]
    return "true", Rate(missed, [*above(0, steps), *above(1, steps)])


def allowed_steps(certified: Certified, likeliest: np.ndarray, steps: int) -> np.ndarray:
    """Marks the steps at which each class may be answered, [classes, steps].

    Answering a class rules all others out. Where no claim limits it, it must be the likeliest,
    which it is up to its step in `likeliest`.
    """
    count = len(likeliest)
    allowed, is_limited = np.ones((count, steps), bool), np.zeros(count, bool)
    for claim, passed in certified.items():
        if claim.index is not None:
            answers = (np.arange(count) == claim.index) == (claim.kind == "precision")
            allowed[answers] &= passed[:steps]
            is_limited |= answers
    return allowed & (is_limited[:, None] | (np.arange(steps) <= likeliest[:, None]))


def require_any(has_rule: bool | np.bool_) -> None:
    """Raises `UnmetError` unless some rule meets all the claims."""
    if not has_rule:
        raise UnmetError(
            "Each target can be certified, but no one rule meets them all. Loosen one, or leave "
            "it out."
        )


def top_answers(k: int, steps: Any) -> Rate:
    """The answers `k` in the `answer` layout; all answers, for 0 in the `pooled` one."""
    return Rate([(1, 2 * k, steps)], [(1, 2 * k + 1, steps)])


def binary_answers(k: int, steps: Any) -> Rate:
    """The answers `k` of two classes, in the `true` layout. A label outside both is wrong."""
    mirrored = STEPS - 1 - steps
    outside: list[Term] = above(2, mirrored) if k else [(1, 2, steps)]
    return Rate([(1, 1 - k, steps), *outside], above(k, mirrored))


def binary_rule(first: Any, second: Any) -> Rate:
    """All answers of two classes, at these steps."""
    one, other = binary_answers(0, first), binary_answers(1, second)
    return Rate([*one.wrong, *other.wrong], [*one.right, *other.right])


def everybody(counts: LeadCounts) -> list[Term]:
    """All units of a layout."""
    return [(1, row, TOTAL) for row in range(len(counts.totals))]


def _subgroup_betas(beta: float, count: int) -> list[float]:
    """Returns each subgroup's level. The named ones are tested together, and `other` apart."""
    return [beta * (1 - _OTHER_BETA_SHARE)] * (count - 1) + [beta * _OTHER_BETA_SHARE]


def _least_seen(counts: LeadCounts) -> float:
    """Returns the noisy size up to which the subgroup `other` cannot be told from an empty one."""
    return max(_OTHER_FLOOR * float(counts.stddev(everybody(counts))), 0.5)


def require_enough(
    wanted: Sequence[Claim],
    target: Target,
    records: Records,
    chances: np.ndarray,
    schema: Schema,
    noises: Mapping[str, float],
) -> None:
    """Refuses claims that even a model without errors would often fail to certify.

    It reads the exact records. So it speaks to their owner only, and changes nothing.

    Args:
        records: The calibration split.
        chances: How likely each is to be counted.
        noises: The noise multiplier of each layout that will be released.

    Raises:
        InputError: The target names an unknown column.
        UnmetError: With the classes and subgroups that are too small, and the records they need.
    """
    if not wanted:
        return
    assert records.labels is not None
    subgroups = Subgroups.parse(target.certify_by, schema) if target.certify_by else None
    indices = subgroups.indices(records, schema) if subgroups else np.zeros(len(records), int)
    # The last column takes the labels outside the classes.
    sizes = np.zeros((len(subgroups.names) if subgroups else 1, len(schema.classes) + 1))
    np.add.at(sizes, (indices, schema.label_indices(records.labels)), chances)
    beta = (1 - target.confidence) / len(wanted)
    places, betas = [""], [beta]
    if subgroups:
        places = [f' in the subgroup "{name}" of {subgroups.column}' for name in subgroups.names]
        betas = _subgroup_betas(beta, len(places))
        layout = wanted[0].layout
        empty = np.zeros((num_rows(layout, len(schema.classes)), 0))
        floor = _least_seen(LeadCounts(empty, noises[layout]))
        if (others := sizes[-1].sum()) < floor / 2:
            sizes = sizes[:-1]
            if others:
                _LOG.warning(
                    "About %.0f calibration records are in no subgroup of %s. They are too few to "
                    "see through the noise, so such inputs get no certificate.",
                    *(others, subgroups.column),
                )
    lacks = []
    for claim in wanted:
        needs = {b: claim.units_needed(noises[claim.layout], b) for b in set(betas)}
        for place, level, row in zip(places, betas, sizes, strict=False):
            size = row.sum() if claim.index is None else row[claim.index]
            if size < needs[level]:
                what = f"{claim.described(schema.classes)}{place}"
                text = f"{what} needs about {needs[level]:,} and has {size:,.0f}"
                lacks.append((size / needs[level], text))
    if lacks:
        named = [text for _, text in sorted(lacks)[:_MOST_NAMED]]
        named += [f"and {len(lacks) - len(named)} more"] if lacks[len(named) :] else []
        cures = ["raise --calibration_fraction or --epsilon"]
        cures += ["name fewer classes"] if len(wanted) > 2 else []
        cures += ["count people, with --certify_per=person"] * people.counts_rows(target, records)
        if subgroups:
            cures.append("list fewer subgroups in --certify_by, so that the rest count as one")
        raise UnmetError(
            f"There are too few calibration records at confidence {target.confidence:g}, even for "
            f"a model that makes no errors: {'; '.join(named)}. Loosen the target, or "
            f"{', or '.join(cures)}."
        )


def _shares(target: Target, classes: Sequence[str]) -> np.ndarray | None:
    """Of two classes, one declared share fixes the other."""
    is_declared = target.class_shares and len(classes) == 2
    return Stakes.of(target, classes, np.ones(2)).shares if is_declared else None


@dataclasses.dataclass(frozen=True, eq=False)
class Stakes:
    """A target's costs and class shares, by class index.

    Attributes:
        shares: Of the inputs that the model will meet.
        weights: Those over the shares of the calibration records.
        error_costs: Of a wrong answer, by true class.
        reject_cost: Of passing an input to a person.
    """

    shares: np.ndarray
    weights: np.ndarray
    error_costs: np.ndarray
    reject_cost: float

    @classmethod
    def of(cls, target: Target, classes: Sequence[str], seen: np.ndarray) -> "Stakes":
        """Completes the target from `seen`, the classes' shares of the calibration records.

        Raises:
            InputError: It names an unknown class, or its shares do not add up.
        """
        costs, shares = np.ones(len(classes)), np.zeros(len(classes))
        for flag, values in (("error_costs", costs), ("class_shares", shares)):
            for index, value in by_class(target, flag, classes).items():
                values[index] = value
        rest, is_open = 1 - shares.sum(), shares == 0
        if rest <= 0 if is_open.any() else abs(rest) > 0.001:
            raise InputError(
                f"class_shares add up to {shares.sum():g}. Make them add up to 1, or to less if a "
                "class is left out."
            )
        shares[is_open] = rest * seen[is_open] / seen[is_open].sum()
        # No answer costs more than the largest error, so at that price nothing is rejected.
        return cls(shares, shares / seen, costs, target.reject_cost or float(costs.max()))

    @property
    def mean_error_cost(self) -> float:
        """The cost of a wrong answer, where the counts do not tell the true classes apart."""
        return float(self.shares @ self.error_costs)

    def stated(self, target: Target, classes: Sequence[str]) -> dict[str, Any]:
        """Returns a decision's `costs` and `class_shares`."""
        costs = {"errors": self.error_costs.tolist(), "reject": self.reject_cost}
        shares = dict(zip(classes, self.shares.tolist(), strict=True))
        return {
            "costs": costs if target.has_costs else None,
            "class_shares": shares if target.class_shares else None,
        }


def by_class(target: Target, flag: str, classes: Sequence[str]) -> dict[int, float]:
    """Returns the numbers that one of the target's flags gives, by class index.

    Raises:
        InputError: It names an unknown class, or one class twice.
    """
    numbers = target.numbers(flag)
    by_index = dict.fromkeys(range(len(classes)), numbers.pop(None)) if None in numbers else {}
    names = [str(name) for name in numbers]
    indices = class_indices(classes, names).tolist()
    for name, index in zip(names, indices, strict=True):
        if index < 0:
            raise InputError(
                f"{flag} names {name!r}, which is none of the model's classes: "
                f"{', '.join(classes)}. Correct it, or declare it with --classes."
            )
        if indices.count(index) > 1:
            raise InputError(f"{flag} names the class {classes[index]!r} twice. Name it once.")
        by_index[index] = numbers[name]
    return dict(sorted(by_index.items()))
