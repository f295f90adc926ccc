"""The gate, which keeps from being served a model that does not work. It reads noisy counts alone.

It stops a model with no clear skill, one whose certificate the test split contradicts, and one that
is clearly worse than the version that it would replace.
"""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from scipy import special

from tfdpsc.evaluation.measurement import FALSE_ALARM
from tfdpsc.privacy.report_text import FLOORS, sentence
from tfdpsc.selection import claims
from tfdpsc.selection.noisy_counts import EDGES
from tfdpsc.selection.rate_tests import Rate, share_below
from tfdpsc.selection.release import Estimate, Release
from tfdpsc.selection.rules import Decision, RuleIn, RuleOut, rule_of

_LEAST_SKILL = 0.05
_WEAK_SKILL, _VERY_SURELY = 0.1, 3.5  # A skill below this must be so many deviations above 0.
_LEAST_LOSS = 0.02  # Of skill. Two trainings of one model differ by as much.
_SURELY = 2.5  # Standard deviations. A false alarm wastes what a whole cohort has paid.
_SHARES = np.linspace(0, 1, 1001)


@dataclasses.dataclass(frozen=True)
class Verdict:
    """What the gate makes of a model.

    Attributes:
        problems: Why it should not be served, each with what would help.
        skill: From all the held-out units.
        comparison: With the version that it would replace: `against`, and the `served` and the
            `candidate` skill and the `gain`, each as a figure and its 95% interval.
    """

    problems: list[str]
    skill: Estimate
    comparison: dict[str, Any] | None


def judge(
    releases: Sequence[Release], decision: Decision | None, unit: str, incumbent: Mapping[str, Any]
) -> Verdict:
    """Returns the verdict on a model and its rule.

    Args:
        releases: Of the calibration split, and of the test split if there is one.
        unit: `record` or `person`.
        incumbent: The `version` that the model would replace, the `skill` that it once had,
            and the `least_share` of that to accept.
    """
    skills = [release.skill for release in releases if release.skill]

    def pooled(name: str, parts: Sequence[Mapping[str, Any]] = skills) -> Estimate:
        values, stddevs = np.transpose([one[name] for one in parts])
        weights = stddevs**-2
        return Estimate(float(np.average(values, weights=weights)), float(weights.sum() ** -0.5))

    # A file of its own may differ from the other split, which must then not hide its fault.
    useless = [one for one in skills if pooled("candidate", [one]).high < _LEAST_SKILL]
    skill, comparison, problems = pooled("candidate", useless or skills), None, []
    worded = "{:.2f} ({:.2f} to {:.2f})".format(*skill.interval(least=-1))
    needed = max(_LEAST_SKILL, min(_VERY_SURELY * skill.stddev, _WEAK_SKILL))
    if skill.low <= 0 or skill.value < needed:
        cure = "Hold out more records" if skill.high > 0.5 else "Check the label and the inputs"
        problems.append(
            f"The model is not clearly better than a constant answer: by the noisy counts, its "
            f"skill is {worded}, where a constant has 0 and a perfect model 1. {cure}, or "
            "train with more records or a larger --epsilon."
        )
    name = f"version {incumbent['version']}" if incumbent.get("version") else "the model before"
    if compared := [one for one in skills if "gain" in one]:
        compared = min(compared, compared[-1:], key=lambda parts: pooled("gain", parts).high)
        figures = {key: pooled(key, compared) for key in ("served", "candidate", "gain")}
        served, candidate, gain = figures.values()
        intervals = {key: figure.interval(least=-1) for key, figure in figures.items()}
        comparison = {"against": incumbent["version"], **intervals}
        if gain.value < -max(_SURELY * gain.stddev, _LEAST_LOSS):
            problems.append(
                f"The model is clearly worse than {name}: on the same held-out records, its skill "
                f"is {candidate.value:.2f} against {served.value:.2f}. Check the data and the "
                "settings."
            )
    before = incumbent.get("skill")
    if not problems and before and skill.high < before * incumbent["least_share"]:
        # A damaged file makes both versions look bad, so the comparison shows nothing.
        problems.append(
            f"The model is clearly worse than {name} was: its skill is {worded}, where "
            f"that one had {before:.2f} on its own held-out records. Look for a damaged column or "
            "label with `tfdpsc assess`."
        )
    if decision and len(releases) > 1:
        problems += _contradictions(releases[1], decision, unit)
    return Verdict(problems, skill, comparison)


def figures(releases: Sequence[Release], decision: Decision) -> dict[str, Any]:
    """Returns the rule's `figures` and its errors `by_class`, from the last release with them.

    Each is a share and its 95% interval.
    """
    for source, release in reversed(list(zip(("calibration", "test"), releases, strict=False))):
        shares = {kind: _measured(release, decision, kind) for kind in ("coverage", "risk")}
        if all(shares.values()):
            risks = {k: _measured(release, decision, "class_risk", k) for k in release.classes}
            by_class = {name: risk for name, risk in risks.items() if risk}
            return {"source": source, "figures": shares, "by_class": by_class}
    return {"source": "calibration", "figures": {}, "by_class": {}}


def _contradictions(test: Release, decision: Decision, unit: str) -> Iterator[str]:
    promises = [one for one in decision.certificates if one.get("shares") != "declared"]
    for promise in promises:
        kind, miss = promise["kind"], 2 * FALSE_ALARM / len(promises)  # One end is tested.
        errors = _measured(test, decision, kind, promise["class"], promise["subgroup"], miss)
        if errors and errors[1] > (1 - promise["bound"] if kind in FLOORS else promise["bound"]):
            yield (
                f"The test split contradicts a certificate. It says: {sentence(promise, unit)} The "
                f"noisy counts show {1 - errors[0] if kind in FLOORS else errors[0]:.1%}. "
                "Calibrate on records like those of the test split, with --calibration_data."
            )


def _measured(
    release: Release,
    decision: Decision,
    kind: str,
    name: str | None = None,
    subgroup: Mapping[str, str] | None = None,
    miss: float = 0.05,
) -> list[float] | None:
    """Returns the `coverage`, or the errors that a certificate bounds, if they were counted."""
    if kind != "set_coverage" and rule_of(decision).READS_SCORE:
        if name is not None or (tally := release.counts.get(decision.score)) is None:
            return None
        at = np.searchsorted(tally.thresholds, decision.threshold, "right") - 1
        accepted, noise = tally.wrong + tally.right, tally.stddev[at]
        if kind == "risk":
            noise = noise * np.hypot(_SHARES, 1 - _SHARES)
            return _wilson(tally.wrong[at], accepted[at], noise, miss)
        return _wilson(accepted[at], accepted[-1], 2**0.5 * noise * np.hypot(_SHARES, 1), miss)
    rate = _rate(decision, kind, release.classes.index(name) if name else 0, len(release.classes))
    if rate is None or rate.layout not in release.layouts:
        return None
    counts = release.pooled[rate.layout]
    if subgroup:
        if not release.subgroups or dataclasses.asdict(release.subgroups) != decision.subgroups:
            return None
        counts = release.layouts[rate.layout][release.subgroups.names.index(subgroup["value"])]
    if kind == "coverage":
        rejected = [*counts.everybody, *((-w, row, at) for w, row, at in rate.units)]
        rate = Rate(rate.layout, rate.units, rejected)
    noise = counts.stddev(rate.excess(_SHARES))
    return _wilson(counts.value(rate.wrong), counts.value(rate.units), noise, miss)


def _wilson(events: float, units: float, noise: np.ndarray, miss: float) -> list[float]:
    """Returns the share of events, and its interval widened by the noise on both counts.

    `noise` is the standard deviation of events − share · units, for each of `_SHARES`.
    """
    units = max(units, 1.0)
    events = min(max(events, 0.0), units)
    stddev = np.sqrt(units * _SHARES * (1 - _SHARES) + noise**2)
    reach = -special.ndtri(miss / 2) * stddev + max(0.5, units * _SHARES[1])
    fits = _SHARES[np.abs(events - _SHARES * units) <= reach]
    return [round(float(x), 3) for x in (events / units, fits[0], fits[-1])]


def _rate(decision: Decision, kind: str, index: int, count: int) -> Rate | None:
    """Returns the sum of counts that such a certificate was tested on."""
    if kind == "set_coverage":
        return claims.set_rate(count, np.searchsorted(EDGES, decision.set_threshold or 0.0))
    thresholds = np.array(decision.class_thresholds or ())
    if decision.rule == RuleOut.NAME and kind == "class_risk":
        return share_below(index, np.searchsorted(EDGES, thresholds[index]))
    if decision.rule != RuleIn.NAME:
        return None
    steps = np.searchsorted(EDGES, -thresholds)
    if kind == "class_risk":
        return share_below(index, steps[1 - index]) if count == 2 else None
    if kind == "precision":
        return (claims.binary_answers if count == 2 else claims.top_answers)(index, steps[index])
    if count == 2:
        return claims.binary_rule(*steps)
    return claims.top_answers(0, steps[0], "pooled") if len(set(steps)) == 1 else None
