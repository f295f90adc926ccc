"""A run's progress: a bar in a terminal or a notebook, and elsewhere a line now and then."""

import contextlib
import dataclasses
import sys
import time
import warnings
from typing import Any

from tqdm.contrib import DummyTqdmFile
from tqdm.std import EMA, TqdmWarning

from tfdpsc.components.run import Observer
from tfdpsc.privacy import accounting
from tfdpsc.privacy.budget import Budget

with warnings.catch_warnings():  # A notebook without widgets gets a bar of text, and no complaint.
    warnings.simplefilter("ignore", TqdmWarning)
    from tqdm.auto import tqdm

_BAR_PAUSE, _LINE_PAUSE = 0.1, 15.0  # The seconds between two updates.
_UPDATE_TIME_SHARE = 0.02  # An accountant may be slow, and must not slow the training.


def duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"


class Progress(Observer):
    """An observer that shows the activity, the ε spent and the time left on standard error.

    Attributes:
        budget: The run's, once it is reserved.
    """

    budget: Budget

    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._stack = quiet, contextlib.ExitStack()
        self._bar: Any = None
        self._training: tuple[int, int] | None = None  # The member, and the steps done in all.
        self._activity, self._next_update = "", 0.0
        self._restart()

    def __enter__(self) -> "Progress":
        if not self._quiet and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            bar = tqdm(total=1, desc="Starting", bar_format="{desc}", leave=False)
            self._bar = self._stack.enter_context(bar)
            # A warning is then written above the bar, and not into it.
            self._stack.enter_context(contextlib.redirect_stderr(DummyTqdmFile(sys.stderr)))
        return self

    def __exit__(self, error: object, *_: object) -> None:
        if self._bar is not None:
            self._bar.n = 1  # A notebook would keep an unfinished bar, in red.
        self._stack.close()
        if error is None:
            self._end_training()

    def committed(self, budget: Budget) -> None:
        self.budget = budget

    def began(self, activity: str) -> None:
        if self._training and self._training[1] == self._total_steps():
            self._end_training()
        self._activity = activity
        self._restart()
        self._draw(activity, 0, "{desc}")

    def encoded(self, percent: int) -> None:
        if percent == 0:
            self._restart()
            self._next_update = time.monotonic() + self._pause()
        if percent == 100:
            self.began(self._activity)
        elif self._is_due(percent):
            self._show(self._activity, percent, 100, f"{percent}% of the records encoded")

    def trained(self, member: int, step: int) -> None:
        done, total = member * self.budget.plan.steps + step, self._total_steps()
        if self._training is None:
            self._next_update = 0.0
        self._training = member, done
        if self._is_due(done) and done < total:
            start, spent = time.monotonic(), self._spent_by(member, step)
            cost = time.monotonic() - start
            self._show("Training", done, total, f"step {done}/{total}, {spent}{self.figures()}")
            self._next_update = max(self._next_update, start + min(cost / _UPDATE_TIME_SHARE, 5))

    def figures(self) -> str:
        """Returns public figures to show after ε, each behind a comma."""
        return ""

    def _pause(self) -> float:
        return _LINE_PAUSE if self._bar is None else _BAR_PAUSE

    def _restart(self) -> None:
        self._latest: tuple[float, int] | None = None
        self._pace = EMA()  # Recent seconds for each step: what a resumed run had done flies by.

    def _is_due(self, done: int) -> bool:
        """Notes the pace, and returns whether it is time for an update."""
        now = time.monotonic()
        if self._latest and done > self._latest[1]:
            self._pace((now - self._latest[0]) / (done - self._latest[1]))
        if not self._latest or done != self._latest[1]:
            self._latest = now, done
        return not self._quiet and now >= self._next_update

    def _show(self, activity: str, done: int, total: int, note: str) -> None:
        if pace := self._pace():
            note += f", {duration(pace * (total - done))} left"
        if self._bar is None:
            print(f"{activity}: {note}", file=sys.stderr)
        self._draw(activity, done / total, "{desc} |{bar}| " + note)
        self._next_update = time.monotonic() + self._pause()

    def _draw(self, activity: str, share: float, layout: str) -> None:
        if self._bar is not None:
            self._bar.n, self._bar.bar_format = share, layout
            self._bar.set_description_str(activity)

    def _end_training(self) -> None:
        """Leaves a last line. A run that stops early is charged in full, and says so."""
        if self._quiet or self._training is None:
            return
        (member, done), total, self._training = self._training, self._total_steps(), None
        early = " (stopped early, and charged in full)" * (done < total)
        spent = self._spent_by(member, self.budget.plan.steps)
        print(f"Training: step {done}/{total}{early}, {spent}{self.figures()}", file=sys.stderr)

    def _total_steps(self) -> int:
        return self.budget.members * self.budget.plan.steps

    def _spent_by(self, member: int, step: int) -> str:
        budget = self.budget
        if not budget.private:
            return "NOT PRIVATE"
        events = [budget.plan.event] * min(member, budget.runs)
        if member < budget.runs:
            events.append(dataclasses.replace(budget.plan, steps=step).event)
        events += [budget.discovery] if budget.discovery else []
        return f"ε spent {accounting.epsilon_of(events, budget.delta, budget.accountant):.2f}"
