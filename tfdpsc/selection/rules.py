"""Decision rules: from a method's logits and score to an answer or a rejection.

A rule is one class. It says which targets it serves and which counts it needs, chooses its
thresholds from the noisy release, and builds the graph that the export, its validator,
`Classifier.predict` and the reports all run. A new rule is a subclass of `Rule` in `RULES`.

Under every rule, an input is accepted exactly if its final score is at most the threshold.
"""

from __future__ import annotations

import abc
import dataclasses
import importlib
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from tfdpsc import upgrade
from tfdpsc.data.records import Records
from tfdpsc.data.schema import Schema
from tfdpsc.errors import UnmetError
from tfdpsc.privacy.certificates import certificate
from tfdpsc.selection import candidates, claims, recalibration, threshold
from tfdpsc.selection.claims import HALF, Certified
from tfdpsc.selection.lead_counts import EDGES, STEPS, TOTAL, LeadCounts, merged
from tfdpsc.selection.noisy_counts import rising
from tfdpsc.selection.rate_tests import Rate
from tfdpsc.selection.settings import Target


class _LateTensorFlow:
    """TensorFlow, loaded when the first graph is built. A rule is read and chosen without it."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("tensorflow"), name)


if TYPE_CHECKING:
    import tensorflow as tf

    from tfdpsc.selection.release import Release
else:
    tf = _LateTensorFlow()

# With a threshold for each class, the score is a logistic function of how far an input misses it.
_LEAD_THRESHOLD = 0.5
_LEAST_SLOPE = 0.01
_SHARE_OF_LEADS = 0.85  # Of a release, for a rule that is chosen from them.


@dataclasses.dataclass(frozen=True)
class Decision:
    """A chosen rule as it is stored, with what the release says of it: a report's `selection`.

    Attributes:
        score: The name of the score, one of `candidates.offered`.
        confidence: The least chance that all the certificates hold together.
        estimated_accuracy: On accepted rows.
        accuracy_stddev: The noise in that estimate.
        certificates: What is promised, each as `certificates.certificate` makes it.
        rule: The `NAME` of one of `RULES`. `class_thresholds` and `recalibration` are its fields.
        subgroups: The fields of the `Subgroups` that the certificates name.
    """

    method: str
    score: str
    threshold: float
    target_coverage: float | None
    target_risk: float | None
    confidence: float | None
    estimated_coverage: float
    estimated_accuracy: float
    accuracy_stddev: float
    certificates: list[dict[str, Any]]
    rule: str = "threshold"
    class_thresholds: list[float] | None = None
    recalibration: list[float] | None = None
    subgroups: dict[str, Any] | None = None

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> Decision:
        return cls(**upgrade.decision(stored))


@dataclasses.dataclass(frozen=True)
class Rule(abc.ABC):
    """A way to decide on each row alone. The class chooses a rule, and an instance applies it.

    Attributes:
        NAME: Stands for the class in a `Decision`.
        READS_SCORE: Whether it answers the likeliest class where the method's own score is low.
        KNOWS_COVERAGE: Whether its estimated coverage is exact but for noise and sampling.
        threshold: The largest score that is accepted.
        recalibration: For two classes, the slope and the intercept that correct the log-odds of
            the second. It changes the probabilities, and no decision.
        class_thresholds: Each class's threshold on its lead, if the rule has those.
    """

    NAME: ClassVar[str]
    READS_SCORE: ClassVar[bool] = False
    KNOWS_COVERAGE: ClassVar[bool] = True

    threshold: float
    recalibration: Sequence[float] | None = None
    class_thresholds: Sequence[float] | None = None

    @classmethod
    @abc.abstractmethod
    def serves(cls, target: Target, num_classes: int) -> bool:
        """Whether this is the rule for the target."""

    @classmethod
    @abc.abstractmethod
    def layouts(cls, target: Target, num_classes: int) -> list[str]:
        """Names the layouts of `lead_counts` that the rule is chosen from."""

    @classmethod
    @abc.abstractmethod
    def shares(cls, target: Target, num_classes: int) -> dict[str, float]:
        """Returns each layout's share of a new release."""

    @classmethod
    @abc.abstractmethod
    def require_enough(
        cls, target: Target, records: Records, schema: Schema, nominal_rows: float, noise: float
    ) -> None:
        """Refuses, before any spend, a target for which there are too few calibration `records`.

        `noise` is the noise multiplier of the whole release.
        """

    @classmethod
    @abc.abstractmethod
    def choose(cls, release: Release, target: Target, names: Sequence[str]) -> Decision:
        """Returns the best rule of this class that meets the target, or raises `UnmetError`."""

    def decide(self, logits: tf.Tensor, score: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns `prediction`, `accepted`, `score` and `probabilities`.

        Args:
            logits: [rows, classes]. A row of NaN marks a broken input, which gets even odds.
            score: The method's own, [rows]. That of a broken input is past the method's bound.
        """
        is_valid = tf.reduce_all(tf.math.is_finite(logits), axis=1)
        logits = tf.where(is_valid[:, None], logits, 0.0)
        answer, score = self._answer(logits, score, is_valid)
        if self.recalibration:
            corrected = self._corrected(logits[:, 1] - logits[:, 0], *self.recalibration)
            corrected = tf.where(is_valid, tf.clip_by_value(corrected, -1e30, 1e30), 0.0)
            logits = tf.stack([tf.zeros_like(corrected), corrected], axis=1)
        accepted = accepts(score, self.threshold)
        return {
            "prediction": tf.where(accepted, answer, tf.constant(-1, tf.int64)),
            "accepted": accepted,
            "score": score,
            "probabilities": tf.nn.softmax(logits),
        }

    def apply(self, logits: np.ndarray, score: np.ndarray) -> dict[str, np.ndarray]:
        """Runs `decide` on arrays."""
        with tf.device("CPU"):
            outputs = self.decide(tf.constant(logits, tf.float32), tf.constant(score, tf.float32))
        return {name: values.numpy() for name, values in outputs.items()}

    @abc.abstractmethod
    def _answer(
        self, logits: tf.Tensor, score: tf.Tensor, is_valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the class that each row gets if it is accepted, and its final score."""

    def _corrected(self, log_odds: tf.Tensor, slope: float, intercept: float) -> tf.Tensor:
        return slope * log_odds + intercept


class SingleThreshold(Rule):
    """The rule that answers the likeliest class where the method's score is low enough."""

    NAME = "threshold"
    READS_SCORE = True

    @classmethod
    def serves(cls, target: Target, num_classes: int) -> bool:
        return not target.is_by_class

    @classmethod
    def layouts(cls, target: Target, num_classes: int) -> list[str]:
        return []

    @classmethod
    def shares(cls, target: Target, num_classes: int) -> dict[str, float]:
        """Two classes get their leads anyway, to recalibrate, and to make a later target free."""
        # Noise hardly moves a coverage, and it narrows what a risk can certify.
        return {"true": 0.15 if target.certifies else 0.3} if num_classes == 2 else {}

    @classmethod
    def require_enough(
        cls, target: Target, records: Records, schema: Schema, nominal_rows: float, noise: float
    ) -> None:
        threshold.require_enough_rows(target, nominal_rows, noise)

    @classmethod
    def choose(cls, release: Release, target: Target, names: Sequence[str]) -> Decision:
        if (risk := target.target_risk) is None:
            name, index = threshold.for_coverage(release.counts, names, target.coverage or 1.0)
        else:
            name, index = threshold.for_risk(release.counts, names, target, release.nominal_rows)
        counts = release.counts[name]
        accepted = max(float(counts.accepted[index]), 1.0)
        return Decision(
            method=candidates.method_of(name),
            score=name,
            threshold=float(counts.thresholds[index]),
            target_coverage=target.coverage,
            target_risk=risk,
            confidence=None if risk is None else target.confidence,
            estimated_coverage=float(counts.coverage[index]),
            estimated_accuracy=1 - float(counts.errors[index]) / accepted,
            accuracy_stddev=float(counts.stddev[index]) / accepted,
            certificates=[] if risk is None else [certificate("risk", risk)],
        )

    def _answer(
        self, logits: tf.Tensor, score: tf.Tensor, is_valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.argmax(tf.nn.softmax(logits), axis=1), score

    def _corrected(self, log_odds: tf.Tensor, slope: float, intercept: float) -> tf.Tensor:
        """Stops short of even odds, so that the answer stays the likeliest class."""
        wanted, limit = super()._corrected(log_odds, slope, intercept), _LEAST_SLOPE * log_odds
        return tf.where(log_odds > 0, tf.maximum(wanted, limit), tf.minimum(wanted, limit))


class _Thresholds(NamedTuple):
    """Each class's threshold, their coverage, and their wrong answers as a sum of `counts`."""

    values: np.ndarray
    coverage: float
    counts: LeadCounts
    rate: Rate


class ClassThresholds(Rule):
    """A rule with a threshold on each class's lead, which is its logit less the largest other."""

    @classmethod
    def shares(cls, target: Target, num_classes: int) -> dict[str, float]:
        weights = cls._weights(target, num_classes)
        return {name: _SHARE_OF_LEADS * w / sum(weights.values()) for name, w in weights.items()}

    @classmethod
    def require_enough(
        cls, target: Target, records: Records, schema: Schema, nominal_rows: float, noise: float
    ) -> None:
        shares = cls.shares(target, len(schema.classes))
        noises = {layout: noise / share**0.5 for layout, share in shares.items()}
        claims.require_enough(target, records, schema, noises)

    @classmethod
    def choose(cls, release: Release, target: Target, names: Sequence[str]) -> Decision:
        leads, score = release.leads, next(iter(release.counts))
        assert leads is not None
        certifier = claims.Certifier(leads, target)
        pooled = {layout: merged(parts) for layout, parts in leads.layouts.items()}
        values, coverage, counts, rate = cls._best(certifier.certify(), len(leads.classes), pooled)
        size = max(coverage * counts.value(claims.everybody(counts)), 1.0)
        subgroups = leads.subgroups if target.certify_by else None
        return Decision(
            method=candidates.method_of(score),
            score=score,
            threshold=_LEAD_THRESHOLD,
            target_coverage=None,
            target_risk=target.target_risk,
            confidence=target.confidence,
            estimated_coverage=coverage,
            estimated_accuracy=float(np.clip(1 - counts.value(rate.wrong) / size, 0, 1)),
            accuracy_stddev=float(counts.stddev(rate.wrong) / size),
            certificates=certifier.certificates(),
            rule=cls.NAME,
            class_thresholds=values.tolist(),
            subgroups=dataclasses.asdict(subgroups) if subgroups else None,
        )

    @classmethod
    @abc.abstractmethod
    def _weights(cls, target: Target, num_classes: int) -> dict[str, float]:
        """Weighs the layouts of a new release against each other."""

    @classmethod
    @abc.abstractmethod
    def _best(cls, certified: Certified, count: int, pooled: dict[str, LeadCounts]) -> _Thresholds:
        """Returns the certified thresholds for `count` classes that answer most."""

    def _excess(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns each lead less its threshold. In float64 its sign is the one that was counted."""
        first, second = tf.split(tf.math.top_k(logits, 2).values, 2, axis=1)
        leads = logits - tf.where(logits == first, second, first)
        return tf.cast(leads, tf.float64) - tf.constant(self.class_thresholds, tf.float64)

    def _score(self, miss: tf.Tensor, is_valid: tf.Tensor) -> tf.Tensor:
        """Returns a score from 0 to 1 that is accepted exactly where `miss` is negative."""
        score, half = tf.cast(tf.sigmoid(miss), tf.float32), np.float32(_LEAD_THRESHOLD)
        score = tf.where(miss < 0, score, tf.maximum(score, np.nextafter(half, np.float32(1))))
        return tf.where(is_valid, score, 2.0)


class RuleOut(ClassThresholds):
    """Label-conditional sets (Sadinle, Lei and Wasserman, 2019), for class risks alone.

    It rules a class out where its lead is below its threshold, and rejects if several are left.
    It answers the class that is left or, where none is, the likeliest.
    """

    NAME = "rule_out"
    KNOWS_COVERAGE = False

    @classmethod
    def serves(cls, target: Target, num_classes: int) -> bool:
        has_others = bool(target.target_precision or target.target_risk)
        return num_classes > 2 and bool(target.target_class_risk) and not has_others

    @classmethod
    def layouts(cls, target: Target, num_classes: int) -> list[str]:
        return ["true", "rival"]

    @classmethod
    def _weights(cls, target: Target, num_classes: int) -> dict[str, float]:
        return {"true": 1, "rival": 0.1}

    @classmethod
    def _best(cls, certified: Certified, count: int, pooled: dict[str, LeadCounts]) -> _Thresholds:
        steps, rival = np.full(count, HALF - 1), pooled["rival"]
        for claim, passed in certified.items():
            steps[claim.index] = passed.sum() - 1
        # Both estimates are rough: a third class may be left too, and not every miss is answered.
        ruled_out = rival.value([(1, k, step) for k, step in enumerate(steps)])
        coverage = float(np.clip(ruled_out / max(rival.value(claims.everybody(rival)), 1), 0, 1))
        missed = Rate([(1, k, min(step, HALF)) for k, step in enumerate(steps)], [])
        return _Thresholds(EDGES[steps], coverage, pooled["true"], missed)

    def _answer(
        self, logits: tf.Tensor, score: tf.Tensor, is_valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        excess = self._excess(logits)
        largest = tf.math.top_k(excess, 2).values
        answer = tf.where(largest[:, 0] > 0, tf.argmax(excess, axis=1), tf.argmax(logits, axis=1))
        return answer, self._score(largest[:, 1], is_valid)


class RuleIn(ClassThresholds):
    """The rule that answers a class where its lead is above its threshold.

    No two thresholds have a negative sum, so at most one class passes. With two classes these are
    a clinic's rule-in and rule-out thresholds.
    """

    NAME = "rule_in"

    @classmethod
    def serves(cls, target: Target, num_classes: int) -> bool:
        return target.is_by_class

    @classmethod
    def layouts(cls, target: Target, num_classes: int) -> list[str]:
        asked = {
            "true": target.target_class_risk,
            "answer": target.target_precision,
            "pooled": target.target_risk,
        }
        return ["true"] if num_classes == 2 else [name for name in asked if asked[name]]

    @classmethod
    def _weights(cls, target: Target, num_classes: int) -> dict[str, float]:
        if num_classes == 2 and not (target.target_class_risk or target.target_precision):
            return {"pooled": 1, "true": 0.4}  # A risk from `true` would add up three rows' noise.
        return dict.fromkeys(cls.layouts(target, num_classes), 1)

    @classmethod
    def _best(cls, certified: Certified, count: int, pooled: dict[str, LeadCounts]) -> _Thresholds:
        """Answers the likeliest class. An overall risk needs one threshold for them all."""
        if count == 2 and next(iter(certified)).layout == "true":
            return cls._best_pair(certified, pooled["true"])
        allowed = claims.allowed_steps(certified, count, HALF)
        risks = [passed for claim, passed in certified.items() if claim.kind == "risk"]
        if risks:
            allowed[:] = allowed.all(axis=0) & risks[0]
        _require_any(allowed.any(axis=1).all())
        steps = HALF - 1 - allowed[:, ::-1].argmax(axis=1)
        counts = pooled["pooled" if risks else "answer"]
        each = [claims.top_answers(k, steps[k]) for k in range(len(counts.totals) // 2)]
        rate = Rate([t for one in each for t in one.wrong], [t for one in each for t in one.right])
        coverage = counts.value(rate.units) / max(counts.value(claims.everybody(counts)), 1)
        return _Thresholds(-EDGES[steps], float(np.clip(coverage, 0, 1)), counts, rate)

    @classmethod
    def _best_pair(cls, certified: Certified, counts: LeadCounts) -> _Thresholds:
        """Takes the most coverage and, among rules that answer everything, the best mean recall."""
        allowed, steps = claims.allowed_steps(certified, 2, STEPS), np.arange(STEPS)
        is_pair = np.outer(*allowed) & (steps[:, None] + steps < STEPS)
        for claim, passed in certified.items():
            if claim.pairs:
                has_low_risk = np.zeros_like(is_pair)
                has_low_risk[claim.pairs] = passed
                is_pair &= has_low_risk
        _require_any(is_pair.any())
        pairs = np.nonzero(is_pair)
        coverage, recall = np.zeros((2, len(pairs[0])))
        size = max(counts.value(claims.everybody(counts)), 1)
        for k in range(2):
            answers, cases = claims.binary_answers(k, steps), max(counts.totals[k, TOTAL], 1)
            coverage += rising(counts.value(answers.units))[pairs[k]] / size
            recall += rising(counts.value(answers.right))[pairs[k]] / cases
        gaps = STEPS - 1 - pairs[0] - pairs[1]
        merit = coverage - 1e-9 * gaps if gaps.all() else np.where(gaps, -1, recall)
        best = int(np.argmax(merit))
        chosen = [pairs[0][best], pairs[1][best]]
        share = min(float(coverage[best]), 1.0) if gaps[best] else 1.0
        return _Thresholds(-EDGES[chosen], share, counts, claims.binary_rule(*chosen))

    def _answer(
        self, logits: tf.Tensor, score: tf.Tensor, is_valid: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        excess = self._excess(logits)
        return tf.argmax(excess, axis=1), self._score(-tf.reduce_max(excess, axis=1), is_valid)


# A target gets the first that serves it.
RULES: tuple[type[Rule], ...] = (SingleThreshold, RuleOut, RuleIn)


def rule_for(target: Target, num_classes: int) -> type[Rule]:
    """Returns the class of rule that meets a target."""
    return next(rule for rule in RULES if rule.serves(target, num_classes))


def rule_of(decision: Decision) -> Rule:
    """Returns the rule that a stored decision describes."""
    rule = {rule.NAME: rule for rule in RULES}[decision.rule]
    return rule(decision.threshold, decision.recalibration, decision.class_thresholds)


def choose(release: Release, target: Target, names: Sequence[str]) -> Decision:
    """Chooses the rule that meets the target, and recalibrates two classes. It costs no privacy.

    Args:
        names: The scores that may be used, as `candidates.eligible` lists them.

    Raises:
        UnmetError: No rule meets the target. The message says what would.
    """
    if not release.covers(target):
        raise UnmetError(
            "An interrupted command had already made this calibration release, for another "
            "target. Run the command again to pay for one that covers this target."
        )
    decision = rule_for(target, release.num_classes).choose(release, target, names)
    scores = list(release.counts)
    has_same_logits = candidates.logits_of(decision.score, scores) == scores[0]
    if release.leads and release.num_classes == 2 and has_same_logits:
        correction = recalibration.fit(merged(release.leads.layouts["true"]))
        return dataclasses.replace(decision, recalibration=correction)
    return decision


def accepts(score: tf.Tensor, threshold: float) -> tf.Tensor:
    """Whether each score is at most the threshold, compared in float32 as when served."""
    return score <= tf.constant(threshold, tf.float32)


def _require_any(has_rule: bool | np.bool_) -> None:
    if not has_rule:
        raise UnmetError(
            "Each target can be certified, but no one rule meets them all. Loosen one, or leave "
            "it out."
        )
