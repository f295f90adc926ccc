"""The size, latency and quality of serving with fewer checkpoints."""

import dataclasses
import tempfile
from collections.abc import Mapping
from pathlib import Path

from tfdpsc.data.records import Records
from tfdpsc.evaluation.metrics import Curve
from tfdpsc.selection.methods.base import Method
from tfdpsc.selection.selector import Selector
from tfdpsc.serving import cost, signatures
from tfdpsc.serving.export import saved_model
from tfdpsc.serving.session import Session
from tfdpsc.training.features import input_blocks

_SECONDS_EACH = 0.3


@dataclasses.dataclass(frozen=True)
class Choice:
    """One way to thin.

    Attributes:
        checkpoints: How many of each member's are kept.
        size: The export's bytes.
        latency: Median seconds for one request.
        normalized_score: On the test split, as is `aurc`. Lower is better.
    """

    checkpoints: int
    size: int
    latency: float
    normalized_score: float
    aurc: float


def compare(
    selector: Selector, methods: Mapping[int, Method], test: Records, rows: int
) -> list[Choice]:
    """Exports and measures a method for each number of checkpoints. It keeps nothing.

    Args:
        test: Labelled records. The figures are exact, and as private as these are.
        rows: The rows in a timed request.
    """
    schema = selector.schema
    assert test.labels is not None
    labels = schema.label_indices(test.labels)
    scores = selector.score(input_blocks(test, schema), {str(n): m for n, m in methods.items()})
    request, choices = signatures.by_name(schema.synthetic_inputs(rows)), []
    for count, method in methods.items():
        with tempfile.TemporaryDirectory() as scratch:
            saved_model.write_saved_model(selector, method, method.bound, Path(scratch))
            size = cost.size_of(Path(scratch))
            [latency] = cost.latencies([Session(Path(scratch))], request, _SECONDS_EACH)
        found = scores[str(count)]
        quality = Curve.of(found.score, found.top_class == labels).metrics()
        choices.append(Choice(count, size, latency, quality["normalized_score"], quality["aurc"]))
    return choices
