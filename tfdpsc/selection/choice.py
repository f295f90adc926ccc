"""The operating points that a release offers, and the choice of a rule that may be one of them.

Whoever sees several certified rules and picks one has made a search. So the options are a public
ladder of bounds, and each rung is tested at an equal part of 1 − confidence. All of their
certificates hold together, whichever is picked. The target that the release was made for was set
before anything was seen, so it keeps the whole level.
"""

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

from tfdpsc.errors import InputError, UnmetError
from tfdpsc.selection import rules
from tfdpsc.selection.claims import by_class
from tfdpsc.selection.release import Release
from tfdpsc.selection.rules import Decision
from tfdpsc.selection.settings import RULE_FLAGS, Target

LADDER = (0.01, 0.02, 0.05, 0.1, 0.15, 0.2, 0.3)
_COVERAGES = (0.5, 0.8, 1.0)
_LEAST_COVERAGE = 0.05
_FEWEST_ROWS = 2


def choose(release: Release, target: Target, names: Sequence[str]) -> Decision:
    """Returns the option that the target selects or, if it is none, what `rules.choose` does."""
    if _is_on_ladder(release, target):
        with contextlib.suppress(UnmetError):
            return _rung(release, target, names)
    return rules.choose(release, target, names)


def offered(release: Release, target: Target, names: Sequence[str]) -> list[dict[str, Any]]:
    """Returns summary.json's `options`, from the fewest answers to the most. All are free.

    They keep the target's confidence, subgroups and class shares. Where too few certify anything,
    some coverages are added, which promise nothing.
    """
    if release.leads is None:
        return []
    cleared = {name: getattr(Target(), name) for name in (*RULE_FLAGS, "target_set_coverage")}
    flag = _ladder_flag(release)
    rows: list[dict[str, Any]] = []
    for bound in LADDER:
        value: Any = bound if flag == "target_risk" else (str(bound),)
        # With more than two classes, declared shares rule a risk out.
        with contextlib.suppress(UnmetError, InputError):
            rung = dataclasses.replace(target, **{**cleared, flag: value})
            if _is_on_ladder(release, rung) and not (rows and rows[-1]["coverage"] == 1):
                rows.append(_row(_rung(release, rung, names), flag, bound))
    rows = [row for row in rows if row["coverage"] >= _LEAST_COVERAGE]
    if len(rows) < _FEWEST_ROWS and not (target.certify_by or target.class_shares):
        for coverage in _COVERAGES:
            decision = rules.choose(release, Target(target_coverage=coverage), names)
            rows.append(_row(decision, "target_coverage", coverage))
    return sorted(rows, key=lambda row: row["coverage"])


def _ladder_flag(release: Release) -> str:
    has_classes = release.covers(Target(target_class_risk=("0.5",)))
    return "target_class_risk" if has_classes else "target_risk"


def _is_on_ladder(release: Release, target: Target) -> bool:
    """Whether all that the target certifies is the ladder's flag, with the ladder's bounds."""
    flag = _ladder_flag(release)
    if release.leads is None or [*target.bounds] != [flag] or target.bounds == release.made_for:
        return False
    if flag == "target_risk":
        return target.target_risk in LADDER
    bounds = by_class(target, flag, release.classes).values()
    return len(bounds) == len(release.classes) and set(bounds) <= set(LADDER)


def _rung(release: Release, target: Target, names: Sequence[str]) -> Decision:
    return rules.choose(release, target, names[:1], rivals=len(LADDER))


def _row(decision: Decision, flag: str, value: float) -> dict[str, Any]:
    return {
        "flags": f"--{flag}={value:g}",
        "certified": bool(decision.certificates),
        "coverage": decision.estimated_coverage,
        "referrals_per_1000": round(1000 * (1 - decision.estimated_coverage)),
        "risk": 1 - decision.estimated_accuracy,
        "class_errors": decision.estimated_class_errors,
    }
