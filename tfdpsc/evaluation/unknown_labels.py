"""How well a model rejects inputs that belong to none of its classes."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfdpsc.evaluation import performance
from tfdpsc.evaluation.outcomes import Outcomes

SERVED = "served"
_CLEAR_GAIN = 0.05  # In the share that is rejected.


def scores_from(probabilities: np.ndarray) -> dict[str, np.ndarray]:
    """Ranks rows as `sr` and `top_logit` do, from the served probabilities. Lower is surer."""
    ordered = np.sort(probabilities.astype(np.float64), axis=1)
    logs = np.log(np.maximum(ordered, np.finfo(np.float32).tiny))
    return {"sr": ordered[:, :-1].sum(axis=1), "top_logit": logs.mean(axis=1) - logs[:, -1]}


def measure(
    outcomes: Outcomes, served: np.ndarray, others: Mapping[str, np.ndarray]
) -> dict[str, Any]:
    """Compares the rows whose labels the model does not know with the rest. There must be both.

    Args:
        outcomes: The decisions on labelled rows.
        served: The score that made those decisions.
        others: Scores that were not chosen, by name.

    Returns:
        The `count` of unknown rows, the share of them that is `rejected`, the share of the rest
        that is (`known_rejected`), and the `auroc` with which the score tells the two apart.
        `scores` holds the `auroc`, `rejected` and `selective_accuracy` of each score, at the
        threshold that rejects as many known rows.
    """
    is_unknown, accepted = outcomes.labels < 0, outcomes.accepted

    def figures(score: np.ndarray, accepts: np.ndarray) -> dict[str, float | None]:
        return {
            "auroc": performance.auroc(score, is_unknown),
            "rejected": outcomes.share(~accepts, is_unknown).value,
            "selective_accuracy": outcomes.share(outcomes.is_right, accepts).value,
        }

    scores = {SERVED: figures(served, accepted)}
    for name, score in others.items():
        thresholds = np.r_[-np.inf, np.sort(score[~is_unknown])]
        scores[name] = figures(score, score <= thresholds[accepted[~is_unknown].sum()])
    shares = performance.with_intervals(
        rejected=outcomes.share(~accepted, is_unknown),
        known_rejected=outcomes.share(~accepted, ~is_unknown),
    )
    return {
        "count": int(is_unknown.sum()),
        **shares,
        "auroc": scores[SERVED]["auroc"],
        "scores": scores,
    }


def warnings_of(figures: Mapping[str, Any], where: str) -> list[str]:
    """Warns if the model clearly answers most of the unknown rows. `figures` are from `measure`."""
    if figures["intervals"]["rejected"][1] >= 0.5:
        return []
    name, best = max(figures["scores"].items(), key=lambda item: item[1]["rejected"])
    cure = "Lower --target_coverage, or train on such inputs as a class of their own."
    if best["rejected"] > figures["rejected"] + _CLEAR_GAIN:
        cure = f"With --method={name} it would answer about {1 - best['rejected']:.0%}."
    return [
        f"{where}, the model answers {1 - figures['rejected']:.1%} of the {figures['count']:,} "
        f"inputs whose labels it does not know. {cure}"
    ]
