"""The score of a network with one extra output ⊥, as Deep Gamblers and SAT train."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tfdpsc.selection.methods.base import ScoredLogits, doubt
from tfdpsc.selection.methods.trained_model import ModelOutputs


@dataclasses.dataclass(frozen=True)
class Abstention:
    """Scores by p_⊥, the probability that the network gives to abstaining."""

    bound: float = 1.0

    def __call__(self, members: Sequence[ModelOutputs]) -> ScoredLogits:
        logits, abstain = members[0].logits, members[0].outputs[:, -1]
        return ScoredLogits(logits, doubt(tf.reduce_logsumexp(logits, axis=1) - abstain))
