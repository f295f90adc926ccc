"""Made-up decisions, with no model behind them."""

import numpy as np
from scipy import special

from tfdpsc.evaluation.performance import Outcomes

CLASSES = ("no", "yes")


def answering(labels, prediction, people=None, classes=CLASSES):
    """Outcomes whose probabilities are each class's share."""
    labels = np.asarray(labels, int)
    shares = np.bincount(labels[labels >= 0], minlength=len(classes)) / max(len(labels), 1)
    probabilities = np.tile(shares, (len(labels), 1))
    return Outcomes.of(classes, labels, probabilities, np.asarray(prediction), people)


def rare_outcome(rows, seed=0, rule_out=0.04, rule_in=0.14, scale=1.0):
    """About 9% are `yes`. The stated probability is `scale` times the true one."""
    generator = np.random.default_rng(seed)
    chance = special.expit(generator.normal(-2.8, 1.2, rows))
    labels = (generator.random(rows) < chance).astype(int)
    prediction = np.select([chance < rule_out, chance > rule_in], [0, 1], -1)
    return Outcomes.of(CLASSES, labels, np.c_[1 - scale * chance, scale * chance], prediction)
