"""What was done with the data, as immutable records. ε is always computed from these."""

import dataclasses
import json
import math
from collections.abc import Mapping
from typing import Any, ClassVar, get_args

from tfdpsc.errors import (
    InputError,
    require_choice,
    require_count,
    require_fraction,
    require_positive,
)
from tfdpsc.privacy.settings import SAMPLERS

COHORT_STRIDE = 4  # The units of an update's j-th file lie in [4j, 4j + 1).
# The means that a step may release in place of a gradient, by their names in stored files.
MEANS = ("class_shares", "feature_mean", "accuracy_of_class_names")
CLASS_SHARES, FEATURE_MEAN, NAMES_ACCURACY = MEANS


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """`steps` Gaussian mechanisms, each on its own sample. A unit adds at most 1 to each.

    Attributes:
        noise_multiplier: σ. Zero stands for a use of the data without privacy.
        sampling_prob: Each unit's chance to take part in one step.
        steps: How many there are.
        delta: The chance that a thresholded release shows a key that one unit alone holds.
        replace_one: Whether neighbouring data sets differ by replacing a unit, and not by zeroing
            one out. Samples then have a fixed size, and a release moves by up to 2.
    """

    KIND: ClassVar[str] = "gaussian"

    noise_multiplier: float
    sampling_prob: float = 1.0
    steps: int = 1
    delta: float = 0.0
    replace_one: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.noise_multiplier < math.inf:
            raise InputError(
                f"noise_multiplier must be finite and not negative, but is {self.noise_multiplier}."
            )
        require_fraction("sampling_prob", self.sampling_prob, one=True)
        require_count("steps", self.steps)
        require_fraction("delta", self.delta, zero=True)

    def __str__(self) -> str:
        if self.noise_multiplier == 0:
            return "NOT PRIVATE"
        text = f"{self.steps} × Gaussian, σ = {self.noise_multiplier:.6g}"
        text += f", q = {self.sampling_prob:.6g}" if self.sampling_prob < 1 else ""
        return text + (f", own δ = {self.delta:.3g}" if self.delta else "")


@dataclasses.dataclass(frozen=True)
class Pure:
    """`steps` mechanisms that are each ε-private, but for a total chance of `delta`."""

    KIND: ClassVar[str] = "pure"
    replace_one: ClassVar[bool] = False

    epsilon: float
    steps: int = 1
    delta: float = 0.0

    def __post_init__(self) -> None:
        require_positive("epsilon", self.epsilon)
        require_count("steps", self.steps)
        require_fraction("delta", self.delta, zero=True)

    def __str__(self) -> str:
        own = f", own δ = {self.delta:.3g}" if self.delta else ""
        return f"{self.steps} × pure ε = {self.epsilon:.6g}{own}"


@dataclasses.dataclass(frozen=True)
class BestOf:
    """Only the best of a logarithmically distributed number of independent trials is released.

    In each trial, a unit meets one of the `candidates`.
    """

    KIND: ClassVar[str] = "best_of"
    delta: ClassVar[float] = 0.0
    steps: ClassVar[int] = 1

    candidates: tuple[Gaussian, ...]
    mean_trials: float

    def __post_init__(self) -> None:
        if not 1 < self.mean_trials <= 1000:
            raise InputError(f"trials must be above 1 and at most 1,000, not {self.mean_trials}.")
        if {(one.replace_one, one.delta) for one in self.candidates} != {(self.replace_one, 0)}:
            raise InputError("A search's candidates need one adjacency, and no δ of their own.")

    @property
    def replace_one(self) -> bool:
        return self.candidates[0].replace_one

    def __str__(self) -> str:
        return (
            f"the best of a random number of trials with mean {self.mean_trials:g}, each bounded "
            f"by the costliest of ({'; '.join(map(str, self.candidates))})"
        )


Event = Gaussian | Pure | BestOf
_KINDS = {kind.KIND: kind for kind in get_args(Event)}


def event_from_json(kind: str, **fields: Any) -> Any:
    """Refuses an event that it does not know, rather than count it as free."""
    if kind not in _KINDS:
        raise InputError(f"Cannot account for an event of kind {kind!r}. Upgrade tfdpsc.")
    if kind == BestOf.KIND:
        fields["candidates"] = tuple(Gaussian(**one) for one in fields["candidates"])
    return _KINDS[kind](**fields)


@dataclasses.dataclass(frozen=True)
class Part:
    """The units whose keyed hash, under the key named `partition`, lies in [low, high).

    Parts of one partition that do not overlap share no unit. Parts of different partitions may.
    A `unit` is a record or a person.
    """

    partition: str
    low: float = 0.0
    high: float = 1.0
    unit: str = "record"

    def __post_init__(self) -> None:
        if not self.low < self.high:
            raise InputError(f"A part must have low < high, but has {self.low} and {self.high}.")

    @property
    def cohort(self) -> int:
        """Which update brought these units, or 0 for those of the first run."""
        return int(self.low // COHORT_STRIDE)

    def holds(self, positions: Any) -> Any:
        """Says whether a position lies in this part, or which of an array of them do."""
        return (self.low <= positions) & (positions < self.high)

    def shard(self, index: int, count: int) -> "Part":
        """Returns one of `count` equally wide pieces."""
        edges = [self.low + (self.high - self.low) * i / count for i in range(count)] + [self.high]
        return dataclasses.replace(self, low=edges[index], high=edges[index + 1])


@dataclasses.dataclass(frozen=True)
class Spend:
    """One event, the part of the data that it read, and what it was for."""

    purpose: str
    event: Event
    part: Part

    def to_json(self) -> dict[str, Any]:
        stored = json.loads(json.dumps(dataclasses.asdict(self)))  # With lists for tuples.
        return stored | {"event": {"kind": self.event.KIND, **stored["event"]}}

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Spend":
        return cls(stored["purpose"], event_from_json(**stored["event"]), Part(**stored["part"]))


def is_same(one: Event, other: Event) -> bool:
    """Whether two events differ at most in the last bits of σ, as PATE's does between machines."""
    if isinstance(one, Gaussian) and isinstance(other, Gaussian):
        sigma = other.noise_multiplier
        if math.isclose(one.noise_multiplier, sigma, rel_tol=1e-14):
            one = dataclasses.replace(one, noise_multiplier=sigma)
    return one == other


@dataclasses.dataclass(frozen=True)
class Plan:
    """One run of DP-SGD.

    Attributes:
        sampling_prob: q, each unit's chance to be in a batch.
        steps: The steps that are charged.
        l2_norm_clip: C. None, for no clipping, is allowed only without noise.
        noise_multiplier: The σ that is accounted for. Zero means no privacy.
        expected_batch_size: q times the nominal number of units. Sums are divided by this.
        statistic_share: Where each step also releases a sum of values in [0, 1] from the same
            batch, its share of 1/σ². The two releases are then one Gaussian mechanism.
        sampling: `poisson`, `fixed` or `shuffle`. See `sampling.draw_batch`.
        clip_quantile: The quantile that an adaptive clip norm follows.
        clip_share: The share of 1/σ² for the count that adapts it.
    """

    sampling_prob: float
    steps: int
    l2_norm_clip: float | None
    noise_multiplier: float
    expected_batch_size: float
    statistic_share: float = 0.0
    sampling: str = "poisson"
    clip_quantile: float | None = None
    clip_share: float = 0.0

    def __post_init__(self) -> None:
        if self.event.noise_multiplier > 0 and self.l2_norm_clip is None:
            raise InputError("Noise protects nothing without clipping. Set l2_norm_clip.")
        if self.l2_norm_clip is not None:
            require_positive("l2_norm_clip", self.l2_norm_clip)
        require_positive("expected_batch_size", self.expected_batch_size)
        require_choice("sampling", self.sampling, SAMPLERS)
        require_fraction("statistic_share", self.statistic_share, zero=True)
        require_fraction("clip_share", self.clip_share, zero=self.clip_quantile is None)
        require_fraction("The gradient's share", self._gradient_share, one=True)

    @property
    def event(self) -> Gaussian:
        """What the run costs. Shuffled epochs get no amplification, and each counts in full."""
        if self.sampling == "shuffle":
            return Gaussian(self.noise_multiplier, 1.0, -(-self.steps // self.steps_per_epoch))
        replace_one = self.sampling == "fixed"
        return Gaussian(self.noise_multiplier, self.sampling_prob, self.steps, 0.0, replace_one)

    @property
    def gradient_stddev(self) -> float:
        """The noise on each coordinate of the summed gradient."""
        return self.noise_multiplier / math.sqrt(self._gradient_share) * (self.l2_norm_clip or 0.0)

    @property
    def _gradient_share(self) -> float:
        return 1 - self.statistic_share - self.clip_share

    @property
    def steps_per_epoch(self) -> int:
        """The batches that one shuffled epoch is dealt into."""
        return round(1 / self.sampling_prob)
