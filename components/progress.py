"""A run's progress: a bar in a terminal or a notebook, and elsewhere a line now and then."""

import contextlib
import dataclasses
import math
import sys
import time
import warnings
from collections.abc import Callable
from typing import Any

from tqdm.contrib import DummyTqdmFile
from tqdm.std import EMA, TqdmWarning

from tfdpsc.components.run import Observer
from tfdpsc.evaluation import tables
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


def forecast_text(forecast: Any) -> str:
    """Describes a dry run's `Forecast`, for a command and for `fit`."""
    facts = {
        "Privacy": str(forecast.privacy),
        "Limit": f"ε = {forecast.limit:g} in all",
        "Plan": tables.plan_text(forecast.privacy),
        "Model": f"{forecast.family}, with no unsafe layers; {forecast.engine} engine",
        "Estimated training time": duration(forecast.seconds),
        "Calibration": f"about {rows:,.0f} records" if (rows := forecast.calibration_rows) else "",
        "Problems": " ".join(forecast.problems),
    }
    return tables.listing("Dry run: nothing was spent.", facts)


class Progress(Observer):
    """An observer that shows the activity, the ε spent and the time left on standard error.

    Attributes:
        budget: The run's, once it is reserved.
        figures: Public figures to show after ε, each behind a comma.
    """

    budget: Budget
    figures = ""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet, self._stack = quiet, contextlib.ExitStack()
        self._bar: Any = None
        self._training: tuple[int, int] | None = None  # The member, and the steps done in all.
        self.began("Starting")

    def __enter__(self) -> "Progress":
        if not self._quiet and (sys.stderr.isatty() or "ipykernel" in sys.modules):
            bar = tqdm(total=1, desc=self._activity, bar_format="{desc}", leave=False)
            self._bar = self._stack.enter_context(bar)
            self._stack.callback(setattr, bar, "n", 1)  # Or a notebook keeps it, in red.
            # A warning is then written above the bar, and not into it.
            self._stack.enter_context(contextlib.redirect_stderr(DummyTqdmFile(sys.stderr)))
        return self

    def __exit__(self, error: object, *_: object) -> None:
        self._stack.close()
        if error is None:
            self._end_training()

    def committed(self, budget: Budget) -> None:
        self.budget, self._total_steps = budget, budget.members * budget.plan.steps

    def began(self, activity: str) -> None:
        if self._training and self._training[1] == self._total_steps:
            self._end_training()
        self._activity, self._latest = activity, (time.monotonic(), math.inf)
        self._pace = EMA()  # Recent seconds for each step: what a resumed run had done flies by.
        self._next_update = time.monotonic() + (_LINE_PAUSE if self._bar is None else _BAR_PAUSE)
        self._draw(activity, 0, "{desc}")

    def encoded(self, percent: int) -> None:
        if percent in (0, 100):
            self.began(self._activity)
        self._advance(self._activity, percent, 100, lambda: f"{percent}% of the records encoded")

    def trained(self, member: int, step: int) -> None:
        done, total = member * self.budget.plan.steps + step, self._total_steps
        if self._training is None:
            self._next_update = 0.0
        self._training = member, done
        self._advance("Training", done, total, lambda: f"step {done}/{total}, {self._spent(step)}")

    def _advance(self, activity: str, done: int, total: int, note_of: Callable[[], str]) -> None:
        """Notes the pace, and shows how far the activity has come if that is due."""
        now, (then, before) = time.monotonic(), self._latest
        if done > before:
            self._pace((now - then) / (done - before))
        if done != before:
            self._latest = now, done
        if self._quiet or now < self._next_update or done == total:
            return
        pace = self._pace()
        note = note_of() + (f", {duration(pace * (total - done))} left" if pace else "")
        if self._bar is None:
            print(f"{activity}: {note}", file=sys.stderr)
        self._draw(activity, done / total, "{desc} |{bar}| " + note)
        pause = min(_BAR_PAUSE + (time.monotonic() - now) / _UPDATE_TIME_SHARE, 5)
        self._next_update = now + (_LINE_PAUSE if self._bar is None else pause)

    def _draw(self, activity: str, share: float, layout: str) -> None:
        if self._bar is not None:
            self._bar.n, self._bar.bar_format = share, layout
            self._bar.set_description_str(activity)

    def _end_training(self) -> None:
        """Leaves a last line. A run that stops early is charged in full, and says so."""
        if self._training and not self._quiet:
            done, total = self._training[1], self._total_steps
            spent = self._spent(self.budget.plan.steps)
            early = " (stopped early, and charged in full)" * (done < total)
            print(f"Training: step {done}/{total}{early}, {spent}", file=sys.stderr)
        self._training = None

    def _spent(self, step: int) -> str:
        """Says what is spent once the member in training has come this far."""
        budget, member = self.budget, self._training[0] if self._training else 0
        if not budget.private:
            return f"NOT PRIVATE{self.figures}"
        runs = [budget.plan] * member + [dataclasses.replace(budget.plan, steps=step)]
        events = [plan.event for plan in runs[: budget.runs]]
        events += [budget.discovery] if budget.discovery else []
        epsilon = accounting.epsilon_of(events, budget.delta, budget.accountant)
        return f"ε spent {epsilon:.2f}{self.figures}"
