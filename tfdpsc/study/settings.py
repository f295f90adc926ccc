"""The settings of a study. Importing them loads no TensorFlow."""

import dataclasses
import math
import re
from pathlib import Path

from tfdpsc.errors import InputError, require_choice, require_count, require_fraction
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.selection.settings import METHODS, LossSettings, ScoreSettings
from tfdpsc.training.settings import TrainingSettings

STUDIED_METHODS = tuple(method for method in METHODS if method != "auto")
# The titles. All but the first two, which make their own data, run on the first data set.
EXPERIMENTS = {
    "bound": "The bound is reached",
    "outlier": "One outlier",
    "imbalance": "Class imbalance",
    "ensembles": "Composed against partitioned ensembles",
    "activation": "tanh against ReLU",
    "width": "Width against noise",
    "sctd": "SCTD",
    "detection": "Detection",
}
NOTICE = (
    "A study is for PUBLIC data only. It trains many times on the same records, charges no ledger "
    "and reports exact figures. Each ε is that of one model."
)


@dataclasses.dataclass(frozen=True)
class Study:
    """The grid, and the side experiments.

    Attributes:
        datasets: Each is what --data takes, or NAME=that.
        epsilons: The budgets. inf trains without privacy.
        methods: The selection methods.
        seeds: How many times each cell is trained.
        costly_seeds: Fewer for the methods that need a training of their own.
        ensemble_size: The members of an ensemble.
        reference_accuracies: One for each data set. Coverage is also given at this accuracy.
        experiments: Any of bound, outlier, imbalance, ensembles, activation, width, sctd and
            detection, or all. They use the first data set.
        experiment_epsilon: The budget of the experiments that have only one.
        ood_data: Inputs from another distribution, for detection. Noise is always tried.
        validation: Measure on 15% of the training data, and never read the test split's labels.
    """

    datasets: tuple[str, ...] = ("digits",)
    epsilons: tuple[float, ...] = (math.inf, 7.0, 3.0, 1.0)
    methods: tuple[str, ...] = ("sr", "sctd", "sctd_soft")
    seeds: int = 3
    costly_seeds: int | None = None
    ensemble_size: int = 5
    reference_accuracies: tuple[float, ...] = ()
    experiments: tuple[str, ...] = ()
    experiment_epsilon: float = 3.0
    ood_data: str | None = None
    validation: bool = False

    def __post_init__(self) -> None:
        for name in ("datasets", "epsilons", "methods"):
            values = getattr(self, name)
            if not 0 < len(values) == len(set(values)):
                raise InputError(f"{name} must list one or more different values.")
        if len(self.sources) < len(self.datasets):
            raise InputError("Two data sets have the same name. Name each, as NAME=PATH.")
        for epsilon in (*self.epsilons, self.experiment_epsilon):
            PrivacySettings(epsilon=epsilon)
        for method in self.methods:
            require_choice("Each of methods", method, STUDIED_METHODS)
        for experiment in self.experiments:
            require_choice("Each of experiments", experiment, (*EXPERIMENTS, "all"))
        require_count("seeds", self.seeds, 100)
        if self.costly_seeds is not None:
            require_count("costly_seeds", self.costly_seeds, self.seeds)
        if not 2 <= self.ensemble_size <= 100:
            raise InputError(f"ensemble_size must be from 2 to 100, but is {self.ensemble_size}.")
        if len(self.reference_accuracies) not in (0, len(self.datasets)):
            raise InputError("Give one of reference_accuracies for each data set, or none.")
        for accuracy in self.reference_accuracies:
            require_fraction("Each of reference_accuracies", accuracy, one=True)

    @property
    def sources(self) -> dict[str, str]:
        """Each data set's location, by name."""
        matches = ((item, re.fullmatch(r"([\w -]+)=(.+)", item)) for item in self.datasets)
        return dict((m[1], m[2]) if m else (Path(item).name, item) for item, m in matches)


@dataclasses.dataclass(frozen=True)
class Training:
    """How every model of a study is trained and scored. ε and the seed come from each cell."""

    model: ModelChoice = dataclasses.field(default_factory=ModelChoice)
    privacy: PrivacySettings = dataclasses.field(default_factory=PrivacySettings)
    recipe: TrainingSettings = dataclasses.field(default_factory=TrainingSettings)
    loss: LossSettings = dataclasses.field(default_factory=LossSettings)
    scoring: ScoreSettings = dataclasses.field(default_factory=ScoreSettings)


def epsilon_title(epsilon: float) -> str:
    return "ε = ∞" if epsilon == math.inf else f"ε = {epsilon:g}"
