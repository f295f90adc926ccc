"""Measures the trainer's noise and clipping, and bounds epsilon from below with canaries.

It reads no data and spends nothing.

Example:
    tfdpsc audit --epsilon=3
"""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from tfdpsc.components.settings import fill
from tfdpsc.errors import InputError, UnmetError, require_count, require_fraction
from tfdpsc.files import json_text
from tfdpsc.launch.command import Command, Group, Options
from tfdpsc.launch.terminal import say
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.training.settings import TrainingSettings

if TYPE_CHECKING:
    from tfdpsc.privacy.budget import Budget
    from tfdpsc.training.audit import Subject


@dataclasses.dataclass(frozen=True)
class AuditFlags:
    """The audit.

    Attributes:
        output_dir: Audit this finished run's own network, loss and plan, in place of the
            privacy flags.
        num_examples: The N to plan for.
        canaries: How many to plant. More can prove a larger epsilon.
        confidence: The least chance that the lower bound holds.
        json: Print the result as JSON.
    """

    output_dir: str | None = None
    num_examples: int = 10_000
    canaries: int = 10_000
    confidence: float = 0.95
    json: bool = False

    def __post_init__(self) -> None:
        require_count("canaries", self.canaries, 250_000)
        require_fraction("confidence", self.confidence)


def _act(flags: AuditFlags, options: Options) -> None:
    from tfdpsc.privacy.budget import split_budget
    from tfdpsc.privacy.randomness import Randomness
    from tfdpsc.privacy.report import finite_or_none
    from tfdpsc.training import audit

    if flags.output_dir is None:
        budget = split_budget(fill(PrivacySettings, options), flags.num_examples)
        subject = audit.stand_in(fill(TrainingSettings, options))
    else:
        budget, subject = _finished_run(Path(flags.output_dir).expanduser())
    plan, engine, randomness = budget.plan, subject.settings.engine, Randomness()
    findings = []
    if plan.noise_multiplier > 0:
        findings.append(audit.measure_noise(subject, plan, randomness))
        findings.append(audit.read_low_bits(plan, engine, randomness))
    if plan.l2_norm_clip is not None:
        findings.append(audit.measure_clipping(subject, plan, randomness))
    findings += [audit.audit_canaries(budget, flags.canaries, flags.confidence, engine, randomness)]
    problems = [problem for finding in findings for problem in finding.problems]
    if flags.json:
        result: dict[str, object] = {"format_version": 1, "problems": problems}
        result |= dict.fromkeys(["noise_ratio", "clip_ratio", "low_bits"])
        result["claimed_epsilon"] = finite_or_none(budget.epsilon)
        print(json_text(result | {k: v for each in findings for k, v in each.figures.items()}))
    else:
        say(f"Network: that of {flags.output_dir}" if flags.output_dir else "Network: a stand-in")
        for finding in findings:
            say(finding.text)
        say(f"Claim: ε ≤ {budget.epsilon:g}" if budget.private else "Claim: none, NOT PRIVATE")
    if problems:
        raise UnmetError(
            f"The trainer FAILED the audit: {'; '.join(problems)}. Do not use it; report this."
        )


def _finished_run(folder: Path) -> "tuple[Budget, Subject]":
    """Returns the budget, with the plan that was really run, and what the first member trained."""
    from tfdpsc.components.run import Run
    from tfdpsc.privacy.events import Plan
    from tfdpsc.selection.losses import make_objective
    from tfdpsc.training.audit import Subject

    run = Run.load(folder)
    examples, planned, model, settings = run.examples, run.budget, run.models[0], run.settings
    budget = dataclasses.replace(planned.budget, plan=Plan(**model["plan"]))
    if budget.aggregation:
        raise InputError("The audit tests DP-SGD, and this run used PATE. Give another run.")
    network, recipe = model.network(), fill(TrainingSettings, model["recipe"])
    training = settings.method.training
    return budget, Subject(
        network.head,
        network.num_classes,
        functools.partial(make_objective, training, settings.loss, 0, network.num_classes),
        dataclasses.replace(recipe, engine=model["engine"]),
        recipe.max_rows_per_group if examples["unit"] == "person" else 1,
    )


_PRIVACY = Group(PrivacySettings, without=("insecure_seed",))
_GROUPS = [Group(AuditFlags), _PRIVACY, Group(TrainingSettings, only=("engine",))]
COMMAND = Command("audit", __doc__, _GROUPS, _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
