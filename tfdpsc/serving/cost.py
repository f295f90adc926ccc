"""What an export costs to serve."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tfdpsc.serving import signatures
from tfdpsc.serving.session import Session

_LEAST_ROUNDS = 3


def size_of(folder: Path) -> int:
    """Returns the bytes in all of an export's files."""
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def latencies(
    sessions: Sequence[Session], inputs: Mapping[str, np.ndarray], seconds: float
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
