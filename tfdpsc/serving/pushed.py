"""Runs a pushed version, with neither the pipeline folder nor the model's Python code."""

from pathlib import Path

import numpy as np

from tfdpsc import files
from tfdpsc.data.records import Records
from tfdpsc.data.schema import ModelInputs, Schema
from tfdpsc.serving import signatures
from tfdpsc.serving.export import versions
from tfdpsc.serving.predictions import Predictions, answer_all
from tfdpsc.serving.session import Session


class PushedModel:
    """One version under `base`: the newest, unless `version` is given."""

    def __init__(self, base: Path, version: int | None = None) -> None:
        self.folder = versions.require_versions(base, version)[-1]
        self.schema = Schema.from_json(files.read_json(self.folder / signatures.SCHEMA_PATH))
        self.privacy = versions.privacy_of(self.folder)
        self._session = Session(self.folder)

    def predict(self, records: Records) -> Predictions:
        def decide(inputs: ModelInputs) -> dict[str, np.ndarray]:
            return self._session.run(signatures.DEFAULT, signatures.by_name(inputs))

        return answer_all(decide, records, self.schema)
