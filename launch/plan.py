"""Finds the noise for an epsilon, or the epsilon for a noise. It needs no data.

Example:
    tfdpsc plan --num_examples=60000 --epsilon=3
"""

import dataclasses
from pathlib import Path

from tfdpsc import files
from tfdpsc.errors import InputError, require_choice
from tfdpsc.launch.command import Command, Group, Options
from tfdpsc.launch.terminal import say, show_table
from tfdpsc.models.settings import BUILT_IN
from tfdpsc.privacy.settings import PrivacySettings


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


def _act(flags: PlanFlags, options: Options) -> None:
    from tfdpsc.evaluation.tables import plan_text
    from tfdpsc.privacy import comparison
    from tfdpsc.privacy.budget import split_budget
    from tfdpsc.privacy.report import Privacy

    settings, rows, members = PrivacySettings(**options), flags.num_examples, flags.ensemble_size
    require_choice("model", flags.model, BUILT_IN)
    mode = flags.ensemble_mode
    budget = split_budget(settings, rows, family=flags.model, members=members, mode=mode)
    privacy = Privacy.of(budget, budget.epsilon, budget.epsilon)
    if (flags.compare or flags.plot) and not budget.private:
        raise InputError("Without privacy there is no ε to compare or plot. Lower --epsilon.")
    if flags.plot:
        from tfdpsc.evaluation.plots import epsilon_figure

        with files.atomic_write(Path(flags.plot).expanduser()) as file:
            figure = epsilon_figure(*comparison.growth(budget), budget.delta)
            figure.savefig(file, format="png", dpi=130)
    if flags.json:
        print(files.json_text(dataclasses.asdict(privacy)))
        return
    say(f"Privacy: {privacy}\nPlan: {plan_text(privacy)}")
    if members > 1 and budget.private:
        ways = comparison.ensembles(settings, rows, flags.model, members)
        show_table([f"{members} members", "σ", "q", "Steps each", "ε spent"], ways)
        say("\nThe rule is only for comparison, and is never used: it can overspend or waste ε.")
    if flags.compare:
        schemes = (
            [name, "replace one" if name == "fixed" else "zero out one", *epsilons]
            for name, epsilons in comparison.table(budget).items()
        )
        show_table(["Sampling", "Adjacency", *comparison.COLUMNS], schemes)
        say("\nN is public, so a neighbouring data set has one record replaced or zeroed out.")
        say("pld has no figure of its own for fixed batches, or above ε = 200.")


_GROUPS = [Group(PlanFlags), Group(PrivacySettings, without=("insecure_seed",))]
COMMAND = Command("plan", __doc__, _GROUPS, _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
