"""Which scores a trained model offers, and which of them a method's name stands for."""

from collections.abc import Sequence

from tfdpsc.errors import InputError
from tfdpsc.selection.settings import (
    ENSEMBLE_METHODS,
    FREE_METHODS,
    LossSettings,
    MethodChoice,
    Target,
)


def offered(training: str, loss: LossSettings, has_dropout: bool) -> tuple[str, ...]:
    """Names the scores that cost no further training. One calibration release covers them all.

    The likeliest to be best comes first.
    """
    if training == "plain":
        return tuple(name for name in FREE_METHODS if has_dropout or name != "mcdo")
    if training == "ensemble":
        return ENSEMBLE_METHODS
    suffixes = [f"@{c:g}" for c in loss.sn_coverages] if training == "sn" else [""]
    return tuple(f"{training}/{by}{suffix}" for suffix in suffixes for by in ("sr", "rejection"))


def with_chosen(choice: MethodChoice, names: Sequence[str]) -> tuple[str, ...]:
    """Adds the top logit, if it is asked for, to the scores of a run that was made without it.

    Such a run's release does not cover it, so its calibration records are then read again.
    """
    is_new = choice.method == "top_logit" and "sr" in names and choice.method not in names
    return (*names, choice.method) if is_new else tuple(names)


def eligible(choice: MethodChoice, names: Sequence[str], target: Target) -> tuple[str, ...]:
    """Returns the scores that the user's choice allows, the likeliest to be best first."""
    allowed = _named(choice, names, target)
    if not target.target_set_coverage:
        return allowed
    # Candidates are certified on the first score's logits, so no other logits may be served.
    if not (same := tuple(name for name in allowed if logits_of(name, names) == names[0])):
        raise InputError(
            f"Candidates come from the logits of {names[0]}, and {allowed[0]} has others. Choose "
            "another --method, or give --target_set_coverage=0."
        )
    return same


def _named(choice: MethodChoice, names: Sequence[str], target: Target) -> tuple[str, ...]:
    if choice.method == "auto":
        return tuple(names)
    if choice.method in with_chosen(choice, names):
        return (choice.method,)
    by = choice.score_by or ("rejection" if choice.method == "dg" else "sr")
    matches = [name for name in names if name.partition("@")[0] == f"{choice.method}/{by}"]
    if not matches:
        cure = "Add some with --dropout=0.1." if choice.method == "mcdo" else "Train with it first."
        lack = "has no Dropout layer" if choice.method == "mcdo" else "was trained another way"
        raise InputError(f"The method {choice.method} does not apply: the model {lack}. {cure}")
    if choice.method == "sn" and target.coverage is not None:
        wanted = target.coverage
        return (min(matches, key=lambda name: abs(float(name.partition("@")[2]) - wanted)),)
    return tuple(matches)


def logits_of(name: str, names: Sequence[str]) -> str:
    """Returns the first of `names` that has the same logits as this score."""
    if name == "mcdo":
        return name
    return next(other for other in names if other.partition("@")[2] == name.partition("@")[2])


def method_of(name: str) -> str:
    """Returns the method that a score belongs to: `sn` for `sn/rejection@0.5`."""
    return name.partition("/")[0]
