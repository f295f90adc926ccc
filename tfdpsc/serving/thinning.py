"""The size, latency and quality of serving with fewer checkpoints."""

import dataclasses
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tfdpsc.data.records import Records
from tfdpsc.evaluation.performance import Curve
from tfdpsc.selection.rules import SingleThreshold
from tfdpsc.selection.scores import Method
from tfdpsc.selection.selector import Selector
from tfdpsc.serving import saved_model, signatures
from tfdpsc.serving.sessions import LocalSession

_SECONDS_EACH = 0.3
_LEAST_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class Thinning:
    """What an export that keeps some number of checkpoints costs, and how well it ranks.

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
) -> list[Thinning]:
    """Exports and measures a method for each number of checkpoints. It keeps nothing.

    Args:
        test: Labelled records. The figures are exact, and as private as these are.
        rows: The rows in a timed request.
    """
    schema = selector.schema
    labelled = test.take(test.has_label)
    labels, scores = selector.score_records(labelled, {str(n): m for n, m in methods.items()})
    request, choices = signatures.by_name(schema.synthetic_inputs(rows)), []
    for count, method in methods.items():
        with tempfile.TemporaryDirectory() as scratch:
            saved_model.write_saved_model(
                selector, method, SingleThreshold(method.bound), Path(scratch)
            )
            size = sum(path.stat().st_size for path in Path(scratch).rglob("*") if path.is_file())
            [latency] = latencies([LocalSession(Path(scratch))], request, _SECONDS_EACH)
        scored = scores[str(count)]
        quality = Curve.of(scored.score, scored.top_class == labels).metrics()
        choices.append(Thinning(count, size, latency, quality["normalized_score"], quality["aurc"]))
    return choices


def latencies(
    sessions: Sequence[LocalSession], inputs: Mapping[str, np.ndarray], seconds: float
) -> list[float]:
    """Returns each session's median seconds for one request, measured for about `seconds` in all.

    The sessions take turns, so that a change in the machine's load slows them all alike.
    """

    def one_round() -> list[float]:
        times = [time.perf_counter()]
        for session in sessions:
            session.run(signatures.DEFAULT, inputs)
            times.append(time.perf_counter())
        return np.diff(times).tolist()

    one_round()  # The first run optimises the graph.
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < _LEAST_ROUNDS or time.perf_counter() < end:
        rounds.append(one_round())
    return np.median(rounds, axis=0).tolist()
