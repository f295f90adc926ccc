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
import itertools
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np
from scipy import special

from tfdpsc import upgrade
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.report_text import certificate
from tfdpsc.selection import claims, noisy_counts, rate_tests, recalibration
from tfdpsc.selection.claims import HALF, Certified, Stakes
from tfdpsc.selection.noisy_counts import EDGES, STEPS, TOTAL, LeadCounts, NoisyCounts, rising
from tfdpsc.selection.rate_tests import Rate, Uncertified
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
_SHARE_OF_LEADS = 0.85  # Of a release, for a rule that is chosen from them.
_SHARE_OF_SETS = 0.8  # Where candidates are asked for. Beside another certificate they get half.
_SHARE_OF_LATER_SETS = 0.04
_CLEAR_WIN = 2.0  # Standard deviations.
_CONFLICT = "Each target can be certified, but no one rule meets them all. Loosen one."
Fields = dict[str, Any]  # Some of a `Decision`'s.
# Each class's threshold, their coverage, and their wrong answers.
_Thresholds = tuple[np.ndarray, float, Rate]


@dataclasses.dataclass(frozen=True)
class Decision:
    """A chosen rule as it is stored, with what the release says of it: a report's `selection`.

    Attributes:
        score: The name of the score, one of `settings.scores_of`.
        confidence: The least chance that all the certificates hold together.
        estimated_accuracy: On accepted rows.
        accuracy_stddev: The noise in that estimate.
        certificates: What is promised, each as `report_text.certificate` makes it.
        rule: The `NAME` of one of `RULES`. The fields that `Rule` has too are described there.
        subgroups: The fields of the `Subgroups` that the certificates name.
        estimated_class_errors: By true class, the share that gets a wrong answer, if it is known.
        rows_per_person: If all this is said of rows, the most that count for one person.
        class_shares: By name, if all this is said of other shares than the calibration data's.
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
    estimated_class_errors: dict[str, float] | None = None
    rows_per_person: int | None = None
    class_shares: dict[str, float] | None = None
    costs: dict[str, Any] | None = None
    crosses_even_odds: bool = False
    temperature: float | None = None
    logit_offsets: list[float] | None = None
    set_threshold: float | None = None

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
            the second.
        class_thresholds: Each class's threshold on its lead, if the rule has those.
        costs: Of `errors`, a list by true class, and to `reject`, if the rule was chosen by them.
        crosses_even_odds: Whether `recalibration` may make another class the likeliest, even where
            the rule answers the model's likeliest.
        temperature: For more classes, it divides the logits. Then `logit_offsets` are added.
        set_threshold: The log-odds above which a class is among the `candidates`.
    """

    NAME: ClassVar[str]
    READS_SCORE: ClassVar[bool] = False
    KNOWS_COVERAGE: ClassVar[bool] = True

    threshold: float
    recalibration: Sequence[float] | None = None
    class_thresholds: Sequence[float] | None = None
    costs: Mapping[str, Any] | None = None
    crosses_even_odds: bool = False
    temperature: float | None = None
    logit_offsets: Sequence[float] | None = None
    set_threshold: float | None = None

    @classmethod
    @abc.abstractmethod
    def serves(cls, target: Target, num_classes: int) -> bool:
        """Whether this is the rule for the target."""

    @classmethod
    def layouts(cls, target: Target, num_classes: int) -> dict[str, float]:
        """Returns the layouts of leads that the rule is chosen from, with their shares."""
        return {}

    @classmethod
    @abc.abstractmethod
    def choose(cls, release: Release, target: Target, names: Sequence[str], rivals: int) -> Fields:
        """Returns the best rule of this class for the target, or raises `UnmetError`."""

    @property
    def answers_likeliest(self) -> bool:
        """Whether every answer has the highest of the served probabilities."""
        return self.READS_SCORE and not self.crosses_even_odds

    def decide(self, logits: tf.Tensor, score: tf.Tensor) -> dict[str, tf.Tensor]:
        """Returns `prediction`, `accepted`, `score`, `probabilities` and perhaps `candidates`.

        Args:
            logits: [rows, classes]. A row of NaN marks a broken input, which gets even odds.
            score: The method's own, [rows]. That of a broken input is past the method's bound.
        """
        is_valid = tf.reduce_all(tf.math.is_finite(logits), axis=1)
        logits = tf.where(is_valid[:, None], logits, 0.0)
        answer, score = self._answer(logits, score)
        score = score if self.READS_SCORE else tf.where(is_valid, score, 2.0)
        accepted = accepts(score, self.threshold)
        outputs = {
            "prediction": tf.where(accepted, answer, tf.constant(-1, tf.int64)),
            "accepted": accepted,
            "score": score,
            "probabilities": tf.nn.softmax(tf.where(is_valid[:, None], self._scaled(logits), 0.0)),
        }
        if self.set_threshold is not None:
            # In float64, as they were counted. More candidates never break their certificate.
            chances = tf.nn.softmax(tf.cast(logits, tf.float64))
            is_listed = chances > special.expit(self.set_threshold)
            is_listed |= logits == tf.reduce_max(logits, axis=1, keepdims=True)
            is_answer = tf.one_hot(outputs["prediction"], tf.shape(logits)[1]) > 0
            outputs["candidates"] = is_listed | is_answer
        return outputs

    def apply(self, logits: np.ndarray, score: np.ndarray) -> dict[str, np.ndarray]:
        """Runs `decide` on arrays."""
        logits, score = np.asarray(logits, np.float32), np.asarray(score, np.float32)
        outputs: dict[str, np.ndarray] = {}
        for rows in noisy_counts.blocks(*logits.shape):
            with tf.device("CPU"):
                decided = tf.nest.map_structure(np.asarray, self.decide(logits[rows], score[rows]))
            for name, values in decided.items():
                whole = np.empty_like(values, shape=(len(logits), *values.shape[1:]))
                outputs.setdefault(name, whole)[rows] = values
        return outputs

    @abc.abstractmethod
    def _answer(self, logits: tf.Tensor, score: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Returns the class that each row gets if it is accepted, and its final score."""

    def _scaled(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns the logits of the served probabilities."""
        if self.recalibration:
            (slope, intercept), log_odds = self.recalibration, logits[:, 1] - logits[:, 0]
            wanted, limit = slope * log_odds + intercept, recalibration.LEAST_SLOPE * log_odds
            if self.answers_likeliest:
                higher, lower = tf.maximum(wanted, limit), tf.minimum(wanted, limit)
                wanted = tf.where(log_odds > 0, higher, lower)
            logits = tf.stack([tf.zeros_like(wanted), wanted], axis=1)
        elif self.temperature or self.logit_offsets:
            logits = logits / (self.temperature or 1.0) + tf.constant(self.logit_offsets or 0.0)
        else:
            return logits
        return tf.clip_by_value(logits, -1e30, 1e30)


class SingleThreshold(Rule):
    """The rule that answers the likeliest class where the method's score is low enough."""

    NAME = "threshold"
    READS_SCORE = True

    @classmethod
    def serves(cls, target: Target, num_classes: int) -> bool:
        return not target.is_by_class and (num_classes > 2 or not target.has_stakes)

    @classmethod
    def choose(cls, release: Release, target: Target, names: Sequence[str], rivals: int) -> Fields:
        scores = {name: release.counts[name] for name in names}
        name, indices, risk = names[0], np.arange(noisy_counts.GRID_SIZE), target.target_risk
        if risk is not None:
            beta, rows = 1 - target.confidence, release.nominal_rows
            if not (widest := rate_tests.widest_certified(scores, risk, beta / rivals, rows)):
                raise Uncertified(lambda: rate_tests.why_not(scores, risk, beta, rows))
            name, indices = widest
        elif target.coverage is not None:
            name = _clearly_best(scores)
        counts, index = scores[name], indices[-1]
        if target.has_costs:
            stakes = release.stakes(target)
            cost = stakes.mean_error_cost * counts.errors - stakes.reject_cost * counts.accepted
            index = indices[::-1][np.argmin(cost[indices[::-1]])]
        elif target.coverage not in (None, 1):  # Full coverage must not depend on noise.
            index = min(np.searchsorted(counts.coverage, target.coverage), index)
        accepted = max(float(counts.accepted[index]), 1.0)
        return {
            "score": name,
            "threshold": float(counts.thresholds[index]),
            "estimated_coverage": float(counts.coverage[index]),
            "estimated_accuracy": 1 - float(counts.errors[index]) / accepted,
            "accuracy_stddev": float(counts.stddev[index]) / accepted,
            "certificates": [] if risk is None else [certificate("risk", risk)],
        }

    def _answer(self, logits: tf.Tensor, score: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        return tf.argmax(tf.nn.softmax(logits), axis=1), score


def _clearly_best(scores: Mapping[str, NoisyCounts]) -> str:
    """Keeps the first score unless another has clearly fewer errors, averaged over coverage."""
    coverages, counts = np.linspace(0, 1, 101), scores.values()
    curves = [np.interp(coverages, np.r_[0, c.coverage], np.r_[0, c.errors]) for c in counts]
    errors = np.mean(curves, axis=1)
    # Methods are scored on the same rows, so little of the sampling error is left between them.
    variances = np.square([0.8 * c.stddev[-1] for c in counts]) + 0.05 * errors
    wins = errors[0] - errors - _CLEAR_WIN * np.sqrt(variances + variances[0])
    return list(scores)[wins.argmax() if wins.max() > 0 else 0]


class LeastCost(Rule):
    """The rule that does what is cheapest by the served probabilities, for more than two classes.

    Its score is the expected cost of the cheapest answer, over that of the dearest error.
    """

    NAME = "least_cost"
    KNOWS_COVERAGE = False

    @classmethod
    def serves(cls, target: Target, num_classes: int) -> bool:
        return num_classes > 2 and target.has_costs and not target.bounds

    @classmethod
    def choose(cls, release: Release, target: Target, names: Sequence[str], rivals: int) -> Fields:
        """Takes its estimates from the cheapest single threshold, which is only like it."""
        like = SingleThreshold.choose(release, target, list(release.counts)[:1], rivals)
        stakes = release.stakes(target)
        return like | {"threshold": min(stakes.reject_cost / float(stakes.error_costs.max()), 1.0)}

    def _answer(self, logits: tf.Tensor, score: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        assert self.costs is not None
        costs = np.array(self.costs["errors"], np.float32)
        at_stake = tf.nn.softmax(self._scaled(logits)) * (costs / costs.max())
        expected = tf.reduce_sum(at_stake, axis=1) - tf.reduce_max(at_stake, axis=1)
        return tf.argmax(at_stake, axis=1), expected


class ClassThresholds(Rule):
    """A rule with a threshold on each class's lead, which is its logit less the largest other."""

    @classmethod
    def choose(cls, release: Release, target: Target, names: Sequence[str], rivals: int) -> Fields:
        wanted = claims.claims_of(target, release.classes, release.layouts)
        certified, certificates = claims.certify(release, wanted, target, rivals)
        values, coverage, rate = cls._best(certified, release, target)
        counts, score, class_errors = release.pooled[rate.layout], next(iter(release.counts)), None
        if rate.layout == "true":
            wrong = [[term for term in rate.wrong if term[1] == k] for k in range(len(values))]
            errors = np.array([counts.value(terms) for terms in wrong])
            errors /= np.maximum(counts.totals[: len(values), TOTAL], 1)
            class_errors = dict(zip(release.classes, errors.clip(0, 1).tolist(), strict=True))
            if target.class_shares:
                counts = counts.weighted(release.stakes(target).weights)
        size = max(coverage * counts.value(counts.everybody), 1.0)
        return {
            "score": score,
            "threshold": _LEAD_THRESHOLD,
            "estimated_coverage": coverage,
            "estimated_accuracy": float(np.clip(1 - counts.value(rate.wrong) / size, 0, 1)),
            "accuracy_stddev": float(counts.stddev(rate.wrong) / size),
            "certificates": certificates,
            "class_thresholds": values.tolist(),
            "estimated_class_errors": class_errors,
        }

    @classmethod
    @abc.abstractmethod
    def _best(cls, certified: Certified, release: Release, target: Target) -> _Thresholds:
        """Returns the certified thresholds that answer most or, with costs, that cost least."""

    def _excess(self, logits: tf.Tensor) -> tf.Tensor:
        """Returns each lead less its threshold. In float64 its sign is the one that was counted."""
        first, second = tf.split(tf.math.top_k(logits, 2).values, 2, axis=1)
        leads = logits - tf.where(logits == first, second, first)
        return tf.cast(leads, tf.float64) - tf.constant(self.class_thresholds, tf.float64)

    def _score(self, miss: tf.Tensor) -> tf.Tensor:
        """Returns a score from 0 to 1 that is accepted exactly where `miss` is negative."""
        score, half = tf.cast(tf.sigmoid(miss), tf.float32), np.float32(_LEAD_THRESHOLD)
        return tf.where(miss < 0, score, tf.maximum(score, np.nextafter(half, np.float32(1))))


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
    def layouts(cls, target: Target, num_classes: int) -> dict[str, float]:
        return {"true": _SHARE_OF_LEADS / 1.1, "rival": _SHARE_OF_LEADS / 11}

    @classmethod
    def _best(cls, certified: Certified, release: Release, target: Target) -> _Thresholds:
        steps, rival = np.full(len(release.classes), HALF - 1), release.pooled["rival"]
        for claim, passed in certified.items():
            steps[claim.index] = passed.sum() - 1
        if target.has_costs:  # A class stays in where to miss it costs more than to reject.
            stakes = release.stakes(target)
            chances = np.minimum(stakes.reject_cost / stakes.error_costs, 1)
            leads = (special.logit(chances) - np.log(stakes.weights)) * (release.temperature or 1)
            steps = np.minimum(steps, np.searchsorted(EDGES, leads))
        # Both estimates are rough: a third class may be left too, and not every miss is answered.
        ruled_out = rival.value([(1, k, step) for k, step in enumerate(steps)])
        coverage = float(np.clip(ruled_out / max(rival.value(rival.everybody), 1), 0, 1))
        missed = Rate("true", [(1, k, min(step, HALF)) for k, step in enumerate(steps)], [])
        return EDGES[steps], coverage, missed

    def _answer(self, logits: tf.Tensor, score: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        excess = self._excess(logits)
        largest = tf.math.top_k(excess, 2).values
        answer = tf.where(largest[:, 0] > 0, tf.argmax(excess, axis=1), tf.argmax(logits, axis=1))
        return answer, self._score(largest[:, 1])


class RuleIn(ClassThresholds):
    """The rule that answers a class where its lead is above its threshold.

    No two thresholds have a negative sum, so at most one class passes. With two classes these are
    a clinic's rule-in and rule-out thresholds.
    """

    NAME = "rule_in"

    @classmethod
    def serves(cls, target: Target, num_classes: int) -> bool:
        return target.is_by_class or target.has_stakes

    @classmethod
    def layouts(cls, target: Target, num_classes: int) -> dict[str, float]:
        if num_classes != 2:
            bounds = target.target_class_risk, target.target_precision, target.target_risk
            names = list(itertools.compress(("true", "answer", "pooled"), bounds))
            return {name: _SHARE_OF_LEADS / len(names) for name in names}
        if [*target.bounds] == ["target_risk"] and not target.has_stakes:
            return {"pooled": 0.6, "true": 0.25}  # A risk from `true` adds up three rows' noise.
        return {"true": _SHARE_OF_LEADS}

    @classmethod
    def _best(cls, certified: Certified, release: Release, target: Target) -> _Thresholds:
        """Answers the likeliest of more classes. An overall risk needs one threshold for all."""
        count, stakes = len(release.classes), release.stakes(target)
        if count == 2 and all(claim.rate.layout == "true" for claim in certified):
            return _best_pair(certified, release.pooled["true"], target, stakes)
        allowed = claims.allowed_steps(certified, np.full(count, HALF), HALF)
        risks = [passed for claim, passed in certified.items() if claim.kind == "risk"]
        if risks:
            allowed[:] = allowed.all(axis=0) & risks[0]
        if not allowed.any(axis=1).all():
            raise UnmetError(_CONFLICT)
        layout = "pooled" if risks else "answer"
        counts, merit = release.pooled[layout], np.arange(HALF)
        if target.has_costs:
            wrong, right = counts.totals[::2, :HALF], counts.totals[1::2, :HALF]
            merit = stakes.reject_cost * (wrong + right) - stakes.mean_error_cost * wrong
        steps = np.where(allowed, merit, -np.inf).argmax(axis=1)
        each = (claims.top_answers(k, steps[k]) for k in range(len(counts.totals) // 2))
        rate = sum(each, Rate(layout, [], []))
        coverage = counts.value(rate.units) / max(counts.value(counts.everybody), 1)
        return -EDGES[steps], float(np.clip(coverage, 0, 1)), rate

    def _answer(self, logits: tf.Tensor, score: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        excess = self._excess(logits)
        return tf.argmax(excess, axis=1), self._score(-tf.reduce_max(excess, axis=1))


def _best_pair(
    certified: Certified, counts: LeadCounts, target: Target, stakes: Stakes
) -> _Thresholds:
    """Returns the best certified pair of thresholds, for two classes.

    With costs that is the cheapest, and with a target coverage the one with the fewest errors.
    Otherwise it answers most and, among those that answer everything, has the best mean recall.
    """
    by_cost = target.has_costs or target.coverage is not None
    even_odds, ladder = 0.0, np.arange(STEPS)
    if target.has_stakes:  # A search for the least cost would find the noise, so it is smoothed.
        slope, intercept = recalibration.fit(counts) or (1.0, 0.0)
        counts = recalibration.expected_counts(counts, slope, intercept).weighted(stakes.weights)
    if target.class_shares:
        even_odds = (np.log(stakes.weights[0] / stakes.weights[1]) - intercept) / slope
    likeliest = np.searchsorted(EDGES, [even_odds, -even_odds])
    allowed = claims.allowed_steps(certified, np.full(2, STEPS) if by_cost else likeliest, STEPS)
    is_pair = np.outer(*allowed) & (ladder[:, None] + ladder < STEPS)
    for claim, passed in certified.items():
        if claim.pairs:
            has_low_risk = np.zeros_like(is_pair)
            has_low_risk[claim.pairs] = passed
            is_pair &= has_low_risk
    if not is_pair.any():
        raise UnmetError(_CONFLICT)
    pairs = np.nonzero(is_pair)
    coverage, recall, error_cost = np.zeros((3, len(pairs[0])))
    size = max(counts.value(counts.everybody), 1)
    for k, steps in enumerate(pairs):
        answers, cases = claims.binary_answers(k, ladder), max(counts.totals[k, TOTAL], 1)
        coverage += rising(counts.value(answers.units))[steps] / size
        recall += rising(counts.value(answers.right))[steps] / cases
        error_cost += stakes.error_costs[1 - k] * counts.value(answers.wrong)[steps] / size
    gaps = STEPS - 1 - pairs[0] - pairs[1]
    coverage = np.where(gaps, np.minimum(coverage, 1 - 1e-9), 1.0)
    if target.has_costs:
        merit = -error_cost - stakes.reject_cost * (1 - coverage) - 1e-12 * gaps
    elif target.coverage is not None:
        merit = np.where(coverage >= target.coverage, -error_cost, -np.inf)
    else:
        merit = coverage - 1e-9 * gaps if gaps.all() else np.where(gaps, -1, recall)
    best = np.argmax(merit)
    steps = np.array(pairs)[:, best]
    return -EDGES[steps], float(coverage[best]), claims.binary_rule(*steps)


# A target gets the first that serves it.
RULES: tuple[type[Rule], ...] = (LeastCost, SingleThreshold, RuleOut, RuleIn)


def rule_for(target: Target, num_classes: int) -> type[Rule]:
    """Returns the class of rule that meets a target.

    Raises:
        InputError: None does.
    """
    if num_classes > 2 and target.class_shares and (target.rests_on_shares or target.coverage):
        raise InputError(
            "With more than two classes, class_shares go with --error_costs, --reject_cost and "
            "--target_class_risk, and with no other target. Use those, or calibrate on records "
            "with the real shares and give --class_shares=none."
        )
    return next(rule for rule in RULES if rule.serves(target, num_classes))


def rule_of(decision: Decision) -> Rule:
    """Returns the rule that a stored decision describes."""
    rule = {rule.NAME: rule for rule in RULES}[decision.rule]
    return rule(**{field.name: getattr(decision, field.name) for field in dataclasses.fields(rule)})


def set_layout(num_classes: int) -> str:
    """Names the layout that candidates are certified from. Every new release has it."""
    return "true" if num_classes == 2 else "set"


def layout_shares(target: Target, num_classes: int) -> dict[str, float]:
    """Returns each layout's share of a new release, for the rule and for the candidates."""
    layout = set_layout(num_classes)
    # A rule that reads no leads still releases one layout, which makes most later targets free.
    # Noise hardly moves a coverage, and it narrows what a risk can certify.
    spare = 0.15 if target.bounds else 0.6 if num_classes == 2 else 0.3
    shares = rule_for(target, num_classes).layouts(target, num_classes) or {layout: spare}
    least = _SHARE_OF_LATER_SETS
    if target.target_set_coverage:
        least = _SHARE_OF_SETS / 2 if target.bounds else _SHARE_OF_SETS
    shares[layout] = max(shares.get(layout, 0), least)
    scale = min(1.0, (_SHARE_OF_LEADS + _SHARE_OF_LATER_SETS) / sum(shares.values()))
    return {name: scale * share for name, share in shares.items()}


def accepts(score: tf.Tensor, threshold: float) -> tf.Tensor:
    """Whether each score is at most the threshold, compared in float32 as when served."""
    return tf.less_equal(score, tf.constant(threshold, tf.float32))
