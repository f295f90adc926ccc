"""Softmax response: one minus the top probability."""

import dataclasses
from collections.abc import Sequence

from tfdpsc.selection.methods.base import ScoredLogits, doubt, top_margin
from tfdpsc.selection.methods.trained_model import ModelOutputs


@dataclasses.dataclass(frozen=True)
class SoftmaxResponse:
    """Scores by 1 − the top probability of one member (Geifman and El-Yaniv, 2017)."""

    member: int = 0
    bound: float = 1.0

    def __call__(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        logits = members[self.member].logits
        return ScoredLogits(logits, doubt(top_margin(logits)))
