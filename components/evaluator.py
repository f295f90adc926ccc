"""Measures the model on the test split for its owner, and blesses it against the user's limits."""

import dataclasses

from tfdpsc.components.artifacts.selection import (
    ChosenRule,
    Evaluation,
    ModelBlessing,
    Scores,
    bless,
)
from tfdpsc.components.artifacts.training import ReleasedSchema
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.evaluation import metrics
from tfdpsc.selection import candidates
from tfdpsc.selection.settings import Limits


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Evaluator(Component):
    """Computes the test figures, and decides whether the model may be pushed.

    Whether a model ships is public, so exact test figures decide it only if they are public.
    """

    OUTPUTS = {"evaluation": Evaluation, "blessing": ModelBlessing}
    ACTIVITY = "Evaluating"

    schema: Input[ReleasedSchema]
    scores: Input[Scores]
    decision: Input[ChosenRule]
    limits: Limits
    test_is_public: bool = False

    def run(self, job: Job) -> Properties:
        chosen = job.get(self.decision)
        decision, classes = chosen.decision, job.get(self.schema).schema.classes
        labels, results = job.get(self.scores).read()
        score, is_right = results[chosen["score"]]
        accepted = score <= (decision.threshold if decision else -1)
        test = metrics.at_threshold(accepted, is_right)
        methods = {n: metrics.Curve.of(*r).metrics() for n, r in results.items() if len(labels)}
        if methods:
            methods[candidates.method_of(chosen["score"])] = methods[chosen["score"]]

        if decision is None:
            test.update(coverage=None)
            problems = chosen["problems"]
        elif self.test_is_public:
            accuracy, coverage = test["selective_accuracy"] or 0.0, test["coverage"] or 0.0
            problems = self._misses(accuracy, coverage, "on the public test split")
        else:
            accuracy = max(0.0, decision.estimated_accuracy - decision.accuracy_stddev)
            where = "by the calibration release, with its noise allowed for"
            problems = self._misses(accuracy, decision.estimated_coverage, where)
        per_class = metrics.by_class(classes, labels, accepted, is_right) if decision else {}
        return {
            "evaluation": {"test": test, "methods": methods, "per_class": per_class},
            "blessing": bless(job.folders["blessing"], problems),
        }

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
