"""Shows how a run gets on: in a terminal, in a notebook, or as lines on standard error."""

import dataclasses
import html
import importlib
import time
from typing import Any

from rich import progress
from rich.console import Console

from tfdpsc.components.run import Observer
from tfdpsc.privacy import accounting
from tfdpsc.privacy.budget import Budget

_ACCOUNTING_TIME_SHARE = 0.02
_LONGEST_ACCOUNTING_PAUSE = 5.0


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class _Display:
    """Where progress goes. This one shows nothing.

    Attributes:
        pause: The seconds between two updates of one activity.
    """

    pause = float("inf")

    def show(self, activity: str, done: int = 0, total: int | None = None, note: str = "") -> None:
        """Shows an activity and, if its `total` is known, how far it has come."""

    def close(self, last_line: str) -> None:
        """Takes down what was shown, and leaves a line if one is given."""


class _Lines(_Display):
    pause = 15.0

    def __init__(self, console: Console) -> None:
        self._console, self._printed = console, {""}

    def show(self, activity: str, done: int = 0, total: int | None = None, note: str = "") -> None:
        if total is not None:
            self.close(f"{activity}: {note}")

    def close(self, last_line: str) -> None:
        if last_line not in self._printed:
            self._console.print(last_line)
            self._printed.add(last_line)


class _Bar(_Display):
    pause = 0.1

    def __init__(self, console: Console) -> None:
        self._bar = progress.Progress(
            progress.SpinnerColumn(),
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(30),
            progress.TextColumn("{task.fields[note]}", markup=False),
            console=console,
            transient=True,
            refresh_per_second=4,
        )
        self._task = self._bar.add_task("Starting", total=None, note="")
        self._bar.start()

    def show(self, activity: str, done: int = 0, total: int | None = None, note: str = "") -> None:
        if total is None:  # An update cannot make a bar endless again.
            self._bar.remove_task(self._task)
            self._task = self._bar.add_task(activity, total=None, note=note)
        self._bar.update(self._task, description=activity, completed=done, total=total, note=note)

    def close(self, last_line: str) -> None:
        self._bar.stop()
        if last_line:
            self._bar.console.print(last_line)


class _Cell(_Display):
    """One notebook output that is rewritten. Unlike rich's own, it needs no widgets."""

    pause = 0.25

    def __init__(self) -> None:
        display = importlib.import_module("IPython.display").display
        self._output: Any = display({"text/plain": ""}, raw=True, display_id=True)

    def show(self, activity: str, done: int = 0, total: int | None = None, note: str = "") -> None:
        bar = f'<progress value="{done}" max="{total}">' if total else "<progress>"
        text = f"{activity}: {note}" if note else activity
        shown = {"text/plain": text, "text/html": f"{bar}</progress> {html.escape(text)}"}
        self._output.update(shown, raw=True)

    def close(self, last_line: str) -> None:
        self._output.update({"text/plain": last_line}, raw=True)


class Progress(Observer):
    """A bar with ε spent and time left. Without a terminal or a notebook, a line now and then.

    Attributes:
        budget: The run's, once it is reserved.
    """

    def __init__(self, quiet: bool = False) -> None:
        self.budget: Budget | None = None
        self._quiet, self._display = quiet, _Display()
        self._first: tuple[float, int] | None = None
        self._last: tuple[int, int] | None = None
        self._spent, self._next_account, self._next_update = "", 0.0, 0.0
        self._activity, self._last_percent, self._next_pass_update = "", (0.0, 0), 0.0

    def __enter__(self) -> "Progress":
        console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        if self._quiet:
            return self
        if console.is_jupyter:
            self._display = _Cell()
        else:
            self._display = _Bar(console) if console.is_terminal else _Lines(console)
        return self

    def __exit__(self, error: object, *_: object) -> None:
        has_trained = self._last is not None and error is None
        self._display.close(f"Training: {self._last_note()}" if has_trained else "")

    def committed(self, budget: Budget) -> None:
        self.budget = budget

    def began(self, activity: str) -> None:
        if self._last is not None and len(set(position := self._position(*self._last))) == 1:
            self._display.show("Training", *position, self._last_note())
        self._activity = activity
        self._display.show(activity)

    def encoded(self, percent: int) -> None:
        now, (then, before) = time.monotonic(), self._last_percent
        if percent == 0:
            self._last_percent, self._next_pass_update = (now, 0), now + self._display.pause
        if percent == 0 or percent <= before:
            return
        self._last_percent = now, percent
        if percent == 100:
            self._display.show(self._activity)
        elif now >= self._next_pass_update:
            # The latest pace, as what an interrupted run had done goes by at once.
            left = duration((now - then) / (percent - before) * (100 - percent))
            note = f"{percent}% of the records encoded, {left} left"
            self._display.show(self._activity, percent, 100, note)
            self._next_pass_update = now + self._display.pause

    def trained(self, member: int, step: int) -> None:
        if self._quiet:
            return
        now, (done, total) = time.monotonic(), self._position(member, step)
        self._first, self._last = self._first or (now, done), (member, step)
        if now < self._next_update or done == total:
            return
        if now >= self._next_account:
            is_first, self._spent = not self._spent, self._spent_by(member, step)
            # The first call is slow only because it imports the accountant.
            pause = 0.0 if is_first else (time.monotonic() - now) / _ACCOUNTING_TIME_SHARE
            self._next_account = now + min(pause, _LONGEST_ACCOUNTING_PAUSE)
        note = f"step {done}/{total}, {self._spent}{self.figures()}"
        if self._first[1] < done:
            left = (now - self._first[0]) / (done - self._first[1]) * (total - done)
            note += f", {duration(left)} left"
        self._display.show("Training", done, total, note)
        self._next_update = now + self._display.pause

    def figures(self) -> str:
        """Returns public figures to show after ε, each behind a comma."""
        return ""

    def _last_note(self) -> str:
        """A run that stops early is charged for its whole plan, and must not claim less."""
        assert self.budget is not None and self._last is not None
        member, _ = self._last
        done, total = self._position(*self._last)
        spent = self._spent_by(member, self.budget.plan.steps)
        early = " (stopped early, and charged in full)" * (done < total)
        return f"step {done}/{total}{early}, {spent}{self.figures()}"

    def _position(self, member: int, step: int) -> tuple[int, int]:
        assert self.budget is not None
        steps = self.budget.plan.steps
        return member * steps + step, self.budget.members * steps

    def _spent_by(self, member: int, step: int) -> str:
        budget = self.budget
        assert budget is not None
        if not budget.private:
            return "NOT PRIVATE"
        events = [budget.plan.event] * min(member, budget.runs)
        if member < budget.runs:
            events.append(dataclasses.replace(budget.plan, steps=step).event)
        events += [budget.discovery] if budget.discovery else []
        return f"ε spent {accounting.epsilon_of(events, budget.delta, budget.accountant):.2f}"
