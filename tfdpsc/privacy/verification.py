"""Recomputes a shipped report from its own folder, with neither the data nor TensorFlow."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import accounting, report
from tfdpsc.privacy.aggregation import Aggregation
from tfdpsc.privacy.events import BestOf, Spend
from tfdpsc.privacy.plan import Plan

_TOLERANCE = 1e-4  # The last digits differ between builds of SciPy.


def verify(model_dir: Path) -> dict[str, Any]:
    """Returns the report of a SavedModel folder if all of it holds.

    Raises:
        UnmetError: With every point on which it does not.
    """
    if not any((model_dir / name).is_file() for name in (report.REPORT_PATH, "saved_model.pb")):
        raise InputError(
            f"{model_dir} is not an exported model. Give one version's folder, such as serving/1."
        )
    problems: list[str] = []
    stored: dict[str, Any] = {}
    try:
        stored = report.read_report(model_dir / report.REPORT_PATH)
        if stored["checksum"] != report.checksum(stored):
            problems.append("the report was changed after it was written")
        problems.extend(_file_problems(stored["files"], model_dir))
        problems.extend(_figure_problems(stored))
    except (LookupError, TypeError, ValueError, ArithmeticError, AttributeError) as error:
        problems.append(f"the report cannot be recomputed: {error}")
    if problems:
        raise UnmetError(
            f"{model_dir} FAILED verification. Do not rely on it; ask for a new copy.\n"
            + "\n".join(f"  - {problem}" for problem in problems)
        )
    return stored


def _file_problems(claimed: Mapping[str, str], model_dir: Path) -> Iterator[str]:
    found = report.shipped_hashes(model_dir)
    for path in sorted({*claimed, *found}):
        if path not in found:
            yield f"{path} is missing"
        elif path not in claimed:
            yield f"{path} was added"
        elif found[path] != claimed[path]:
            yield f"{path} was altered"


def _figure_problems(stored: Mapping[str, Any]) -> Iterator[str]:
    privacy = report.Privacy(**stored["privacy"])
    spends = [Spend.from_json(spend) for spend in stored["spends"]]
    others = [Spend.from_json(spend) for spend in stored["other_spends"]]
    claims = [
        ("epsilon", privacy.epsilon, spends, privacy.accountant),
        ("ledger_epsilon", privacy.ledger_epsilon, spends + others, privacy.accountant),
        *((f"{n} epsilon", e, spends, n) for n, e in stored["epsilon_by_accountant"].items()),
    ]
    for name, claimed, events, accountant in claims:
        actual = accounting.total_epsilon(events, privacy.delta, accountant)
        if not math.isclose(math.inf if claimed is None else claimed, actual, rel_tol=_TOLERANCE):
            yield f"{name} is given as {claimed}, but the spends come to {actual:g}"

    if privacy.private != (privacy.epsilon is not None):
        yield "`private` contradicts epsilon"
    if (privacy.epsilon or 0) > (stored["target_epsilon"] or math.inf):
        yield "epsilon is above its target"
    if privacy.delta * stored["num_examples"] >= 1:
        yield "delta is not below 1/N"
    if stored["adjacency"].startswith("replace") != spends[0].event.replace_one:
        yield "the adjacency is not that of the spends"
    if any(spend.part.unit != stored["unit"] for spend in spends):
        yield "the unit of privacy is not that of the spends"
    if stored["pate"] is None:
        yield from _training_problems(stored, privacy, spends)
    elif privacy.private:
        votes = [spend.event for spend in spends if spend.purpose == "labelling"]
        if votes != [Aggregation(**stored["pate"]).event]:
            yield "the labelling spend does not match the stated noise and caps"
    if stored["tensorflow_privacy_statement"] != report.statement(
        privacy, stored["sampler"], spends
    ):
        yield "tensorflow-privacy gives another statement"


def _training_problems(
    stored: Mapping[str, Any], privacy: report.Privacy, spends: list[Spend]
) -> Iterator[str]:
    training = stored["training"]
    runs = [spend for spend in spends if spend.purpose in ("training", "tuning")]
    names = ("sampling_prob", "steps", "l2_norm_clip", "noise_multiplier", "expected_batch_size")
    plan = Plan(**{name: getattr(privacy, name) for name in names}, sampling=stored["sampler"])
    is_tuned = isinstance(runs[0].event, BestOf)
    is_charged = all(plan.event in getattr(run.event, "candidates", [run.event]) for run in runs)
    if len(runs) != len(training["updates"]) or (privacy.private and not is_charged):
        yield "the training spends do not match the stated σ, q and steps"
    if privacy.runs != max(sum(run.part == other.part for other in runs) for run in runs):
        yield "the number of runs does not match the training spends"
    if training["steps_charged"] != privacy.steps or max(training["updates"]) > privacy.steps:
        yield "more steps were made than were charged"
    nominal = stored["num_examples"] * (runs[0].part.high - runs[0].part.low)
    # A search trains on part of its split only, and fixed batches round the split's size down.
    slack = nominal if is_tuned else 1.0 if stored["sampler"] == "fixed" else 0.0
    implied = plan.expected_batch_size / plan.sampling_prob
    if not (nominal - slack) * (1 - 1e-6) <= implied <= nominal * (1 + 1e-6):
        yield "q does not follow from N and the expected batch size"
