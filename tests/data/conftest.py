"""Small files and helpers that the data tests share."""

import csv
import dataclasses
import io
from pathlib import Path

import pytest

from tfdpsc.data import noisy_schema
from tfdpsc.data.reading import read
from tfdpsc.data.records import save_records
from tfdpsc.data.source import Source
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness


@dataclasses.dataclass
class Files:
    """Writes and reads data in one test's folder."""

    folder: Path

    def write(self, content, name="data.csv", encoding="utf-8", **dialect):
        if isinstance(content, list):
            text = io.StringIO()
            csv.writer(text, **{"lineterminator": "\n", **dialect}).writerows(content)
            content = text.getvalue()
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode(encoding))
        return str(path)

    def read(self, data, **options):
        return read(Source(str(data), **options), scratch=self.folder / "scratch")

    def accept(self, data, **options):
        """Reads data and stores it, as a new run does."""
        dataset = self.read(data, **options)
        save_records(dataset.records, [0], self.folder / "stored")
        return dataset

    def predict(self, data, schema, **options):
        return read(Source(str(data), **options), schema, scratch=self.folder / "scratch").records


@pytest.fixture
def files(tmp_path):
    return Files(tmp_path)


@pytest.fixture
def discover():
    def discover(dataset, sigma=0.0, seed="tests"):
        randomness = Randomness(seed)
        budget = GaussianBudget(sigma, 5e-8, randomness)
        units = len(
            dataset.records if dataset.records.groups is None else set(dataset.records.groups)
        )
        return noisy_schema.discover_schema(
            dataset.records, dataset.declared, budget, units, randomness
        )

    return discover
