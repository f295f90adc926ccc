"""What the user asks of selection, and the scores that a method stands for. Light to import."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from tfdpsc.errors import (
    InputError,
    require_choice,
    require_count,
    require_fraction,
    require_positive,
)
from tfdpsc.privacy.settings import ENSEMBLE_MODES

FREE_METHODS = ("sr", "sctd", "sctd_soft", "mcdo", "top_logit")
LOSS_METHODS = ("dg", "sat", "sn")
ENSEMBLE_METHODS = ("de", "de_sctd")
METHODS = ("auto", *FREE_METHODS, *LOSS_METHODS, *ENSEMBLE_METHODS)
DEFAULT_COVERAGE = 0.8
BOUND_FLAGS = ("target_risk", "target_class_risk", "target_precision")
COST_FLAGS = ("error_costs", "reject_cost")
RULE_FLAGS = ("target_coverage", *BOUND_FLAGS, *COST_FLAGS)  # They say which inputs are answered.
_DEFAULT_ENSEMBLE_SIZE = 5
_SN_STATISTIC_SHARE = 0.02


@dataclasses.dataclass(frozen=True)
class LossSettings:
    """The per-example loss.

    Attributes:
        entropy_weight: Add this times the prediction's entropy to the loss. The paper uses 0.01.
        warmup: The share of the steps for which dg and sat use plain cross-entropy.
        dg_reward: Deep Gamblers' reward o, above 1 and at most the number of classes.
        sn_coverages: SelectiveNet trains, and pays for, one model for each of these coverages.
        loss: A Keras loss in place of cross-entropy, such as categorical_focal_crossentropy.
    """

    entropy_weight: float = 0.0
    warmup: float = 0.3
    dg_reward: float | None = None
    sn_coverages: tuple[float, ...] = (DEFAULT_COVERAGE,)
    loss: str | None = None

    def __post_init__(self) -> None:
        if self.entropy_weight != 0:
            require_positive("entropy_weight", self.entropy_weight)
        require_fraction("warmup", self.warmup, zero=True)
        if self.dg_reward is not None and not 1 < self.dg_reward < float("inf"):
            raise InputError(f"dg_reward must be above 1, but is {self.dg_reward}.")
        if not 0 < len(self.sn_coverages) == len(set(self.sn_coverages)):
            raise InputError("sn_coverages must list one or more different coverages.")
        for coverage in self.sn_coverages:
            require_fraction("Each of sn_coverages", coverage, one=True)


@dataclasses.dataclass(frozen=True)
class ScoreSettings:
    """How the scores are computed. A change here reads the calibration split again.

    Attributes:
        sctd_k: The exponent k in SCTD's weights (t/T)^k.
        sctd_form: sum, avg or max.
        sctd_weighting: paper, (t/T)^k; reversed, 1 − (t/T)^k; or empirical, from public data.
        sctd_tie_break: Order equal SCTD scores by the softmax response.
        serve_checkpoints: Thin the checkpoints to this many before calibration.
        mcdo_passes: The number of dropout masks.
    """

    sctd_k: float = 3.0
    sctd_form: str = "sum"
    sctd_weighting: str = "paper"
    sctd_tie_break: bool = True
    serve_checkpoints: int | None = None
    mcdo_passes: int = 20

    def __post_init__(self) -> None:
        require_positive("sctd_k", self.sctd_k)
        require_choice("sctd_form", self.sctd_form, ("sum", "avg", "max"))
        require_choice("sctd_weighting", self.sctd_weighting, ("paper", "reversed", "empirical"))
        if self.serve_checkpoints is not None:
            require_count("serve_checkpoints", self.serve_checkpoints)
        require_count("mcdo_passes", self.mcdo_passes, 1000)


@dataclasses.dataclass(frozen=True)
class MethodChoice:
    """The selection method.

    Attributes:
        method: auto, sr, sctd, sctd_soft, mcdo, top_logit, dg, sat, sn, de or de_sctd. top_logit is
            for inputs that belong to no class.
        score_by: For dg, sat and sn: rejection (their own output) or sr. By default rejection
            for dg, and sr for the others.
        ensemble_size: The members of an ensemble, 5 by default.
        ensemble_mode: composed, where all members see all records; or partitioned.
    """

    method: str = "auto"
    score_by: str | None = None
    ensemble_size: int | None = None
    ensemble_mode: str = "composed"

    def __post_init__(self) -> None:
        require_choice("method", self.method, METHODS)
        require_choice("ensemble_mode", self.ensemble_mode, ENSEMBLE_MODES)
        if self.score_by is not None:
            require_choice("score_by", self.score_by, ("rejection", "sr"))
            if self.method not in LOSS_METHODS:
                raise InputError("score_by applies to the methods dg, sat and sn only.")
        if self.ensemble_size is not None:
            require_count("ensemble_size", self.ensemble_size, 100)
            is_ensemble = self.method in ENSEMBLE_METHODS
            if self.method != "auto" and is_ensemble != (self.ensemble_size > 1):
                raise InputError(
                    "An ensemble_size of 2 or more goes with the methods de and de_sctd, but "
                    f"{self.method} has {self.ensemble_size}. Change one of them."
                )
        if self.ensemble_mode != "composed" and self.training != "ensemble":
            raise InputError("ensemble_mode applies to ensembles only. Add --method=de.")

    @property
    def training(self) -> str:
        """What must be trained: `plain`, `ensemble`, or the method's name."""
        if self.method in ENSEMBLE_METHODS or (self.ensemble_size or 1) > 1:
            return "ensemble"
        return self.method if self.method in LOSS_METHODS else "plain"

    @property
    def statistic_share(self) -> float:
        return _SN_STATISTIC_SHARE if self.method == "sn" else 0.0

    def members(self, loss: LossSettings) -> int:
        if self.training == "ensemble":
            return self.ensemble_size or _DEFAULT_ENSEMBLE_SIZE
        return len(loss.sn_coverages) if self.method == "sn" else 1

    def with_chosen(self, names: Sequence[str]) -> tuple[str, ...]:
        """Adds the top logit, if it is asked for, to the scores of a run that was made without it.

        Such a run's release does not cover it, so its calibration records are then read again.
        """
        is_new = self.method == "top_logit" and "sr" in names and self.method not in names
        return (*names, self.method) if is_new else tuple(names)

    def eligible(self, names: Sequence[str], target: "Target") -> tuple[str, ...]:
        """Returns the scores that the user's choice allows, the likeliest to be best first."""
        by = self.score_by or ("rejection" if self.method == "dg" else "sr")
        wanted, known = (self.method, f"{self.method}/{by}"), self.with_chosen(names)
        allowed = [name for name in known if self.method == "auto" or name.split("@")[0] in wanted]
        if not allowed:
            why = "was trained another way. Train with it first"
            if self.method == "mcdo":
                why = "has no Dropout layer. Add some with --dropout=0.1"
            raise InputError(f"The method {self.method} does not apply: the model {why}.")
        if self.method == "sn" and (coverage := target.coverage) is not None:
            allowed = [min(allowed, key=lambda name: abs(float(name.partition("@")[2]) - coverage))]
        # Candidates are certified on the first score's logits, so no others may be served.
        same = [name for name in allowed if logits_of(name, names) == names[0]]
        if target.target_set_coverage and not same:
            raise InputError(
                f"Candidates come from the logits of {names[0]}, and {allowed[0]} has others. "
                "Choose another --method, or give --target_set_coverage=0."
            )
        return tuple(same if target.target_set_coverage else allowed)


def scores_of(training: str, loss: LossSettings, has_dropout: bool) -> tuple[str, ...]:
    """Names the scores that cost no further training. One calibration release covers them all.

    The likeliest to be best comes first.
    """
    if training == "plain":
        return tuple(name for name in FREE_METHODS if has_dropout or name != "mcdo")
    if training == "ensemble":
        return ENSEMBLE_METHODS
    suffixes = [f"@{c:g}" for c in loss.sn_coverages] if training == "sn" else [""]
    return tuple(f"{training}/{by}{suffix}" for suffix in suffixes for by in ("sr", "rejection"))


def logits_of(name: str, names: Sequence[str]) -> str:
    """Returns the first of `names` that has the same logits as this score."""
    if name == "mcdo":
        return name
    return next(other for other in names if other.partition("@")[2] == name.partition("@")[2])


def method_of(name: str) -> str:
    """Returns the method that a score belongs to: `sn` for `sn/rejection@0.5`."""
    return name.partition("/")[0]


@dataclasses.dataclass(frozen=True)
class Target:
    """How the decision rule is chosen.

    Attributes:
        target_coverage: The share of inputs to answer, 0.8 by default.
        target_risk: In place of a coverage: the error rate on accepted inputs to certify.
        confidence: The least chance that all the certificates hold together.
        target_class_risk: For each true class, the share of its inputs that may get a wrong
            answer, as in yes:0.2,no:0.1. A number alone stands for every class.
        target_precision: For each class answered, the share of those answers that must be right,
            as in yes:0.4,no:0.95. A number alone stands for every class.
        certify_by: A column in each of whose subgroups the certificates must hold: sex, for the
            model's categories; sex:F,M, for these values; or age@40,60, for these cuts. none
            clears it.
        certify_per: With --group_column, what the promises and probabilities count: row, the
            default, or person.
        error_costs: The cost of a wrong answer on each true class, as in yes:10,no:1. The rule with
            the least expected cost is chosen, within any certified targets. Other classes cost 1.
        reject_cost: The cost of passing an input to a person. Without it, error_costs reject only
            what a certified target needs.
        class_shares: The classes' shares in use, where the file's differ, as in ill:0.03. The rest
            is shared as in the file. none clears it.
        target_set_coverage: Adds the output candidates, a short list of classes, and certifies that
            it holds the true class this often. 0 clears it.
    """

    target_coverage: float | None = None
    target_risk: float | None = None
    confidence: float = 0.95
    target_class_risk: tuple[str, ...] = ()
    target_precision: tuple[str, ...] = ()
    certify_by: str | None = None
    certify_per: str | None = None
    error_costs: tuple[str, ...] = ()
    reject_cost: float | None = None
    class_shares: tuple[str, ...] = ()
    target_set_coverage: float | None = None

    def __post_init__(self) -> None:
        # A folder remembers its flags, so these need a value that clears them.
        clearing = {"certify_by": "none", "class_shares": ("none",), "target_set_coverage": 0}
        for name, value in clearing.items():
            if getattr(self, name) == value:
                object.__setattr__(self, name, getattr(Target, name))
        if self.target_coverage is not None:
            if other := next(filter(self._has, RULE_FLAGS[1:]), None):
                raise InputError(f"target_coverage and {other} each fix the other. Give only one.")
            require_fraction("target_coverage", self.target_coverage, one=True)
        for name in filter(self._has, ("target_risk", "target_set_coverage")):
            require_fraction(name, getattr(self, name))
        if self.reject_cost is not None:
            require_positive("reject_cost", self.reject_cost)
        if self.certify_per is not None:
            require_choice("certify_per", self.certify_per, ("row", "person"))
        if not 0.5 <= self.confidence <= 0.999999:
            raise InputError(f"confidence must be from 0.5 to 0.999999, but is {self.confidence}.")
        for name in ("target_class_risk", "target_precision", "error_costs", "class_shares"):
            self.numbers(name)
        if self.certify_by and not (self.bounds or self.target_set_coverage):
            raise InputError(
                "certify_by needs something to certify. Give --target_risk, --target_class_risk "
                "or --target_precision, or clear it with --certify_by=none."
            )
        if self.class_shares and self.certify_by and self.rests_on_shares:
            raise InputError(
                "class_shares do not say how common each class is within a subgroup. With "
                "--certify_by, certify only --target_class_risk, which holds at any shares."
            )

    @property
    def bounds(self) -> dict[str, str]:
        """The flags that ask for a certificate of the answers, each with its value as text."""
        return {name: str(getattr(self, name)) for name in filter(self._has, BOUND_FLAGS)}

    @property
    def has_costs(self) -> bool:
        return any(map(self._has, COST_FLAGS))

    @property
    def has_stakes(self) -> bool:
        """Whether some classes weigh more than others, by their costs or their shares."""
        return self.has_costs or bool(self.class_shares)

    @property
    def rests_on_shares(self) -> bool:
        """Whether a certificate is asked for that depends on how common each class is."""
        return bool(self.target_risk or self.target_precision or self.target_set_coverage)

    @property
    def is_by_class(self) -> bool:
        """Whether certificates for classes or subgroups need a threshold for each class."""
        by_subgroup = self.certify_by and self.target_risk
        return bool(self.target_class_risk or self.target_precision or by_subgroup)

    @property
    def coverage(self) -> float | None:
        return None if self.bounds or self.has_costs else self.target_coverage or DEFAULT_COVERAGE

    def numbers(self, flag: str) -> dict[str | None, float]:
        """Reads a flag's entries, such as `yes:0.2`. A number for all other classes is at None."""
        numbers: dict[str | None, float] = {}
        require = require_positive if flag == "error_costs" else require_fraction
        for entry in getattr(self, flag):
            name, colon, text = entry.rpartition(":")  # A class's name may hold colons.
            try:
                number = float(text)
            except ValueError:
                raise InputError(
                    f"{flag} takes a number, or CLASS:NUMBER for each class, but has {entry!r}."
                ) from None
            require(f"Each number in {flag}", number)
            if (key := name if colon else None) in numbers:
                raise InputError(f"{flag} has two numbers for {name or 'every class'}. Give one.")
            numbers[key] = number
        return numbers

    def _has(self, flag: str) -> bool:
        return getattr(self, flag) not in (None, ())


def class_entries(bounds: float | Mapping[Any, float] | None) -> tuple[str, ...]:
    """Writes a number, or a number for each class, as `Target.numbers` reads it."""
    if isinstance(bounds, Mapping):
        return tuple(f"{name}:{bound}" for name, bound in bounds.items())
    return () if bounds is None else (str(bounds),)


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a model must reach to be pushed.

    Attributes:
        min_accuracy: The least accuracy on accepted inputs.
        min_coverage: The least share of inputs that are answered.
        strict: End with status 3, and push nothing, on any warning about the model's use.
        push_anyway: Push a version that the gate stopped, as of no use or as worse than the one
            that is served. Its report says so.
    """

    min_accuracy: float | None = None
    min_coverage: float | None = None
    strict: bool = False
    push_anyway: bool = False

    def __post_init__(self) -> None:
        for name in ("min_accuracy", "min_coverage"):
            if (limit := getattr(self, name)) is not None:
                require_fraction(name, limit, zero=True, one=True)
