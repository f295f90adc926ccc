"""Deep ensemble: the softmax response of the members' mean probabilities."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfdpsc.selection.methods.base import ScoredLogits, doubt, log_mean_probabilities, top_margin
from tfdpsc.selection.methods.trained_model import ModelOutputs


@dataclasses.dataclass(frozen=True)
class DeepEnsemble:
    """Scores by 1 − the top mean probability over the members (Lakshminarayanan et al., 2017)."""

    bound: float = 1.0

    def __call__(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        logits = log_mean_probabilities(tf.stack([member.logits for member in members], axis=1))
        return ScoredLogits(logits, doubt(top_margin(logits)))
