"""Our components, as a launch script wires them.

Each says what is wanted, and runs nothing. A `Pipeline` turns them into the steps that the commands
run, so a script can reach no plan, key or charge.
"""

import dataclasses
import difflib
import os
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NoReturn

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.selection import ChosenRule, Evaluation, ModelBlessing, Scores
from tfdpsc.components.artifacts.training import Model, PlannedBudget
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Channel, Component, Job
from tfdpsc.components.orchestration.settings import HeldOut, PublicData, Reporting
from tfdpsc.data.source import Fractions, Source
from tfdpsc.errors import InputError, require_choice, require_count
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy.settings import ENSEMBLE_MODES, PrivacySettings
from tfdpsc.selection.settings import (
    LOSS_METHODS,
    METHODS,
    Limits,
    LossSettings,
    ScoreSettings,
    Target,
    class_entries,
)
from tfdpsc.training.settings import TrainingSettings


class Step(Component):
    """One of our components.

    Attributes:
        SETTINGS: The groups of settings whose fields it takes as keywords.
        options: Those that were given, in the form that flags have.
    """

    SETTINGS: ClassVar[tuple[Any, ...]] = ()

    def __init__(self, **options: Any) -> None:
        fields = _fields_of(type(self))
        for name in options.keys() - fields.keys():
            owners = (kind.__name__ for kind in STEPS if name in _fields_of(kind))
            hints = [f" Give it to the {owner}." for owner in owners]
            hints += [f" Did you mean {n}?" for n in difflib.get_close_matches(name, fields, 1)]
            raise InputError("".join([f"{type(self).__name__} takes no {name}.", *hints[:1]]))
        self.options = {k: _as_flag(v, fields[k]) for k, v in options.items() if v is not None}

    def run(self, job: Job) -> NoReturn:
        raise InputError(f"{type(self).__name__} runs only as part of a Pipeline.")

    def _wired(self, name: str, source: Any, kind: type[Artifact]) -> Channel[Any]:
        """Returns `source` if it is an output of this kind. A stored artifact will not do."""
        is_channel = isinstance(source, Channel) and source.key in source.producer.OUTPUTS
        if is_channel and source.producer.OUTPUTS[source.key] is kind:
            return source
        step, key = next((s, k) for s in STEPS for k, made in s.OUTPUTS.items() if made is kind)
        given = f"a {type(source).__name__}"
        if is_channel:
            given = f'{type(source.producer).__name__}.outputs["{source.key}"]'
        raise InputError(
            f'{type(self).__name__}({name}=...) takes outputs["{key}"] of a component in the same '
            f"pipeline, such as the {step.__name__}, but got {given}."
        )

    def _all_wired(self, name: str, sources: Any, kind: type[Artifact]) -> tuple[Channel[Any], ...]:
        each = sources if isinstance(sources, list | tuple) else [sources]
        return tuple(self._wired(name, source, kind) for source in each)

    def _scores_of(self, split: str, scores: Any, reason: str) -> Channel[Scores]:
        scorer = self._wired("scores", scores, Scores).producer
        if isinstance(scorer, Scorer) and scorer.split != split:
            raise InputError(
                f"The {type(self).__name__} got scores of the {scorer.split} split, but {reason}. "
                f'Wire it to a Scorer with split="{split}".'
            )
        return scores


class ExampleGen(Step):
    """Reads labelled data, and divides it into training, calibration and test splits.

        examples = ExampleGen(data="patients.csv", label="outcome").outputs["examples"]

    Args:
        data: Anything that `--data` takes.
        label: The column, array or feature with the classes.
        **options: The flags that read and split data, such as `classes`, `schema`, `group_column`,
            `test_data`, `calibration_data`, `calibration_fraction` and `public`.
    """

    OUTPUTS = {"examples": Examples}
    SETTINGS = (Source, Fractions, HeldOut, PublicData)

    def __init__(
        self, *, data: str | os.PathLike[str], label: str | None = None, **options: Any
    ) -> None:
        if not isinstance(data, str | os.PathLike):
            raise InputError(
                f"ExampleGen(data=...) takes a path or a name, but got a {type(data).__name__}. "
                "Save the data to a file, or train on it with `tfdpsc.fit`."
            )
        super().__init__(data=data, label=label, **options)


class BudgetSplitter(Step):
    """Shares one (ε, δ) among the members, the calibration, and whatever the schema leaves open.

        budget = BudgetSplitter(examples=examples, epsilon=3, members=5).outputs["budget"]

    Args:
        examples: The ExampleGen's.
        epsilon: The budget of all that is shipped, 3 by default.
        members: How many models it pays for. Each needs a Trainer.
        mode: `composed`, where all members see all records and share the budget; or
            `partitioned`, where each has a shard of its own and the whole budget.
        **options: The flags that fix the noise, such as `delta`, `batch_size`, `epochs` and
            `l2_norm_clip`.
    """

    OUTPUTS = {"budget": PlannedBudget}
    SETTINGS = (PrivacySettings,)

    def __init__(
        self,
        *,
        examples: Channel[Examples],
        epsilon: float | None = None,
        members: int = 1,
        mode: str = "composed",
        **options: Any,
    ) -> None:
        super().__init__(epsilon=epsilon, **options)
        require_count("members", members, 100)
        require_choice("mode", mode, ENSEMBLE_MODES)
        self.examples = self._wired("examples", examples, Examples)
        self.members, self.mode = members, mode


class Trainer(Step):
    """Trains one member with DP-SGD, on the plan that the budget holds for it.

        models = [
            Trainer(examples=examples, budget=budget, member=n).outputs["model"] for n in range(5)
        ]

    Args:
        examples: The ExampleGen's.
        budget: The BudgetSplitter's.
        member: Which of the budget's members this is, from 0.
        model: A Keras model, anything that `--model` takes, or None for the data's default.
        method: `dg`, `sat` or `sn`, to train with that method's loss.
        **options: The flags of the model, the optimizer and the loss. Members may differ only in
            `optimizer`, `learning_rate`, `momentum` and `schedule`.
    """

    OUTPUTS = {"model": Model}
    SETTINGS = (ModelChoice, TrainingSettings, LossSettings)

    def __init__(
        self,
        *,
        examples: Channel[Examples],
        budget: Channel[PlannedBudget],
        member: int = 0,
        model: Any = None,
        method: str | None = None,
        **options: Any,
    ) -> None:
        is_named = isinstance(model, str | os.PathLike)
        super().__init__(model=model if is_named else None, **options)
        for name in ("optimizer", "loss"):
            if not isinstance(self.options.get(name, ""), str):
                raise InputError(
                    f"Trainer({name}=...) takes a name, as --{name} does. To train with a Python "
                    "object, use `tfdpsc.fit`."
                )
        if method is not None:
            require_choice("The Trainer's method", method, LOSS_METHODS)
        self.examples = self._wired("examples", examples, Examples)
        self.budget = self._wired("budget", budget, PlannedBudget)
        self.member, self.method, self.keras_model = member, method, None if is_named else model


class Scorer(Step):
    """Scores one split with every method that the models offer. The scores are private.

        scores = Scorer(examples=examples, models=models, split="test").outputs["scores"]

    Args:
        examples: The ExampleGen's.
        models: Every Trainer's.
        split: `calibration` for the Calibrator, or `test` for the Evaluator. A component of your
            own may also read `train`.
        **options: The flags of the scores, such as `sctd_k`. All Scorers need the same.
    """

    OUTPUTS = {"scores": Scores}
    SETTINGS = (ScoreSettings,)

    def __init__(
        self,
        *,
        examples: Channel[Examples],
        models: Sequence[Channel[Model]],
        split: str,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        require_choice("split", split, ("train", "calibration", "test"))
        self.examples = self._wired("examples", examples, Examples)
        self.models, self.split = self._all_wired("models", models, Model), split


class Calibrator(Step):
    """Pays for one noisy release from the calibration scores, and picks the decision rule from it.

        decision = Calibrator(scores=scores, budget=budget, target_risk=0.1).outputs["decision"]

    Args:
        scores: Those of the calibration split.
        budget: The BudgetSplitter's.
        target_coverage: The share of inputs to answer, 0.8 by default.
        target_risk: In its place, the error rate on accepted inputs to certify.
        method: One that needs no loss of its own, such as `sctd` or `de`. By default the best.
        score_by: For a Trainer's `method`: `rejection` or `sr`.
        **options: `confidence`, `target_class_risk`, `target_precision` and `certify_by`.
    """

    OUTPUTS = {"decision": ChosenRule}
    SETTINGS = (Target,)

    def __init__(
        self,
        *,
        scores: Channel[Scores],
        budget: Channel[PlannedBudget],
        target_coverage: float | None = None,
        target_risk: float | None = None,
        method: str | None = None,
        score_by: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__(target_coverage=target_coverage, target_risk=target_risk, **options)
        if method is not None:
            free = tuple(name for name in METHODS if name not in LOSS_METHODS)
            require_choice("The Calibrator's method", method, free)
        reason = "the budget pays for a release from the calibration split alone"
        self.scores = self._scores_of("calibration", scores, reason)
        self.budget = self._wired("budget", budget, PlannedBudget)
        self.method, self.score_by = method, score_by


class Evaluator(Step):
    """Measures the decision rule on the test split for its owner, and blesses it.

        evaluator = Evaluator(scores=test_scores, decision=decision, min_accuracy=0.9)

    Its `evaluation` is exact, and so private. Its `blessing` reads the noisy release alone, unless
    the test split is public.

    Args:
        scores: Those of the test split.
        decision: The Calibrator's.
        min_accuracy: The least accuracy on accepted inputs.
        min_coverage: The least share of inputs that are answered.
        **options: `strict` and `report_by`.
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
        self.scores = self._scores_of("test", scores, reason)
        self.decision = self._wired("decision", decision, ChosenRule)


class Pusher(Step):
    """Exports and validates the model, and pushes it to `<output_dir>/serving` if all bless it.

        Pusher(decision=decision, blessings=[evaluator.outputs["blessing"]])

    Args:
        decision: The Calibrator's.
        blessings: The Evaluator's, and every one that a component of your own gives.
    """

    OUTPUTS = {}

    def __init__(
        self, *, decision: Channel[ChosenRule], blessings: Sequence[Channel[ModelBlessing]]
    ) -> None:
        super().__init__()
        self.decision = self._wired("decision", decision, ChosenRule)
        self.blessings = self._all_wired("blessings", blessings, ModelBlessing)


STEPS = (ExampleGen, BudgetSplitter, Trainer, Scorer, Calibrator, Evaluator, Pusher)


def _fields_of(kind: type[Step]) -> dict[str, dataclasses.Field]:
    return {field.name: field for group in kind.SETTINGS for field in dataclasses.fields(group)}


def _as_flag(value: Any, field: dataclasses.Field) -> Any:
    """Takes a path for a text and, for a list, a text with commas, a number or a mapping."""
    if "tuple" not in str(field.type):
        return os.fspath(value) if isinstance(value, os.PathLike) else value
    if isinstance(value, str):
        return tuple(value.split(","))
    return class_entries(value) if isinstance(value, Mapping | float) else tuple(value)
