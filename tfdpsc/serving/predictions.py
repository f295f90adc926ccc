"""Prediction: runs a model, in memory or pushed, over records and gathers its decisions."""

import dataclasses
import operator
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from google.protobuf.message import DecodeError

from tfdpsc import files, runtime
from tfdpsc.data.records import Records
from tfdpsc.data.schema import FORMAT_VERSION, ModelInputs, Schema
from tfdpsc.errors import InputError
from tfdpsc.privacy import report
from tfdpsc.selection import noisy_counts
from tfdpsc.serving import signatures, versions
from tfdpsc.training.features import input_blocks

_LOGITS_A_CLASS = 50  # SCTD has one for each checkpoint, and this is their default number.
# TensorFlow calls its session loader deprecated, but that is the one that the server uses.
tf.get_logger().addFilter(lambda record: "saved_model.loader_impl" not in record.getMessage())


class LocalSession:
    """A loaded SavedModel whose signatures can be run, from many threads at once.

    Attributes:
        signatures: The SignatureDefs, by name.
    """

    def __init__(self, folder: Path) -> None:
        runtime.use_full_precision()
        with tf.Graph().as_default():
            self._session = tf.compat.v1.Session()
            try:
                meta_graph = tf.compat.v1.saved_model.load(self._session, ["serve"], str(folder))
            except (OSError, RuntimeError, ValueError, DecodeError, tf.errors.OpError) as error:
                raise InputError(
                    f"{folder} cannot be loaded as a SavedModel. `tfdpsc verify "
                    f"--model_dir={folder}` shows what is damaged."
                ) from error
        self.signatures: dict[str, Any] = dict(meta_graph.signature_def)

    def run(self, signature: str, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Returns all of a signature's outputs. Strings come back as bytes."""
        known = self.signatures[signature]
        return self._session.run(
            {name: known.outputs[name].name for name in sorted(known.outputs)},
            {known.inputs[name].name: values for name, values in inputs.items()},
        )


@dataclasses.dataclass(frozen=True, eq=False)
class Predictions:
    """A classifier's decisions, as arrays with one entry for each input row.

    Attributes:
        prediction: The class index, or −1 where the input is rejected.
        accepted: Whether `score` is at most the threshold.
        score: Lower is more confident.
        label: The class name, or "" where the input is rejected.
        probabilities: [rows, classes].
        classes: The class names, by index.
        candidates: With a `target_set_coverage`, marks each input's short list, [rows, classes].
    """

    prediction: np.ndarray
    accepted: np.ndarray
    score: np.ndarray
    label: np.ndarray
    probabilities: np.ndarray
    classes: tuple[str, ...] = ()
    candidates: np.ndarray | None = None

    @property
    def top_class(self) -> np.ndarray:
        """The likeliest class, also where the input is rejected."""
        return self.probabilities.argmax(axis=1)

    def candidate_names(self) -> list[str]:
        """Returns each input's candidates joined by `|`, the likeliest first."""
        assert self.candidates is not None
        orders = np.argsort(-self.probabilities, axis=1, kind="stable")
        return [
            "|".join(self.classes[index] for index in order[is_listed[order]])
            for order, is_listed in zip(orders, self.candidates, strict=True)
        ]

    def to_frame(self) -> pd.DataFrame:
        """Returns a row for each input: the decision, and `p_CLASS` for each class."""
        names = self.classes or range(self.probabilities.shape[1])
        columns = {n: getattr(self, n) for n in ("prediction", "label", "accepted", "score")}
        if self.candidates is not None:
            columns["candidates"] = self.candidate_names()
        by_class = {f"p_{name}": p for name, p in zip(names, self.probabilities.T, strict=True)}
        return pd.DataFrame(columns | by_class)


def with_rejected_rows(answers: Predictions, is_blank: np.ndarray) -> Predictions:
    """Spreads answers over the rows that are not blank. Those that are get an infinite score."""
    fills = {"prediction": -1, "accepted": False, "score": np.inf, "label": "", "candidates": True}
    fills["probabilities"] = 1 / answers.probabilities.shape[1]
    spread = {}
    for name, fill in fills.items():
        if (values := getattr(answers, name)) is not None:
            spread[name] = np.full((len(is_blank), *values.shape[1:]), fill, values.dtype)
            spread[name][~is_blank] = values
    return Predictions(**spread, classes=answers.classes)


def answer_all(
    decide: Callable[[ModelInputs], Mapping[str, Any]], records: Records, schema: Schema
) -> Predictions:
    """Runs a serving function over the records, block by block."""
    blocks, width = [], _LOGITS_A_CLASS * len(schema.classes)
    for inputs in input_blocks(records, schema, to_decide=True):
        for rows in noisy_counts.blocks(len(tf.nest.flatten(inputs)[0]), width):
            blocks.append(decide(tf.nest.map_structure(operator.itemgetter(rows), inputs)))
    answers = signatures.joined(blocks or [decide(schema.synthetic_inputs(1))])
    answers["label"] = np.array([name.decode() for name in answers["label"]], dtype=object)
    return Predictions(**signatures.taken(answers, slice(len(records))), classes=schema.classes)


class PushedVersion:
    """A pushed version, run with neither the pipeline folder nor the model's Python code.

    Args:
        base: The folder of versions.
        version: By default the newest.
    """

    def __init__(self, base: Path, version: int | None = None) -> None:
        self.folder = versions.require_versions(base, version)[-1]
        self.report = versions.intact_report(self.folder)
        schema = files.read_json(self.folder / signatures.SCHEMA_PATH, FORMAT_VERSION)
        self.schema = Schema.from_json(schema)
        self.privacy = report.Privacy(**self.report["privacy"])
        self.session = LocalSession(self.folder)

    def predict(self, records: Records) -> Predictions:
        """Decides on records through the export's default signature."""

        def decide(inputs: ModelInputs) -> dict[str, np.ndarray]:
            return self.session.run(signatures.DEFAULT, signatures.by_name(inputs))

        return answer_all(decide, records, self.schema)
