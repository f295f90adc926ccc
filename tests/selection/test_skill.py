"""The skill that the gate reads: how often it is mistaken, and what one unit can move."""

import numpy as np
import pytest

from tfdpsc.evaluation import gate
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection.release import Release, release_skill, skill_share

NOISE = 4.05  # Of one release at ε = 1.
# The sizes of the calibration and the test split, the classes' shares, and a useful model's signal.
WORLDS = {
    "small table": (114, 57, [0.63, 0.37], 2.2),
    "ten classes": (360, 270, [0.1] * 10, 2.3),
    "rare outcome": (4000, 3000, [0.93, 0.07], 0.33),
    "lopsided classes": (1000, 750, [0.9, 0.07, 0.03], 1.0),
    "77 classes": (400, 300, [1 / 77] * 77, 2.0),
}


def verdicts(world, signals, count, offset=0.0):
    generator, randomness, shares = np.random.default_rng(0), Randomness("0"), WORLDS[world][2]

    def release(split, rows):
        labels = generator.choice(len(shares), rows, p=shares)
        clues = [
            generator.normal(size=(rows, len(shares))) + signal * np.eye(len(shares))[labels]
            for signal in signals
        ]
        logits = [max(s, 0.5) * x + np.log(shares) for s, x in zip(signals, clues, strict=True)]
        logits[0][:, 0] += offset
        budget = GaussianBudget(NOISE, 0, randomness).part(skill_share(split, NOISE, rows))
        return Release({}, {}, rows, skill=release_skill(labels, logits, budget, rows))

    sizes = dict(zip(("calibration", "test"), WORLDS[world], strict=False))
    for _ in range(count):
        yield gate.judge([release(*one) for one in sizes.items()], None, "record", {"version": 1})


def stopped(world, *signals, count=60, offset=0.0):
    return np.mean([bool(one.problems) for one in verdicts(world, signals, count, offset)])


@pytest.mark.parametrize("world", WORLDS)
def test_a_useful_model_passes_and_a_useless_one_is_stopped(world):
    assert stopped(world, WORLDS[world][3]) <= 0.05
    assert stopped(world, 0.0) >= 0.9


@pytest.mark.parametrize("world", ["ten classes", "lopsided classes"])
def test_a_clearly_worse_model_is_stopped_and_an_equal_one_passes(world):
    assert stopped(world, 0.7, 3.0) >= (0.9 if world == "ten classes" else 0.6)
    assert stopped(world, 2.3, 2.3) <= 0.1


def test_another_intercept_is_no_loss_of_skill():
    assert stopped("lopsided classes", 1.5, 1.5, offset=1.5) <= 0.1


class Recorder(GaussianBudget):
    """Adds no noise, and keeps each release in units of the noise that it is due."""

    def __init__(self):
        super().__init__(0.0, 0.0, Randomness("0"))
        self.seen = []

    def noisy(self, values, share, sensitivity=1.0):
        self.seen.append(np.ravel(values) * share**0.5 / sensitivity)
        return super().noisy(values, share, sensitivity)


@pytest.mark.parametrize("shares", [[0.5, 0.5], [0.8, 0.1, 0.1], [0.25] * 4])
@pytest.mark.parametrize("extreme", [1e30, np.nan, -np.inf])
def test_one_unit_moves_the_whole_release_by_at_most_one(shares, extreme):
    generator = np.random.default_rng(1)
    labels = generator.choice(len(shares), 2001, p=shares)
    logits = generator.normal(size=(2, 2001, len(shares)))
    logits[0, -1, 0] = extreme

    def released(rows):
        budget = Recorder()
        release_skill(labels[:rows], logits[:, :rows], budget, 2000)
        assert budget.share_left == pytest.approx(0)
        return np.concatenate(budget.seen)

    assert 0.5 < np.linalg.norm(released(2001) - released(2000)) <= 1 + 1e-9


if __name__ == "__main__":
    for name, (*_, signal) in WORLDS.items():
        rates = stopped(name, signal, count=1000), 1 - stopped(name, 0.0, count=1000)
        print(
            "{}: {:.1%} of useful models stopped, {:.1%} of useless ones passed".format(
                name, *rates
            )
        )
