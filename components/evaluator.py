"""Evaluator: measures the model on the test split for its owner, and blesses it."""

import dataclasses
import functools
from typing import Any

import numpy as np

from tfdpsc.components import gate, keys
from tfdpsc.components.artifacts import ChosenRule, Evaluation, ModelBlessing, Scores, bless
from tfdpsc.components.component import Channel, StandardComponent
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.components.scorer import Scorer, require_split
from tfdpsc.components.settings import Reporting
from tfdpsc.evaluation import effects, measurement, performance
from tfdpsc.selection.settings import Limits, method_of


class Evaluator(StandardComponent):
    """The judge of the decision rule, which measures it on the test split and blesses it.

        evaluator = Evaluator(scores=test_scores, decision=decision, min_accuracy=0.9)

    Its `evaluation` is exact, and so private. Whether a model ships is public, so its `blessing`
    reads the noisy releases alone, unless the test split is public.

    Args:
        scores: Those of the test split.
        decision: The Calibrator's.
        min_accuracy: The least accuracy on accepted inputs.
        min_coverage: The least share of inputs that are answered.
        **options: `strict`, `push_anyway` and `report_by`.
    """

    OUTPUTS = {"evaluation": Evaluation, "blessing": ModelBlessing}
    SETTINGS = (Limits, Reporting)

    def __init__(
        self,
        *,
        scores: Channel[Scores],
        decision: Channel[ChosenRule],
        min_accuracy: float | None = None,
        min_coverage: float | None = None,
        **options: Any,
    ) -> None:
        super().__init__(min_accuracy=min_accuracy, min_coverage=min_coverage, **options)
        reason = "only records that the model and its rule never saw can test them"
        self.scores = self._wired("scores", scores, Scores)
        require_split(self, scores, "test", reason)
        self.decision = self._wired("decision", decision, ChosenRule)

    @staticmethod
    def plan(run: Run) -> None:
        assert run.decision is not None
        run.test_scores = Scorer.plan(run, "test")
        run.evaluation = run.cached(
            keys.EVALUATION,
            functools.partial(Evaluator._evaluate, run, run.decision, run.test_scores),
            examples=run.holder("test"),
            schema=run.schema,
            models=run.models,
            scores=run.test_scores,
            release=run.release,
            decision=run.decision,
            limits=run.settings.limits,
            test_is_public=run.test_is_public,
            report_by=run.settings.reporting.report_by,
            test_release=run.test_release and run.test_release.token,
        )

    @staticmethod
    def _evaluate(run: Run, chosen: ChosenRule, scores: Scores, job: Job) -> Properties:
        assert run.release is not None
        found, limits = _measure(run, chosen, scores), run.settings.limits
        test = found["test"]
        stops = verdict.problems if (verdict := gate.verdict(run)) else []
        problems = [] if limits.push_anyway else [*stops]
        if (decision := chosen.decision) is None:
            problems = chosen["problems"]
        elif run.test_is_public:
            accuracy, coverage = test["selective_accuracy"] or 0.0, test["coverage"] or 0.0
            problems += _misses(limits, accuracy, coverage, "on the public test split")
            problems += found["warnings"] if limits.strict else []
        else:
            accuracy = max(0.0, decision.estimated_accuracy - decision.accuracy_stddev)
            where = "by the calibration release, with its noise allowed for"
            problems += _misses(limits, accuracy, decision.estimated_coverage, where)
            if limits.strict or not test["count"]:
                count = len(run.schema.schema.classes)
                noisy = measurement.noisy_warnings(run.release.content, decision, count)
                problems += noisy if limits.strict else []
                found["warnings"] = (found["warnings"] or noisy) if test["count"] else stops + noisy
        return {"evaluation": found, "blessing": bless(job.folders["blessing"], problems)}


def _measure(run: Run, chosen: ChosenRule, scores: Scores) -> dict[str, Any]:
    """Reads the exact test split."""
    examples, schema, decision = run.holder("test"), run.schema.schema, chosen.decision
    decided, (labels, results) = chosen.apply(scores), scores.read()
    # The inputs are not needed, and a split of images need not fit in memory.
    records = examples.split("test")
    if not isinstance(records.x, dict):
        records = dataclasses.replace(records, x=np.zeros(len(records)))
    records = records.take(decided.rows)
    served = decided.probabilities, decided.prediction, decided.candidates
    outcomes = measurement.outcomes_of(records, schema, *served, decision)
    methods = {n: performance.Curve.of(*r).metrics() for n, r in results.items() if len(labels)}
    if methods:
        methods[method_of(chosen["score"])] = methods[chosen["score"]]
    found: dict[str, Any] = {"methods": methods, "effects": _effects(run, chosen["score"])}
    if decision is None:
        test = performance.overall(outcomes)
        test |= {"coverage": None, "certificates": []}
        test["intervals"].pop("coverage", None)
        warnings = ["No rule meets the target, so the model can answer nothing yet."]
        return {**found, "test": test, "per_class": {}, "subgroups": {}, "warnings": warnings}
    unit = examples["unit"]
    is_by_person = unit == "person" and not decision.rows_per_person
    where = "On the test split" + ", counting each person once" * is_by_person
    columns = run.settings.reporting.report_by
    found |= measurement.measure(outcomes, records, schema, decision, unit, columns, where)
    return {**found, "reliability": performance.reliability(outcomes) if len(labels) else []}


def _effects(run: Run, score: str) -> list[dict[str, Any]]:
    if not run.schema.schema.columns:
        return []
    import tensorflow as tf

    selector = run.selector()
    logits_of = functools.partial(selector.logits, method=gate.method_of(run, score))
    try:
        return effects.Effects(selector.schema, logits_of).curves()
    except tf.errors.InvalidArgumentError:  # A user's own model may refuse made-up values.
        return []


def _misses(limits: Limits, accuracy: float, coverage: float, where: str) -> list[str]:
    checks = [
        ("Accuracy on accepted inputs", accuracy, "min_accuracy", "lower --target_coverage"),
        ("Coverage", coverage, "min_coverage", "loosen the target"),
    ]
    return [
        f"{what} is {value:.3f} {where}, below --{flag}={limit:g}. Lower that limit, or {cure}."
        for what, value, flag, cure in checks
        if (limit := getattr(limits, flag)) is not None and value < limit
    ]
