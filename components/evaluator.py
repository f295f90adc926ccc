"""Measures the model on the test split for its owner, and blesses it against the user's limits."""

import dataclasses
from typing import Any

import numpy as np

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.selection import (
    CalibrationRelease,
    ChosenRule,
    Evaluation,
    ModelBlessing,
    Scores,
    bless,
)
from tfdpsc.components.artifacts.training import Model, ReleasedSchema
from tfdpsc.components.method_gen import shared_selector
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.evaluation import effects, measurement, metrics, performance, usefulness
from tfdpsc.selection import candidates
from tfdpsc.selection.settings import Limits


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Evaluator(Component):
    """Computes the test figures and the warnings, and decides whether the model may be pushed.

    Whether a model ships is public, so exact test figures decide it only if they are public.
    Otherwise the blessing reads the noisy release alone.

    Attributes:
        examples: Those that hold the test split, which `scores` are of.
        report_by: The columns that mark subgroups.
    """

    OUTPUTS = {"evaluation": Evaluation, "blessing": ModelBlessing}
    ACTIVITY = "Evaluating"
    VERSION = 2

    examples: Input[Examples]
    schema: Input[ReleasedSchema]
    models: tuple[Input[Model], ...]
    scores: Input[Scores]
    release: Input[CalibrationRelease]
    decision: Input[ChosenRule]
    limits: Limits
    test_is_public: bool = False
    report_by: tuple[str, ...] = ()

    def run(self, job: Job) -> Properties:
        found = self._measure(job)
        chosen, test = job.get(self.decision), found["test"]
        if (decision := chosen.decision) is None:
            problems = chosen["problems"]
        elif self.test_is_public:
            accuracy, coverage = test["selective_accuracy"] or 0.0, test["coverage"] or 0.0
            problems = self._misses(accuracy, coverage, "on the public test split")
            problems += found["warnings"] if self.limits.strict else []
        else:
            accuracy = max(0.0, decision.estimated_accuracy - decision.accuracy_stddev)
            where = "by the calibration release, with its noise allowed for"
            problems = self._misses(accuracy, decision.estimated_coverage, where)
            classes = job.get(self.schema).schema.classes
            noisy = usefulness.of_release(job.get(self.release).read(), decision, classes)
            problems += noisy if self.limits.strict else []
            if not test["count"] or (self.limits.strict and not found["warnings"]):
                found["warnings"] = noisy
        return {"evaluation": found, "blessing": bless(job.folders["blessing"], problems)}

    def _measure(self, job: Job) -> dict[str, Any]:
        """Reads the exact test split."""
        chosen, scores = job.get(self.decision), job.get(self.scores)
        examples, schema = job.get(self.examples), job.get(self.schema).schema
        decided, (labels, results) = chosen.apply(scores), scores.read()
        # The inputs are not needed, and a split of images need not fit in memory.
        records = examples.split("test")
        if not isinstance(records.x, dict):
            records = dataclasses.replace(records, x=np.zeros(len(records)))
        records = records.take(decided.rows)
        outcomes = measurement.outcomes_of(
            records, schema, decided.probabilities, decided.prediction
        )
        methods = {n: metrics.Curve.of(*r).metrics() for n, r in results.items() if len(labels)}
        if methods:
            methods[candidates.method_of(chosen["score"])] = methods[chosen["score"]]
        found: dict[str, Any] = {"methods": methods, "effects": self._effects(job)}
        if chosen.decision is None:
            test = performance.overall(outcomes)
            test |= {"coverage": None, "certificates": []}
            test["intervals"].pop("coverage", None)
            warnings = ["No rule meets the target, so the model can answer nothing yet."]
            return {**found, "test": test, "per_class": {}, "subgroups": {}, "warnings": warnings}
        unit = examples["unit"]
        where = "On the test split" + ", counting each person once" * (unit == "person")
        found |= measurement.measure(
            outcomes, records, schema, chosen.decision, unit, self.report_by, where
        )
        return {**found, "reliability": performance.reliability(outcomes) if len(labels) else []}

    def _effects(self, job: Job) -> list[dict[str, Any]]:
        schema = job.get(self.schema).schema
        if schema.kind != "table" or len(self.models) > 1:
            return []
        import tensorflow as tf

        network = shared_selector(job, self.schema, self.models).members[0].network

        def logits_of(inputs: dict[str, np.ndarray]) -> np.ndarray:
            features = network.frozen_features(tf.nest.map_structure(tf.constant, inputs))
            return network.head(features)[:, : network.num_classes]

        try:
            return effects.column_effects(schema, logits_of)
        except tf.errors.InvalidArgumentError:  # A user's own model may refuse made-up values.
            return []

    def _misses(self, accuracy: float, coverage: float, where: str) -> list[str]:
        checks = [
            ("Accuracy on accepted inputs", accuracy, "min_accuracy", "lower --target_coverage"),
            ("Coverage", coverage, "min_coverage", "loosen the target"),
        ]
        return [
            f"{what} is {value:.3f} {where}, below --{flag}={limit:g}. Lower that limit, or {cure}."
            for what, value, flag, cure in checks
            if (limit := getattr(self.limits, flag)) is not None and value < limit
        ]
