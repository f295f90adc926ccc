"""The records, divided into splits, with what is public about them."""

import numpy as np

from tfdpsc import files
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.data.discovery.noisy_schema import exact_schema
from tfdpsc.data.records import Declared, Records, load_records
from tfdpsc.data.schema import ExactSchema
from tfdpsc.privacy.events import Part

# Hashed splits lie in [0, 1). Every held-out set takes [1, 2), so any two compose in sequence.
HELD_OUT = (1.0, 2.0)


class Examples(Artifact):
    """The output of `ExampleGen` or `HeldOutGen`. No property gives a split's real size."""

    def split(self, name: str) -> Records:
        """Returns the private records of `train`, `calibration` or `test`."""
        return load_records(self.path / f"Split-{name}")

    def part(self, name: str) -> Part:
        """Returns what a mechanism that reads this split is charged on."""
        low, high = self["edges"][name]
        return Part(self["partition"], low, high, self["unit"])

    def nominal_size(self, name: str) -> float:
        """Returns the public, expected number of units in a split."""
        low, high = self["edges"][name]
        return self["num_units"] * (1.0 if high == HELD_OUT[1] else high - low)

    @property
    def edition(self) -> int:
        """See `ExampleGen`."""
        return self.properties.get("edition", 1)

    @property
    def hashed_splits(self) -> list[str]:
        """The names of the splits that are random parts of the private data."""
        return [name for name in self["edges"] if self.nominal_size(name) > 0]

    @property
    def has_own_test(self) -> bool:
        """Whether the test split came from a file of its own."""
        return self.nominal_size("test") == 0 and len(self.split("test")) > 0

    @property
    def secret(self) -> str:
        """The key of the hash that placed the units."""
        return files.read_json(self.path / "key.json")["key"]

    @property
    def train_positions(self) -> np.ndarray:
        """Where in [0, 1) the key has put each training row."""
        return np.load(self.path / "train_positions.npy")

    def declared(self, classes: tuple[str, ...] | None = None) -> Declared:
        """Returns what is public about the data, with the classes if the model fixes them."""
        given = {"classes": classes} if classes else {}
        return Declared.from_json({**self["declared"], **given})

    def exact_schema(self, classes: tuple[str, ...] | None = None) -> ExactSchema:
        """Reads the training split without noise, for a check that may only warn or refuse."""
        return exact_schema(self.split("train"), self.declared(classes), self.nominal_size("train"))
