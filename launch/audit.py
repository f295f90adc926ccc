"""`tfdpsc audit`."""

import dataclasses
import functools
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tfdpsc.errors import InputError, UnmetError, require_count, require_fraction
from tfdpsc.launch.command import Command, Group, Options
from tfdpsc.privacy.settings import PrivacySettings
from tfdpsc.training.settings import TrainingSettings

if TYPE_CHECKING:
    from tfdpsc.privacy.budget import Budget
    from tfdpsc.training.audit import Subject


@dataclasses.dataclass(frozen=True)
class Trial:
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


def _act(options: Options) -> None:
    from tfdpsc.privacy.randomness import Randomness
    from tfdpsc.privacy.report import finite_or_none

    trial, budget, subject = _prepare(options)
    from tfdpsc.training import audit

    plan, claim, engine = budget.plan, budget.epsilon, subject.settings.engine
    noise = bits = clip = None
    if plan.noise_multiplier > 0:
        noise = audit.measure_noise(subject, plan, Randomness())
        bits = audit.read_low_bits(plan, engine, Randomness())
    if plan.l2_norm_clip is not None:
        clip = audit.measure_clipping(subject, plan, Randomness())
    found = audit.audit_canaries(plan, budget.delta, trial.canaries, trial.confidence, engine)
    problems = [measured.problem for measured in (noise, clip) if measured and measured.problem]
    problems += bits.problems if bits else []
    if found.epsilon_lower_bound > claim:
        problems.append("the canaries show more leakage than is claimed")

    if trial.json:
        result = {
            **dataclasses.asdict(found),
            "claimed_epsilon": finite_or_none(claim),
            "noise_ratio": noise and finite_or_none(noise.ratio),
            "clip_ratio": clip and finite_or_none(clip.ratio),
            "low_bits": bits and dataclasses.asdict(bits),
            "problems": problems,
        }
        print(json.dumps({"format_version": 1, **result}, indent=2))
    else:
        network = f"the network of {trial.output_dir}" if trial.output_dir else "a stand-in network"
        if noise:
            print(
                f"Noise in {network}: {noise.ratio:.3f} times the claim, from {noise.samples:,} "
                f"samples (chance of a false alarm: {audit.FALSE_ALARM:g})"
            )
        if bits:
            print(
                f"Low bits: {sum(bits.off_grid):,} values are off the grid. {bits.off_rays[0]:,} "
                f"pairs are off the 32-bit rays without a unit, and {bits.off_rays[1]:,} with it"
            )
        if clip:
            print(f"Clipping in {network}: one unit adds at most {clip.ratio:.4f} clip norms")
        print(f"Guessed {found.correct:,} of {found.guesses:,} canaries' membership right.")
        print(f"Lower bound: ε ≥ {found.epsilon_lower_bound:.3f} (confidence {trial.confidence:g})")
        print(f"Claim: ε ≤ {claim:g}" if budget.private else "Claim: none, NOT PRIVATE")
    if problems:
        raise UnmetError(
            f"The trainer FAILED the audit: {'; '.join(problems)}. Do not use it; report this."
        )


def _prepare(options: Options) -> "tuple[Trial, Budget, Subject]":
    from tfdpsc.components.settings import fill
    from tfdpsc.privacy.budget import split_budget

    trial, recipe = fill(Trial, options), fill(TrainingSettings, options)
    if trial.output_dir is not None:
        return trial, *_finished_run(Path(trial.output_dir).expanduser())
    budget = split_budget(fill(PrivacySettings, options), trial.num_examples)
    from tfdpsc.training.audit import stand_in

    return trial, budget, stand_in(recipe)


def _finished_run(folder: Path) -> "tuple[Budget, Subject]":
    """Returns the budget, with the plan that was really run, and what the first member trained."""
    from tfdpsc.components.run import Run
    from tfdpsc.components.settings import fill
    from tfdpsc.privacy.budget import VoteBudget
    from tfdpsc.privacy.plan import Plan

    run = Run.load(folder)
    examples, planned, model, settings = run.examples, run.budget, run.models[0], run.settings
    budget = dataclasses.replace(planned.budget, plan=Plan(**model["plan"]))
    if isinstance(budget, VoteBudget):
        raise InputError("The audit tests DP-SGD, and this run used PATE. Give another run.")
    from tfdpsc.selection.losses import make_objective
    from tfdpsc.training.audit import Subject

    network, recipe = model.network(), fill(TrainingSettings, model["recipe"])
    training = settings.method.training
    return budget, Subject(
        network.head,
        network.num_classes,
        functools.partial(make_objective, training, settings.loss, 0, network.num_classes),
        dataclasses.replace(recipe, engine=model["engine"]),
        recipe.max_rows_per_group if examples["unit"] == "person" else 1,
    )


COMMAND = Command(
    "audit",
    "Measures the real trainer's noise and clipping, and bounds epsilon from below with gradient "
    "canaries. It reads no data and spends nothing.",
    [
        Group(Trial),
        Group(PrivacySettings, without=("insecure_seed",)),
        Group(TrainingSettings, only=("engine",)),
    ],
    _act,
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
