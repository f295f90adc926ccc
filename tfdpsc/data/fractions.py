"""How large the training, calibration and test splits are meant to be."""

import dataclasses

from tfdpsc.errors import InputError, require_fraction

_WANTED_CALIBRATION_UNITS = 8000
# A table of fewer units trains on more of them. Its calibration split stays as it is: any less
# could certify no target, and a later target must find the same split.
_SMALL_TABLE = 2000


@dataclasses.dataclass(frozen=True)
class Fractions:
    """The nominal sizes of the splits.

    Attributes:
        calibration_fraction: The share held out to choose the threshold. By default enough for
            8,000 records, from 0.05 to 0.2, and none with --calibration_data.
        test_fraction: The share held out for testing where the data has no test split, by default
            0.15, and 0.1 of a table under 2,000 records.
    """

    calibration_fraction: float | None = None
    test_fraction: float | None = None

    def __post_init__(self) -> None:
        for name, fraction in vars(self).items():
            if fraction is not None:
                require_fraction(name, fraction, zero=True)

    def edges(
        self, num_units: int, has_test: bool, is_table: bool = False
    ) -> dict[str, tuple[float, float]]:
        """Returns each split's stretch of [0, 1), from public values alone."""
        if has_test and self.test_fraction:
            raise InputError("The data has a test split of its own. Leave --test_fraction out.")
        usual_test = 0.1 if is_table and num_units < _SMALL_TABLE else 0.15
        test = 0.0 if has_test else usual_test if self.test_fraction is None else self.test_fraction
        calibration = self.calibration_fraction
        if calibration is None:
            calibration = round(min(max(_WANTED_CALIBRATION_UNITS / num_units, 0.05), 0.2), 2)
        train = round(1 - calibration - test, 12)
        if not train > 0:
            raise InputError("calibration_fraction and test_fraction leave nothing to train on.")
        return {"train": (0.0, train), "calibration": (train, 1 - test), "test": (1 - test, 1.0)}
