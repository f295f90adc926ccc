"""A charge: the permission to run one mechanism, and the only source of its noise.

A charge for private data comes from `Account.begin` alone, which has found that very mechanism in
the ledger. So the noise that is added cannot differ from the noise that is paid for. Data that
needs no protection gets its charge from `free`, and must say why.
"""

import dataclasses
import enum
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import numpy as np

from tfdpsc import files
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.events import BestOf, Event, Gaussian, Part, Plan
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.pate import Aggregation, Aggregator
from tfdpsc.privacy.randomness import Randomness

if TYPE_CHECKING:
    from tfdpsc.privacy.ledger import Ledger

Mechanism = TypeVar("Mechanism", Plan, Gaussian, BestOf, Aggregation)


class Reason(enum.Enum):
    """Why a mechanism needs no entry of its own in the ledger."""

    PUBLIC_DATA = "the data was declared public"
    SYNTHETIC_ROWS = "the rows are synthetic"
    RELEASED_LABELS = "the inputs are public, and their labels were paid for"
    OWNER_ONLY = "the result may warn or refuse, and is never shipped"
    CHIEF_PAYS = "the chief's ledger holds this run, and the noise is the chief's"


@dataclasses.dataclass(frozen=True)
class Meter:
    """The count of an entry's steps whose results may have been seen, in each ledger that holds it.

    That of a free charge has no ledger, and stays at `start`.
    """

    ledgers: Sequence["Ledger"] = ()
    entry: str = ""
    start: int = 0

    def released(self) -> int:
        entries = (ledger.read().entries.get(self.entry) for ledger in self.ledgers)
        return max((entry.steps_released for entry in entries if entry), default=self.start)

    def advance(self, before: int, after: int) -> None:
        """Marks the entry as started, and its steps up to `after` as released."""
        for ledger in self.ledgers:
            with ledger.editing() as state:
                entry = ledger.entry_in(state, self.entry, before)
                advanced = dataclasses.replace(entry, started=True, steps_released=after)
                state.entries = state.entries | {self.entry: advanced}


@dataclasses.dataclass(frozen=True)
class Charge(Generic[Mechanism]):
    """One mechanism that may now run.

    Attributes:
        mechanism: Its noise, sampling and number of steps.
        part: The units that it may read.
        meter: Must advance before a result reaches the disk.
        randomness: For its noise and its sampling.
    """

    mechanism: Mechanism
    part: Part
    meter: Meter
    randomness: Randomness

    def histograms(self: "Charge[Gaussian]") -> GaussianBudget:
        """Returns the whole release, to be shared among noisy counts. Ask only once."""
        event = self.mechanism
        # Replacing a unit can bring one rare key in and take another out.
        delta = event.delta / (2 if event.replace_one else 1)
        return GaussianBudget(event.noise_multiplier, delta, self.randomness)

    def aggregator(self: "Charge[Aggregation]") -> Aggregator:
        """Returns what answers PATE's queries, up to the charged caps. Ask only once."""
        return Aggregator(self.mechanism, self.randomness)

    def trial(self: "Charge[BestOf]", plan: Plan, part: Part) -> "Charge[Plan]":
        """Returns the charge for one trial of a search, which must be among its candidates."""
        if plan.event not in self.mechanism.candidates:
            raise ValueError(f"{plan.event} is none of the search's candidates.")
        return Charge(plan, part, Meter(), self.randomness)

    def release_once(self, path: Path, release: Callable[[], Mapping[str, Any]]) -> None:
        """Writes a release as JSON, unless an interrupted attempt has already written it."""
        if path.exists():
            self.meter.advance(1, 1)
            return
        if self.meter.released():
            raise InputError(
                f"{path} was paid for and is gone. Restore it, or delete {path.parent} to make "
                "the release, and pay for it, again."
            )
        content = release()
        self.meter.advance(0, 0)
        files.write_json(path, content, files.OWNER_ONLY, indent=None)
        try:
            self.meter.advance(0, 1)
        except UnmetError:  # A copy of this folder has used the same charge meanwhile.
            path.unlink()
            raise


def free(
    mechanism: Mechanism,
    reason: Reason,
    randomness: Randomness | None = None,
    part: Part | None = None,
    released: int = 0,
) -> Charge[Mechanism]:
    """Returns a charge that no ledger records. Search for `Reason` to find every use.

    Args:
        mechanism: What will run.
        reason: Why it needs no entry.
        randomness: By default, the operating system's.
        part: By default, all units.
        released: The steps of a run that are done already.
    """
    part = part or Part(reason.name)
    return Charge(mechanism, part, Meter(start=released), randomness or Randomness())


def exact_counts(reason: Reason) -> GaussianBudget:
    """Returns a release that adds no noise."""
    return free(Gaussian(0.0), reason).histograms()


def event_of(mechanism: Plan | Gaussian | BestOf | Aggregation, is_private: bool = True) -> Event:
    """Returns what the ledger records for a mechanism. Replayable noise counts as none."""
    event = mechanism if isinstance(mechanism, Gaussian | BestOf) else mechanism.event
    return event if is_private else Gaussian(0.0, 1.0, event.steps, 0.0, event.replace_one)


class StepNoise:
    """Adds a charged plan's noise to sums on the host. Call each method once a step.

    A step releases the sum of clipped gradients and, under some plans, one or two sums of numbers
    from the same batch. Gaussian releases compose by adding 1/σ², so with shares that sum to 1 they
    are together one Gaussian mechanism with the plan's σ (Andrew et al., 2021, Theorem 1).

    Args:
        charge: Gives σ, the clip norm and the shares.
        shared: In place of the charge's own, the source that all workers draw from alike.
    """

    def __init__(self, charge: Charge[Plan], shared: Randomness | None = None) -> None:
        self.plan, self._randomness = charge.mechanism, shared or charge.randomness

    def noisy_sum(self, total: np.ndarray) -> np.ndarray:
        """Releases a sum that one unit moves by at most the clip norm."""
        return self._randomness.noised(total, self.plan.gradient_stddev)

    def bits_for_gradients(self, memory: np.ndarray) -> Callable[[], None]:
        """In place of `noisy_sum`: a job that writes the bits for a device's noise."""
        return self._randomness.filling(memory)

    def noisy_clip_count(self, count: float) -> float:
        """Releases the adaptive clip's count, to which a unit adds ½ or −½."""
        stddev = self.plan.noise_multiplier / math.sqrt(self.plan.clip_share) / 2
        return float(self._randomness.noised(count, stddev))

    def noisy_statistic(self, total: float) -> float:
        """Releases a sum to which a unit adds from 0 to 1. The plan must have a share for it."""
        stddev = self.plan.noise_multiplier / math.sqrt(self.plan.statistic_share)
        return float(self._randomness.noised(total, stddev))
