"""The figures of summary.json: for all rows, for each class and for each subgroup.

They count rows, and those that mix the classes are for any declared shares.
Beside them, `intervals` holds a 95% interval by each figure's name.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy import stats

from tfdpsc.evaluation.outcomes import Outcomes, Share

Figures = dict[str, Any]
_Z = 1.96
_MINORITY = 0.4
_MOST_BINS = 10
_ROWS_A_BIN = 30


def overall(outcomes: Outcomes) -> Figures:
    """Returns the figures of all rows.

    `accuracy`, `balanced_accuracy`, `auroc` and `brier` take in the rejected rows too. With more
    than two classes, `auroc` is the mean over classes of one against the rest.
    """
    shares, outcomes = outcomes.class_shares, outcomes.in_use()
    right, accepted, labels = outcomes.is_right, outcomes.accepted, outcomes.labels
    figures = with_intervals(
        accuracy=outcomes.share(right),
        coverage=outcomes.share(accepted),
        selective_accuracy=outcomes.share(right, accepted),
        majority_accuracy=outcomes.share(labels == largest_class(outcomes)),
    )
    figures |= {"count": len(outcomes), "balanced_accuracy": None, "auroc": None, "brier": None}
    figures |= {"constant_brier": None, "majority_class": None, "positive_class": None}
    figures |= {"set_size": None, "class_shares": shares}
    present = np.unique(labels[labels >= 0])
    if not len(present):
        return figures
    brier, error = outcomes.mean(brier_terms(outcomes, outcomes.probabilities))
    figures |= {
        "majority_class": outcomes.classes[largest_class(outcomes)],
        "balanced_accuracy": float(np.mean([right[labels == c].mean() for c in present])),
        "brier": brier,
        "constant_brier": outcomes.mean(brier_terms(outcomes, prevalence(outcomes)))[0],
    }
    figures["intervals"]["brier"] = [max(0.0, brier - _Z * error), brier + _Z * error]
    if outcomes.candidates is not None:
        figures["set_size"] = outcomes.mean(outcomes.candidates.sum(axis=1))[0]
    if len(present) > 1:
        areas = [auroc(outcomes.probabilities[:, c], labels == c) for c in present]
        figures["auroc"] = float(np.mean(areas))
    if (positive := positive_class(outcomes)) is not None:
        figures["positive_class"] = outcomes.classes[positive]
        if len(present) > 1:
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

    return {
        "rule": cost_of(outcomes.answers, outcomes.accepted),
        "answer_all": cost_of((outcomes.probabilities * errors).argmax(axis=1)),
        "refer_all": reject,
        "one_answer": cost_of((prevalence(outcomes) * errors).argmax()),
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
        figures[name] = {
            "count": int(rows.sum()),
            "error": outcomes.share(~right, rows).value,
            **with_intervals(
                coverage=outcomes.share(accepted, rows),
                selective_error=outcomes.share(~right, rows & accepted),
                sensitivity=outcomes.share(accepted & right, rows),
                wrong=outcomes.share(accepted & ~right, rows),
                precision=in_use.share(right, accepted & (outcomes.answers == index)),
            ),
            "answers": {classes[c]: int(confusion[index, c]) for c in answers},
        }
    return figures


def per_subgroup(outcomes: Outcomes, subgroups: Mapping[str, np.ndarray]) -> dict[str, Figures]:
    """Returns the figures of each subgroup, from a mask of its rows.

    `sensitivity` is that of the positive class, and None with more than two classes.
    """
    right, accepted, positive = outcomes.is_right, outcomes.accepted, positive_class(outcomes)
    is_case = np.zeros(len(outcomes), bool) if positive is None else outcomes.labels == positive
    return {
        name: {"count": int(rows.sum())}
        | with_intervals(
            coverage=outcomes.share(accepted, rows),
            error=outcomes.share(~right, rows),
            selective_error=outcomes.share(~right, rows & accepted),
            sensitivity=outcomes.share(accepted & right, rows & is_case),
        )
        for name, rows in subgroups.items()
    }


def reliability(outcomes: Outcomes) -> list[list[float]]:
    """Returns, for equally full bins: the mean probability, the share that came true, its interval.

    The probability is that of the positive class or, with more classes, of the likeliest one.
    """
    outcomes, named = outcomes.in_use(), outcomes.probabilities.argmax(axis=1)
    if (positive := positive_class(outcomes)) is not None:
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


def prevalence(outcomes: Outcomes) -> np.ndarray:
    """Returns each class's share of the rows."""
    return outcomes.confusion()[:-1].sum(axis=1) / (outcomes.weights.sum() or 1.0)


def largest_class(outcomes: Outcomes) -> int:
    """Returns the index of the class with the most rows."""
    return int(prevalence(outcomes).argmax())


def positive_class(outcomes: Outcomes) -> int | None:
    """Of two classes, returns the clearly rarer one, or else the second. None for more classes."""
    if len(outcomes.classes) > 2:
        return None
    shares = prevalence(outcomes)
    return 0 if shares[0] < _MINORITY * shares.sum() else 1


def brier_terms(outcomes: Outcomes, probabilities: np.ndarray) -> np.ndarray:
    """Returns each row's squared error, summed over classes; for two classes, that of one."""
    truth = outcomes.labels[:, None] == np.arange(len(outcomes.classes))
    squares = np.square(probabilities.astype(np.float64) - truth).sum(axis=1)
    return squares / 2 if len(outcomes.classes) == 2 else squares


def with_intervals(**shares: Share) -> Figures:
    """Returns the shares' values by name, and under `intervals` those that have one."""
    intervals = {name: list(share.interval()) for name, share in shares.items() if share.trials}
    return {**{name: share.value for name, share in shares.items()}, "intervals": intervals}


def auroc(score: np.ndarray, is_case: np.ndarray) -> float:
    """Returns the chance that a case scores higher than another row. A tie counts half."""
    test = stats.mannwhitneyu(score[is_case], score[~is_case], method="asymptotic")
    return float(test.statistic / is_case.sum() / (~is_case).sum())


def _auroc_interval(outcomes: Outcomes, area: float, positive: int) -> list[float]:
    """Hanley and McNeil's (1982), on the effective numbers of cases and of others."""
    is_case = outcomes.labels == positive
    cases, others = (outcomes.share(rows, rows).trials for rows in (is_case, ~is_case))
    variance = area * (1 - area) + (cases - 1) * (area / (2 - area) - area**2)
    variance += (others - 1) * (2 * area**2 / (1 + area) - area**2)
    reach = _Z * float(np.sqrt(max(variance, 0.0) / cases / others))
    return [max(0.0, area - reach), min(1.0, area + reach)]
