"""The plan of a run of DP-SGD: one object that drives the sampler, the noise and the accountant."""

import dataclasses
import math

from tfdpsc.errors import InputError, require_choice, require_fraction, require_positive
from tfdpsc.privacy.events import Gaussian
from tfdpsc.privacy.settings import SAMPLERS

# The means that a step may release in place of a gradient, by their names in stored files.
MEANS = ("class_shares", "feature_mean", "accuracy_of_class_names")
CLASS_SHARES, FEATURE_MEAN, NAMES_ACCURACY = MEANS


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
