"""What calibration chose, as it is stored and reported. Light to import."""

import dataclasses
from typing import Any

from tfdpsc.privacy.certificates import certificate

# With a threshold for each class, the score is a logistic function of how far an input misses it.
LEAD_THRESHOLD = 0.5


@dataclasses.dataclass(frozen=True)
class Decision:
    """The shipped rule, with what the noisy release says of it. It is a report's `selection`.

    Attributes:
        score: The name of the score, one of `candidates.offered`.
        confidence: The least chance that all the certificates hold together.
        estimated_accuracy: On accepted rows.
        accuracy_stddev: The noise in that estimate.
        certificates: What is promised, each as `certificates.certificate` makes it.
        rule: `threshold`, `rule_in` or `rule_out`. `rules.py` has a class for each.
        class_thresholds: For the last two, each class's threshold on its lead.
        recalibration: The slope and the intercept of Platt scaling, where it is applied.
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
    certificates: list[dict[str, Any]] = dataclasses.field(default_factory=list)
    rule: str = "threshold"
    class_thresholds: list[float] | None = None
    recalibration: list[float] | None = None
    subgroups: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        if self.target_risk is not None and not self.certificates:
            self.certificates.append(certificate("risk", self.target_risk))
