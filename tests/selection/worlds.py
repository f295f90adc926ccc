"""Simulated models whose true error rates are known, and their way through release and choice."""

import dataclasses

import numpy as np
from scipy import special, stats

from tfdpsc.data import splits
from tfdpsc.data.records import Records
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.selection import noisy_counts, rules
from tfdpsc.selection.population import Subgroups
from tfdpsc.selection.release import LabelledLogits, Release, make_release

POINTS = 4000
NORMAL = stats.norm.ppf((np.arange(POINTS) + 0.5) / POINTS)
# Every second point is in the first subgroup.
SUBGROUPS = ("even", "odd", "other")


@dataclasses.dataclass(frozen=True)
class World:
    """Equally likely points: their logits, and the chance of each class and then of none.

    Attributes:
        has_people: Whether a person has up to 3 equal rows if the model is right, and else 1.
    """

    logits: np.ndarray
    chances: np.ndarray
    has_people: bool = False
    subgroups: np.ndarray = dataclasses.field(default_factory=lambda: np.arange(POINTS) % 2)

    @property
    def classes(self):
        return [f"c{k}" for k in range(self.logits.shape[1])]

    def draw(self, units, seed):
        generator = np.random.default_rng(seed)
        points = generator.integers(0, POINTS, units)
        labels = (self.chances.cumsum(axis=1)[points] < generator.random((units, 1))).sum(axis=1)
        return points, np.where(labels < len(self.classes), labels, -1)

    @property
    def score(self):
        return (1 - special.softmax(self.logits.astype(float), axis=1).max(axis=1)).astype("f")

    def whole_release(self, target, units, noise, seed, rows=None):
        """All that a Calibrator releases. `rows` gives each point's number of rows."""
        (points, labels), randomness = self.draw(units, seed), Randomness(str(seed))
        logits, counts = self.logits[points], None if rows is None else rows[points]
        stored = make_release(
            {"sr": (self.score[points], logits.argmax(axis=1) == labels)},
            {"sr": 1.0},
            "sr",
            LabelledLogits(self.classes, logits, labels, row_counts=counts),
            target,
            units,
            GaussianBudget(noise, 0.0, randomness),
            randomness,
        )
        return Release.from_json(stored, units)

    def served(self, decision):
        return rules.rule_of(decision).apply(self.logits, self.score)

    def release(self, target, units, noise, seed):
        (points, labels), randomness = self.draw(units, seed), Randomness(str(seed))
        if self.has_people:
            is_easy = self.logits[points].argmax(axis=1) == labels
            people = np.repeat(np.arange(units), np.where(is_easy, 1 + points % 3, 1))
            rows = Records(np.zeros(len(people)), groups=people)
            drawn = people[splits.one_row_per_unit(rows, randomness)]
            points, labels = points[drawn], labels[drawn]
        names = SUBGROUPS if target.certify_by else ()
        budget, count = GaussianBudget(noise, 0.0, randomness), len(self.classes)
        drawn = self.logits[points], labels, self.subgroups[points] * bool(names), len(names) or 1
        shares = rules.rule_for(target, count).layouts(target, count)
        layouts = {
            name: noisy_counts.release_leads(name, *drawn, budget.part(share))
            for name, share in (shares or rules.layout_shares(target, count)).items()
        }
        division = Subgroups("g", names[:-1]) if names else None
        return Release({"sr": None}, layouts, units, self.classes, target.certify_by, division)

    def answers(self, decision):
        """The rules as the manual words them, with −1 for a rejection."""
        is_over = noisy_counts.leads_of(self.logits) > np.array(decision.class_thresholds)
        left = is_over.sum(axis=1)
        none = self.logits.argmax(axis=1) if decision.rule == "rule_out" else -1
        return np.where(left == 1, is_over.argmax(axis=1), np.where(left == 0, none, -1))

    def is_broken(self, answers, promise):
        """Whether a certificate is false of the population."""
        inside = np.ones(POINTS, bool)
        if promise["subgroup"]:
            inside = self.subgroups == SUBGROUPS.index(promise["subgroup"]["value"])
        k = promise["class"] and self.classes.index(promise["class"])
        if promise["kind"] == "class_risk":
            is_wrong = (answers >= 0) & (answers != k)
            return np.average(is_wrong[inside], weights=self.chances[inside, k]) > promise["bound"]
        inside &= answers == k if promise["kind"] == "precision" else answers >= 0
        right = self.chances[np.arange(POINTS), answers][inside]
        least = promise["bound"] if promise["kind"] == "precision" else 1 - promise["bound"]
        return inside.any() and right.mean() < least


def binary(seen, true=None, outside=0.0, **more):
    """A model that gives the log-odds `seen` where the truth is `true`."""
    p = special.expit(seen if true is None else true)
    chances = np.stack([1 - p, p, np.zeros(POINTS)], axis=1) * (1 - outside) + [0, 0, outside]
    return World(np.stack([np.zeros(POINTS), seen], axis=1).astype(np.float32), chances, **more)


def many(count, sharpness, rarity=0.0):
    """A calibrated model of `count` classes. `rarity` lowers the last one's logit."""
    generator = np.random.default_rng(0)
    logits = generator.normal(size=(POINTS, count))
    logits[np.arange(POINTS), np.arange(POINTS) // 2 % count] += sharpness
    logits[:, -1] -= rarity
    logits = (2 * logits).astype(np.float32)
    return World(logits, np.pad(special.softmax(logits.astype(float), axis=1), [(0, 0), (0, 1)]))
