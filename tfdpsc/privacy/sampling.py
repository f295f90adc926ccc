"""Draws the batches of DP-SGD, exactly as `Plan.event` accounts for them."""

import numpy as np

from tfdpsc.privacy.plan import Plan
from tfdpsc.privacy.randomness import Randomness


def draw_batch(
    plan: Plan, num_units: int, step: int, randomness: Randomness, epoch_key: str
) -> np.ndarray:
    """Returns the sorted indices of a step's batch, which may be empty.

    - `poisson`: each unit joins with probability q (Abadi et al., 2016).
    - `fixed`: a uniform sample without replacement, of exactly the batch size (Wang, Balle and
      Kasiviswanathan, 2019).
    - `shuffle`: in each epoch every unit joins one batch, chosen uniformly and independently.
      Cutting a permutation into equal batches would let one unit move all the others.

    Args:
        plan: Gives the scheme and q.
        num_units: How many there are.
        step: Counts from 1.
        randomness: The source of the draw.
        epoch_key: A secret that outlives a resume, so that no epoch is dealt twice.
    """
    if plan.sampling == "poisson":
        return np.flatnonzero(randomness.coins(num_units, plan.sampling_prob))
    if plan.sampling == "fixed":
        size = round(plan.expected_batch_size)
        if size > num_units * plan.sampling_prob * (1 + 1e-9):
            raise ValueError("There are fewer units than this plan's q was computed for.")
        return np.sort(np.argpartition(randomness.words(num_units), size - 1)[:size])
    epoch, batch = divmod(step - 1, plan.steps_per_epoch)
    dealt = Randomness(f"{epoch_key}/{epoch}").words(num_units)
    return np.flatnonzero(dealt % np.uint64(plan.steps_per_epoch) == batch)
