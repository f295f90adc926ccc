"""Logits are reduced a block at a time, and the size of a block changes nothing."""

import numpy as np
import pytest

from tests.selection import worlds
from tfdpsc.selection import choice, noisy_counts
from tfdpsc.selection.settings import Target


@pytest.mark.parametrize(
    "target",
    [Target(target_class_risk=("0.3",)), Target(target_precision=("0.7",), target_risk=0.2)],
)
def test_the_release_and_the_answers_are_the_same_in_small_blocks(target, monkeypatch):
    world = worlds.many(4, 2.0)
    world.logits[::50] = np.nan

    def released_and_served():
        release = world.whole_release(target, 3000, 1.0, 0, rows=1 + np.arange(worlds.POINTS) % 2)
        return release, world.served(choice.choose(release, target, ["sr"]))

    whole, served = released_and_served()
    monkeypatch.setattr(noisy_counts, "_VALUES_AT_ONCE", 4 * 333)
    in_blocks, served_in_blocks = released_and_served()
    for layout, counts in whole.pooled.items():
        assert np.array_equal(in_blocks.pooled[layout].totals, counts.totals)
    assert in_blocks.gaps["values"] == pytest.approx(whole.gaps["values"], abs=0.01)
    assert np.array_equal(served_in_blocks["prediction"], served["prediction"])
