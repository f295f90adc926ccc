"""Finds the noise for an epsilon, or the epsilon for a noise. It needs no data.

Example:
    tfdpsc plan --num_examples=60000 --epsilon=3
"""

import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from tfdpsc import files
from tfdpsc.errors import InputError, require_choice
from tfdpsc.files import json_text
from tfdpsc.launch.command import Command, Group, Options
from tfdpsc.launch.terminal import say, show_table
from tfdpsc.models.settings import BUILT_IN
from tfdpsc.privacy.settings import PrivacySettings

if TYPE_CHECKING:
    from tfdpsc.privacy.budget import Budget


@dataclasses.dataclass(frozen=True)
class PlanFlags:
    """The training to plan.

    Attributes:
        num_examples: N, the number of records that training sees.
        model: The built-in model whose defaults to use.
        ensemble_size: Compare the ways to split the budget among this many members.
        ensemble_mode: The way that --json describes: composed or partitioned.
        compare: Show the ε of this noise under every sampling scheme and accountant.
        plot: Write a PNG of ε against steps to this file.
        json: Print the `privacy` object of summary.json.
    """

    num_examples: int
    model: str = "cnn"
    ensemble_size: int = 1
    ensemble_mode: str = "composed"
    compare: bool = False
    plot: str | None = None
    json: bool = False

    def budget(self, settings: PrivacySettings, mode: str) -> "Budget":
        from tfdpsc.privacy.budget import split_budget

        rows, members = self.num_examples, self.ensemble_size
        return split_budget(settings, rows, family=self.model, members=members, mode=mode)


def _act(flags: PlanFlags, options: Options) -> None:
    from tfdpsc.evaluation.tables import plan_text
    from tfdpsc.privacy.report import Privacy

    settings = PrivacySettings(**options)
    require_choice("model", flags.model, BUILT_IN)
    budget = flags.budget(settings, flags.ensemble_mode)
    privacy = Privacy.of(budget, budget.epsilon, budget.epsilon)
    if (flags.compare or flags.plot) and not budget.private:
        raise InputError("Without privacy there is no ε to compare or plot. Lower --epsilon.")
    if flags.plot:
        _plot(budget, Path(flags.plot).expanduser())
    if flags.json:
        print(json_text(dataclasses.asdict(privacy)))
        return
    say(f"Privacy: {privacy}\nPlan: {plan_text(privacy)}")
    if flags.ensemble_size > 1 and budget.private:
        _compare_splits(flags, settings)
    if flags.compare:
        _compare_schemes(budget)


def _compare_schemes(budget: "Budget") -> None:
    from tfdpsc.privacy import comparison

    rows = (
        [name, "replace one" if name == "fixed" else "zero out one", *epsilons]
        for name, epsilons in comparison.table(budget).items()
    )
    show_table(["Sampling", "Adjacency", *comparison.COLUMNS], rows)
    print(
        "\nN is public, so a neighbouring data set has one record replaced, or its contribution "
        "zeroed out.\npld has no figure of its own for fixed batches, or above ε = 200."
    )


def _plot(budget: "Budget", path: Path) -> None:
    from tfdpsc.evaluation import plots
    from tfdpsc.privacy import comparison

    figure = plots.epsilon_figure(*comparison.growth(budget), budget.delta)
    with files.atomic_write(path) as file:
        figure.savefig(file, format="png", dpi=130)


def _compare_splits(flags: PlanFlags, settings: PrivacySettings) -> None:
    from tfdpsc.privacy.comparison import rule_of_thumb

    shard = flags.num_examples // flags.ensemble_size
    batch = settings.batch_size and max(1, min(settings.batch_size, shard))
    composed = flags.budget(settings, "composed")
    partitioned = flags.budget(dataclasses.replace(settings, batch_size=batch), "partitioned")
    noise, spent = rule_of_thumb(composed)
    ways = [
        ("composed", composed.plan, composed.epsilon),
        ("partitioned", partitioned.plan, partitioned.epsilon),
        ("(ε/√M, δ/M) rule", dataclasses.replace(composed.plan, noise_multiplier=noise), spent),
    ]
    rows = ([name, p.noise_multiplier, p.sampling_prob, p.steps, cost] for name, p, cost in ways)
    show_table([f"{flags.ensemble_size} members", "σ", "q", "Steps each", "ε spent"], rows)
    print(
        "\nThe rule is shown for comparison, and is never used: it can overspend or waste budget."
    )


_GROUPS = [Group(PlanFlags), Group(PrivacySettings, without=("insecure_seed",))]
COMMAND = Command("plan", __doc__, _GROUPS, _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
