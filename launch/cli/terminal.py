"""What the pipeline's commands show. Progress goes to standard error, results to output."""

import dataclasses
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rich import box, progress
from rich.console import Console
from rich.table import Table

from tfdpsc.components.orchestration.component import Observer
from tfdpsc.evaluation.table_cells import cell_text
from tfdpsc.privacy import accounting
from tfdpsc.privacy.planning.budget import Budget
from tfdpsc.privacy.reporting.report import Privacy
from tfdpsc.selection.settings import Target

if TYPE_CHECKING:
    from tfdpsc.components.pipelines.dry_run import Forecast

_SECONDS_BETWEEN_LINES = 15.0
_ACCOUNTING_TIME_SHARE = 0.02
_LONGEST_ACCOUNTING_PAUSE = 5.0  # The first call is slow only because it imports the accountant.


def _console(stderr: bool = False) -> Console:
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False, soft_wrap=True)


class Progress(Observer):
    """A bar with ε spent and time left. Without a terminal, a line now and then."""

    def __init__(self, on_commit: Callable[[], None] = lambda: None) -> None:
        self._on_commit = on_commit
        self._console = _console(stderr=True)
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(30),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=self._console,
            transient=True,
            refresh_per_second=4,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("Starting", total=None, note="")
        self._budget: Budget | None = None
        self._first: tuple[float, int] | None = None
        self._spent, self._next_account, self._next_line = "", 0.0, 0.0

    def __enter__(self) -> "Progress":
        self._bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if not self._bar.disable:
            self._bar.stop()

    def committed(self, budget: Budget) -> None:
        self._budget = budget
        self._on_commit()

    def began(self, activity: str) -> None:
        self._bar.remove_task(self._task)
        self._task = self._bar.add_task(activity, total=None, note="")

    def trained(self, member: int, step: int) -> None:
        assert self._budget is not None
        steps, now = self._budget.plan.steps, time.monotonic()
        done, total = member * steps + step, self._budget.members * steps
        self._first = self._first or (now, done)
        wants_line = self._bar.disable and (now >= self._next_line or done == total)
        if wants_line or done == total or (not self._bar.disable and now >= self._next_account):
            self._spent = _spent(self._budget, member, step)
            pause = (time.monotonic() - now) / _ACCOUNTING_TIME_SHARE
            self._next_account = now + min(pause, _LONGEST_ACCOUNTING_PAUSE)
        note = f"step {done}/{total}, {self._spent}"
        if self._first[1] < done < total:
            left = (now - self._first[0]) / (done - self._first[1]) * (total - done)
            note += f", {duration(left)} left"
        self._bar.update(self._task, description="Training", completed=done, total=total, note=note)
        if wants_line:
            self._console.print(f"Training: {note}")
            self._next_line = now + _SECONDS_BETWEEN_LINES


def _spent(budget: Budget, member: int, step: int) -> str:
    if not budget.private:
        return "NOT PRIVATE"
    finished = [budget.plan.event] * min(member, budget.runs)
    current = [dataclasses.replace(budget.plan, steps=step).event] if member < budget.runs else []
    events = finished + current
    events += [budget.discovery] if budget.discovery else []
    return f"ε spent {accounting.epsilon_of(events, budget.delta, budget.accountant):.2f}"


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


def show_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, title in enumerate(header):
        table.add_column(title, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(cell_text, row))
    _console().print(table, soft_wrap=False)


def show_plan(privacy: Privacy) -> None:
    print(f"Privacy: {privacy}")
    if privacy.noise_multiplier is None:
        return
    clip = "none" if privacy.l2_norm_clip is None else f"{privacy.l2_norm_clip:g}"
    runs = f" × {privacy.runs} runs" if privacy.runs > 1 else ""
    print(
        f"Plan: noise multiplier σ = {privacy.noise_multiplier:.5g}, {privacy.steps} steps{runs}, "
        f"expected batch {privacy.expected_batch_size:g} (q = {privacy.sampling_prob:.4g}), "
        f"clip norm {clip}"
    )


def show_summary(summary: Mapping[str, Any], folder: Path) -> None:
    methods = {
        k: v
        for k, v in summary["methods"].items()
        if k == summary["score"] or k != summary["method"]
    }
    if methods:
        show_table(
            ["Method", "Accuracy", "Normalized score", "AURC"],
            (
                [
                    name + " *" * (name == summary["score"]),
                    m["accuracy"],
                    m["normalized_score"],
                    m["aurc"],
                ]
                for name, m in methods.items()
            ),
        )
        print()
    test, selection = summary["test"], summary["selection"]
    if selection and test["coverage"] is not None:
        accuracy = test["selective_accuracy"]
        print(
            f"Test split: * answers {test['coverage']:.1%} of inputs"
            + ("" if accuracy is None else f", and {accuracy:.1%} of its answers are right")
        )
    if selection and selection["target_risk"]:
        print(
            f"Certified: at most {selection['target_risk']:.3%} errors on accepted inputs, with "
            f"confidence {selection['confidence']:g}".replace(".000%", "%")
        )
    show_plan(Privacy(**summary["privacy"]))
    if pate := summary["pate"]:
        print("PATE: {teachers} teachers answered {answered} of {queries} queries".format(**pate))
    updates, charged = min(summary["training"]["updates"]), summary["privacy"]["steps"]
    if updates < charged:
        print(f"Saved steps were lost: {charged} were charged, and {updates} updates made")
    if summary["pushed_version"]:
        print(f"Pushed: {folder / 'serving' / str(summary['pushed_version'])}")
    print(f"Report: {folder / ('report.html' if test else 'privacy.json')}")


def show_forecast(forecast: "Forecast", target: Target) -> None:
    print("Dry run: nothing was spent.")
    show_plan(forecast.privacy)
    print(f"Model: {forecast.family}, with no unsafe layers; {forecast.engine} engine")
    print(f"Estimated training time: {duration(forecast.seconds)}")
    verdict = (
        "; enough to try --target_risk" if target.target_risk and not forecast.problems else ""
    )
    print(f"Calibration: about {forecast.calibration_rows:,.0f} records{verdict}")
