"""What a model did with each row, and the figures of summary.json that are measured on that.

They count rows, and those that mix the classes are for any declared shares.
Beside them, `intervals` holds a 95% interval by each figure's name.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import special

Figures = dict[str, Any]
_OF_LABELS = "balanced_accuracy auroc brier constant_brier majority_class positive_class set_size"
_Z = 1.96
_MINORITY = 0.4
_MOST_BINS = 10
_ROWS_A_BIN = 30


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

    classes: Sequence[str]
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
        classes: Sequence[str],
        labels: np.ndarray,
        probabilities: np.ndarray,
        prediction: np.ndarray,
        people: np.ndarray | None = None,
        **more: Any,
    ) -> "Outcomes":
        """Takes a model's outputs, in which the prediction −1 is a rejection."""
        accepted, rows = prediction >= 0, len(labels)
        answers = np.where(accepted, prediction, probabilities.argmax(axis=1))
        people = np.arange(rows) if people is None else people
        return cls(classes, labels, probabilities, answers, accepted, people, np.ones(rows), **more)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def is_right(self) -> np.ndarray:
        """Marks the rows whose answer is right, or would have been."""
        return self.answers == self.labels

    @property
    def prevalence(self) -> np.ndarray:
        """Each class's share of the rows."""
        sizes = np.bincount(self.labels + 1, self.weights, len(self.classes) + 1)
        return sizes[1:] / (sizes.sum() or 1.0)

    @property
    def positive_class(self) -> int | None:
        """Of two classes, the clearly rarer one, or else the second. None for more classes."""
        if len(self.classes) > 2:
            return None
        return 0 if self.prevalence[0] < _MINORITY * self.prevalence.sum() else 1

    def brier_terms(self) -> np.ndarray:
        """Returns each row's squared error, under the probabilities and under the `prevalence`.

        It is summed over the classes; for two classes, it is that of one.
        """
        terms, rows = [], np.arange(len(self))
        for p in (self.probabilities, np.broadcast_to(self.prevalence, self.probabilities.shape)):
            squares = np.einsum("rc,rc->r", p, p, dtype=np.float64)
            of_label = p[rows, self.labels].astype(float)
            terms.append(squares + np.where(self.labels >= 0, 1 - 2 * of_label, 0))
        return np.array(terms) / (2 if len(self.classes) == 2 else 1)

    def in_use(self) -> "Outcomes":
        """Weighs the classes up or down to their declared shares, if there are any."""
        if self.class_shares is None:
            return self
        sizes = self.prevalence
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
        rows = slice(None) if among is None else among
        weights, people, events = self.weights[rows], self.people[rows], events[rows]
        total = weights.sum()
        if total == 0:
            return Share(None, 0.0)
        # Kish's effective sample size, but never more than the weight that there is.
        kish = total**2 / np.square(np.bincount(people, weights)).sum()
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


@dataclasses.dataclass(frozen=True, eq=False)
class Curve:
    """Selective accuracy after accepting the 1, 2, … n most confident rows."""

    coverage: np.ndarray
    accuracy: np.ndarray

    @classmethod
    def of(cls, score: np.ndarray, is_right: np.ndarray) -> "Curve":
        """Gives tied rows their group's mean accuracy, so that row order changes nothing."""
        _, group, sizes = np.unique(score, return_inverse=True, return_counts=True)
        expected_right = np.repeat(np.bincount(group, is_right) / sizes, sizes)
        accepted = np.arange(1, len(score) + 1)
        return cls(accepted / len(score), np.cumsum(expected_right) / accepted)

    @property
    def bound(self) -> np.ndarray:
        """The best accuracy that any ranking of these answers has at each coverage."""
        return np.minimum(1, self.accuracy[-1] / self.coverage)

    def metrics(self) -> dict[str, float]:
        auc = float(self.accuracy.mean())
        return {
            "accuracy": float(self.accuracy[-1]),
            "normalized_score": max(0.0, float(self.bound.mean()) - auc),
            "auc": auc,
            "aurc": 1 - auc,
            "augrc": float(np.mean((1 - self.accuracy) * self.coverage)),
        }

    def coverage_at(self, accuracy: float) -> float:
        """Returns the largest coverage whose accuracy reaches this one, or 0."""
        return float(self.coverage[self.accuracy >= accuracy - 1e-12].max(initial=0.0))


def overall(outcomes: Outcomes) -> Figures:
    """Returns the figures of all rows.

    `accuracy`, `balanced_accuracy`, `auroc` and `brier` take in the rejected rows too. With more
    than two classes, `auroc` is the mean over classes of one against the rest.
    """
    shares, outcomes = outcomes.class_shares, outcomes.in_use()
    right, accepted, labels = outcomes.is_right, outcomes.accepted, outcomes.labels
    largest, positive = int(outcomes.prevalence.argmax()), outcomes.positive_class
    figures: Figures = dict.fromkeys(_OF_LABELS.split()) | with_intervals(
        accuracy=outcomes.share(right),
        coverage=outcomes.share(accepted),
        selective_accuracy=outcomes.share(right, accepted),
        majority_accuracy=outcomes.share(labels == largest),
    )
    figures |= {"count": len(outcomes), "class_shares": shares}
    if not len(present := np.unique(labels[labels >= 0])):
        return figures
    (brier, error), (constant, _) = map(outcomes.mean, outcomes.brier_terms())
    figures |= {
        "majority_class": outcomes.classes[largest],
        "positive_class": None if positive is None else outcomes.classes[positive],
        "balanced_accuracy": float(np.mean([right[labels == c].mean() for c in present])),
        "brier": brier,
        "constant_brier": constant,
    }
    figures["intervals"]["brier"] = [max(0.0, brier - _Z * error), brier + _Z * error]
    if outcomes.candidates is not None:
        figures["set_size"] = outcomes.mean(outcomes.candidates.sum(axis=1))[0]
    if len(present) > 1:
        areas = [auroc(outcomes.probabilities[:, c], labels == c) for c in present]
        figures["auroc"] = float(np.mean(areas))
        if positive is not None:
            figures["intervals"]["auroc"] = _auroc_interval(outcomes, figures["auroc"], positive)
    return figures


def costs(outcomes: Outcomes, errors: Sequence[float], reject: float) -> Figures:
    """Returns the mean cost of an input: under the `rule`, and under three simpler ones.

    Those are `answer_all`, with the cheapest answer by the probabilities; `refer_all`; and
    `one_answer`, always the same. A label outside the classes costs as the dearest error.
    """
    outcomes, prices = outcomes.in_use(), np.array([*errors, max(errors)])[outcomes.labels]

    def cost_of(answers: Any, accepted: Any = True) -> float:
        return outcomes.mean(np.where(accepted, prices * (answers != outcomes.labels), reject))[0]

    cheapest = (outcomes.probabilities * np.array(errors, np.float32)).argmax(axis=1)
    return {
        "rule": cost_of(outcomes.answers, outcomes.accepted),
        "answer_all": cost_of(cheapest),
        "refer_all": reject,
        "one_answer": cost_of((outcomes.prevalence * errors).argmax()),
    }


def per_class(outcomes: Outcomes) -> dict[str, Figures]:
    """Returns the figures of each true class.

    `sensitivity` and `wrong` are the shares of all its rows that get the right answer and a wrong
    one. `precision` is the share of right ones among the answers that name it. `answers` counts
    its accepted rows by their answer.
    """
    right, accepted, classes = outcomes.is_right, outcomes.accepted, outcomes.classes
    confusion, in_use, figures = outcomes.confusion()[:, :-1], outcomes.in_use(), {}
    for index, name in enumerate(classes):
        rows, answers = outcomes.labels == index, np.flatnonzero(confusion[index])
        wrong = outcomes.share(accepted & ~right, rows)
        precision = in_use.share(right, accepted & (outcomes.answers == index))
        figures[name] = of_rows(outcomes, rows, index, wrong=wrong, precision=precision)
        figures[name]["answers"] = {classes[c]: int(confusion[index, c]) for c in answers}
    return figures


def of_rows(outcomes: Outcomes, rows: np.ndarray, case: int | None, **more: Share) -> Figures:
    """Returns the figures of the marked rows. `sensitivity` is that of the class `case`, if any."""
    right, accepted = outcomes.is_right, outcomes.accepted
    return {"count": int(rows.sum())} | with_intervals(
        coverage=outcomes.share(accepted, rows),
        error=outcomes.share(~right, rows),
        selective_error=outcomes.share(~right, rows & accepted),
        sensitivity=outcomes.share(accepted & right, rows & (outcomes.labels == case)),
        **more,
    )


def reliability(outcomes: Outcomes) -> list[list[float]]:
    """Returns, for equally full bins: the mean probability, the share that came true, its interval.

    The probability is that of the positive class or, with more classes, of the likeliest one.
    """
    outcomes, named = outcomes.in_use(), outcomes.probabilities.argmax(axis=1)
    if (positive := outcomes.positive_class) is not None:
        named = np.full(len(outcomes), positive)
    stated = outcomes.probabilities[np.arange(len(outcomes)), named]
    count = int(np.clip(len(outcomes) // _ROWS_A_BIN, 1, _MOST_BINS))
    bins = np.searchsorted(np.quantile(stated, np.arange(1, count) / count), stated)
    points = []
    for rows in (bins == index for index in np.unique(bins)):
        true = outcomes.share(outcomes.labels == named, rows)
        if true.value is not None:
            mean = np.average(stated[rows], weights=outcomes.weights[rows])
            points.append([float(mean), true.value, *true.interval()])
    return points


def with_intervals(**shares: Share) -> Figures:
    """Returns the shares' values by name, and under `intervals` those that have one."""
    intervals = {name: list(share.interval()) for name, share in shares.items() if share.trials}
    return {**{name: share.value for name, share in shares.items()}, "intervals": intervals}


def auroc(score: np.ndarray, is_case: np.ndarray) -> float:
    """Returns the chance that a case scores higher than another row. A tie counts half."""
    cases, others = score[is_case], np.sort(score[~is_case])
    beaten = np.searchsorted(others, cases) + np.searchsorted(others, cases, "right")
    return float(beaten.mean() / 2 / len(others))


def _auroc_interval(outcomes: Outcomes, area: float, positive: int) -> list[float]:
    """Hanley and McNeil's (1982), on the effective numbers of cases and of others."""
    is_case = outcomes.labels == positive
    cases, others = (outcomes.share(rows, rows).trials for rows in (is_case, ~is_case))
    variance = area * (1 - area) + (cases - 1) * (area / (2 - area) - area**2)
    variance += (others - 1) * (2 * area**2 / (1 + area) - area**2)
    reach = _Z * float(np.sqrt(max(variance, 0.0) / cases / others))
    return [max(0.0, area - reach), min(1.0, area + reach)]
