"""What the user says of the model's use: how common each class is, and what mistakes cost."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdpsc.data.schema import class_indices
from tfdpsc.errors import InputError
from tfdpsc.selection.settings import Target


@dataclasses.dataclass(frozen=True, eq=False)
class Stakes:
    """A target's costs and class shares, by class index.

    Attributes:
        shares: Of the inputs that the model will meet.
        weights: Those over the shares of the calibration records.
        error_costs: Of a wrong answer, by true class.
        reject_cost: Of passing an input to a person.
    """

    shares: np.ndarray
    weights: np.ndarray
    error_costs: np.ndarray
    reject_cost: float

    @classmethod
    def of(cls, target: Target, classes: Sequence[str], seen: np.ndarray) -> "Stakes":
        """Completes the target from `seen`, the classes' shares of the calibration records.

        Raises:
            InputError: It names an unknown class, or its shares do not add up.
        """
        costs, shares = np.ones(len(classes)), np.zeros(len(classes))
        for flag, values in (("error_costs", costs), ("class_shares", shares)):
            for index, value in by_class(target, flag, classes).items():
                values[index] = value
        rest, is_open = 1 - shares.sum(), shares == 0
        if rest <= 0 if is_open.any() else abs(rest) > 0.001:
            raise InputError(
                f"class_shares add up to {shares.sum():g}. Make them add up to 1, or to less if a "
                "class is left out."
            )
        shares[is_open] = rest * seen[is_open] / seen[is_open].sum()
        # No answer costs more than the largest error, so at that price nothing is rejected.
        return cls(shares, shares / seen, costs, target.reject_cost or float(costs.max()))

    @property
    def mean_error_cost(self) -> float:
        """The cost of a wrong answer, where the counts do not tell the true classes apart."""
        return float(self.shares @ self.error_costs)

    def stated(self, target: Target, classes: Sequence[str]) -> dict[str, Any]:
        """Returns a decision's `costs` and `class_shares`."""
        costs = {"errors": self.error_costs.tolist(), "reject": self.reject_cost}
        shares = dict(zip(classes, self.shares.tolist(), strict=True))
        return {
            "costs": costs if target.has_costs else None,
            "class_shares": shares if target.class_shares else None,
        }


def by_class(target: Target, flag: str, classes: Sequence[str]) -> dict[int, float]:
    """Returns the numbers that one of the target's flags gives, by class index.

    Raises:
        InputError: It names an unknown class, or one class twice.
    """
    numbers = target.numbers(flag)
    by_index = dict.fromkeys(range(len(classes)), numbers.pop(None)) if None in numbers else {}
    names = [str(name) for name in numbers]
    indices = class_indices(classes, names).tolist()
    for name, index in zip(names, indices, strict=True):
        if index < 0:
            raise InputError(
                f"{flag} names {name!r}, which is none of the model's classes: "
                f"{', '.join(classes)}. Correct it, or declare it with --classes."
            )
        if indices.count(index) > 1:
            raise InputError(f"{flag} names the class {classes[index]!r} twice. Name it once.")
        by_index[index] = numbers[name]
    return dict(sorted(by_index.items()))
