"""Shows how a run gets on, on standard error."""

import dataclasses
import time

from rich import progress

from tfdpsc.components.orchestration.component import Observer
from tfdpsc.launch.cli.terminal import console, duration
from tfdpsc.privacy import accounting
from tfdpsc.privacy.planning.budget import Budget

_SECONDS_BETWEEN_LINES = 15.0
_ACCOUNTING_TIME_SHARE = 0.02
_LONGEST_ACCOUNTING_PAUSE = 5.0  # The first call is slow only because it imports the accountant.


class Progress(Observer):
    """A bar with ε spent and time left. Without a terminal, a line now and then."""

    def __init__(self) -> None:
        self._console = console(stderr=True)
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
