"""What a model did with each row, and the shares of those rows with their intervals."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from scipy import special


@dataclasses.dataclass(frozen=True)
class Share:
    """A measured share.

    Attributes:
        value: None for a share of nothing.
        trials: How many independent draws it is worth, at least.
    """

    value: float | None
    trials: float

    def interval(self, miss: float = 0.05) -> tuple[float, float]:
        """Returns the Clopper–Pearson interval. Each end is wrong with a chance of `miss` / 2."""
        hits = (self.value or 0.0) * self.trials
        rest = self.trials - hits
        low = special.betaincinv(hits, rest + 1, miss / 2) if hits > 1e-9 else 0.0
        high = special.betaincinv(hits + 1, rest, 1 - miss / 2) if rest > 1e-9 else 1.0
        return float(low), float(high)


@dataclasses.dataclass(frozen=True, eq=False)
class Outcomes:
    """A model's decisions, with one entry for each row.

    Attributes:
        labels: The true class's index, or −1 for a label that is none of the classes.
        probabilities: [rows, classes].
        answers: The class that was answered or, for a rejected row, the likeliest one.
        people: A number for each row's person. Without people, each row has its own.
        weights: 1 to count rows. See `in_use` and `by_person`.
        candidates: Marks each row's short list, [rows, classes], if the model gives one.
        rows_per_person: The most rows of one person that the model's promises count.
        class_shares: The classes' shares in use, if they were declared.
    """

    classes: tuple[str, ...]
    labels: np.ndarray
    probabilities: np.ndarray
    answers: np.ndarray
    accepted: np.ndarray
    people: np.ndarray
    weights: np.ndarray
    candidates: np.ndarray | None = None
    rows_per_person: int = 1
    class_shares: Sequence[float] | None = None

    @classmethod
    def of(
        cls,
        classes: tuple[str, ...],
        labels: np.ndarray,
        probabilities: np.ndarray,
        prediction: np.ndarray,
        people: np.ndarray | None = None,
    ) -> "Outcomes":
        """Takes a model's outputs, in which the prediction −1 is a rejection."""
        accepted, rows = prediction >= 0, len(labels)
        answers = np.where(accepted, prediction, probabilities.argmax(axis=1))
        people = np.arange(rows) if people is None else people
        return cls(classes, labels, probabilities, answers, accepted, people, np.ones(rows))

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_right(self) -> np.ndarray:
        """Marks the rows whose answer is right, or would have been."""
        return self.answers == self.labels

    @property
    def is_listed(self) -> np.ndarray:
        """Marks the rows whose true class is among their candidates."""
        assert self.candidates is not None
        return self.candidates[np.arange(len(self)), self.labels] & (self.labels >= 0)

    def in_use(self) -> "Outcomes":
        """Weighs the classes up or down to their declared shares, if there are any."""
        if self.class_shares is None:
            return self
        sizes = self.confusion()[:-1].sum(axis=1)
        # A label outside the classes has the last place, and no share.
        scales = np.append(np.divide(self.class_shares, np.where(sizes, sizes, np.inf)), 0)
        weights = self.weights * scales[self.labels] / (scales.max() or 1.0)
        return dataclasses.replace(self, weights=weights, class_shares=None)

    def by_person(self) -> "Outcomes":
        """Weighs the rows as a certificate does, with at most `rows_per_person` for one person."""
        weights = np.minimum(self.rows_per_person / np.bincount(self.people)[self.people], 1)
        return dataclasses.replace(self, weights=weights).in_use()

    def take(self, rows: np.ndarray) -> "Outcomes":
        """Returns the marked rows, which keep their weights."""
        arrays = {name: v[rows] for name, v in vars(self).items() if isinstance(v, np.ndarray)}
        return dataclasses.replace(self, **arrays)

    def share(self, events: np.ndarray, among: np.ndarray | None = None) -> Share:
        """Returns the share of the rows, or of those marked in `among`, that are events.

        One person's rows are taken to be wholly alike, so an interval is never too narrow.
        """
        weights = self.weights if among is None else self.weights * among
        total = weights.sum()
        if total == 0:
            return Share(None, 0.0)
        # Kish's effective sample size, but never more than the weight that there is.
        kish = total**2 / np.square(np.bincount(self.people, weights)).sum()
        return Share(float(weights[events].sum() / total), float(min(total, kish)))

    def mean(self, values: np.ndarray) -> tuple[float, float]:
        """Returns the mean of one value a row, and its standard error over people."""
        mean = np.average(values, weights=self.weights)
        residuals = np.bincount(self.people, self.weights * (values - mean))
        return float(mean), float(np.linalg.norm(residuals) / self.weights.sum())

    def confusion(self) -> np.ndarray:
        """Returns the rows' weights by true class and answer. The last column is for rejected.

        The last row is for labels outside the classes.
        """
        counts = np.zeros((len(self.classes) + 1,) * 2)
        np.add.at(counts, (self.labels, np.where(self.accepted, self.answers, -1)), self.weights)
        return counts
