"""Deep ensemble with SCTD: the ensemble's prediction, and the mean of its members' scores."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfdpsc.selection.methods.base import ScoredLogits
from tfdpsc.selection.methods.deep_ensemble import DeepEnsemble
from tfdpsc.selection.methods.sctd import Sctd, with_ties_broken
from tfdpsc.selection.methods.trained_model import ModelOutputs


@dataclasses.dataclass(frozen=True)
class EnsembleSctd:
    """Scores by the mean of each member's own SCTD score, and predicts as the ensemble does."""

    by_member: tuple[Sctd, ...]

    @property
    def bound(self) -> float:
        return max(sctd.bound for sctd in self.by_member)

    def __call__(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        logits = DeepEnsemble()(members).logits
        scores = [sctd.untied(e) for sctd, e in zip(self.by_member, members, strict=True)]
        score = tf.add_n(scores) / len(scores)
        if self.by_member[0].tie_break:
            step = min(sctd.tie_step for sctd in self.by_member) / len(scores)
            score = with_ties_broken(score, logits, step)
        return ScoredLogits(logits, score)
