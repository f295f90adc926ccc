"""`tfdpsc plan`."""

import dataclasses
import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING

from tfdpsc import files
from tfdpsc.errors import InputError, require_choice
from tfdpsc.launch.command import Command, Group, Options, require
from tfdpsc.models.settings import BUILT_IN
from tfdpsc.privacy.settings import ENSEMBLE_MODES, PrivacySettings

if TYPE_CHECKING:
    from tfdpsc.privacy.budget import Budget


@dataclasses.dataclass(frozen=True)
class Question:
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


def _act(options: Options) -> None:
    from tfdpsc.launch import terminal
    from tfdpsc.privacy.report import Privacy

    require(options, "num_examples", "the number of training records")
    own = {field.name for field in dataclasses.fields(Question)}
    question = Question(**{k: v for k, v in options.items() if k in own})
    settings = PrivacySettings(**{k: v for k, v in options.items() if k not in own})
    require_choice("model", question.model, BUILT_IN)
    budget = _budget(question, settings, question.ensemble_mode)
    privacy = Privacy.of(budget, budget.epsilon, budget.epsilon)
    if (question.compare or question.plot) and not budget.private:
        raise InputError("Without privacy there is no ε to compare or plot. Lower --epsilon.")
    if question.plot:
        _plot(budget, Path(question.plot).expanduser())
    if question.json:
        print(json.dumps(dataclasses.asdict(privacy), indent=2))
        return
    terminal.show_plan(privacy)
    if question.ensemble_size > 1 and budget.private:
        _compare_splits(question, settings)
    if question.compare:
        _compare_schemes(budget)


def _compare_schemes(budget: "Budget") -> None:
    from tfdpsc.launch import terminal
    from tfdpsc.privacy import comparison

    rows = comparison.table(budget)
    print()
    terminal.show_table(
        ["Sampling", "Adjacency", *comparison.COLUMNS],
        (
            [name, "replace one" if name == "fixed" else "zero out one", *row]
            for name, row in rows.items()
        ),
    )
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


def _budget(question: Question, settings: PrivacySettings, mode: str) -> "Budget":
    from tfdpsc.privacy.budget import split_budget

    return split_budget(
        settings,
        question.num_examples,
        family=question.model,
        members=question.ensemble_size,
        mode=mode,
    )


def _compare_splits(question: Question, settings: PrivacySettings) -> None:
    from tfdpsc.launch import terminal
    from tfdpsc.privacy.comparison import rule_of_thumb

    shard = question.num_examples // question.ensemble_size
    fits = dataclasses.replace(
        settings, batch_size=settings.batch_size and max(1, min(settings.batch_size, shard))
    )
    composed = _budget(question, settings, "composed")
    partitioned = _budget(question, fits, "partitioned")
    rows = [
        [mode, b.plan.noise_multiplier, b.plan.sampling_prob, b.plan.steps, b.epsilon]
        for mode, b in zip(ENSEMBLE_MODES, (composed, partitioned), strict=True)
    ]
    noise, spent = rule_of_thumb(composed)
    rows.append(
        ["(ε/√M, δ/M) rule", noise, composed.plan.sampling_prob, composed.plan.steps, spent]
    )
    print()
    terminal.show_table(
        [f"{question.ensemble_size} members", "σ", "q", "Steps each", "ε spent"], rows
    )
    print(
        "\nThe rule is shown for comparison, and is never used: it can overspend or waste budget."
    )


COMMAND = Command(
    "plan",
    "Finds the noise for an epsilon, or the epsilon for a noise. Needs no data.",
    [Group(Question), Group(PrivacySettings, without=("insecure_seed",))],
    _act,
)

if __name__ == "__main__":
    sys.exit(COMMAND.main())
