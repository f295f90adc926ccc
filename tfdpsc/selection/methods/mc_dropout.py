"""Monte-Carlo dropout, with masks that are the same for every row and every call."""

import dataclasses
from collections.abc import Sequence

from tfdpsc.selection.methods.base import ScoredLogits, doubt, log_mean_probabilities, top_margin
from tfdpsc.selection.methods.trained_model import ModelOutputs


@dataclasses.dataclass(frozen=True)
class MonteCarloDropout:
    """Scores by 1 − the top mean probability over dropout passes (Gal and Ghahramani, 2016)."""

    passes: int
    bound: float = 1.0

    def __call__(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        logits = log_mean_probabilities(members[0].dropped(self.passes))
        return ScoredLogits(logits, doubt(top_margin(logits)))
