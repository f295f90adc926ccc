"""Serving cost of SCTD over 50 checkpoints as a multiple of SR's, with the `scatter` model.

    python -m benchmarks.serving

The weights are random, as their values do not change the time.
"""

import logging
import tempfile
from pathlib import Path

import numpy as np
from absl import app, flags

from tfdpsc.data.schema import Schema
from tfdpsc.models.build import build_network
from tfdpsc.models.settings import ModelChoice
from tfdpsc.selection.rules import SingleThreshold
from tfdpsc.selection.scores import Member, make_method
from tfdpsc.selection.selector import Selector
from tfdpsc.selection.settings import LossSettings, ScoreSettings
from tfdpsc.serving import saved_model, signatures, thinning
from tfdpsc.serving.sessions import LocalSession
from tfdpsc.training.checkpoints import Checkpoint

_SECONDS = flags.DEFINE_float("seconds", 3.0, "How long to time each row of the table.")
_CHECKPOINTS = 50
_SHAPES = ((28, 28, 1), (32, 32, 3))
_ROWS = (1, 32, signatures.BATCH_ROWS)
_METHODS = ("sr", "sctd", "sctd_soft")


def _selector(shape: tuple[int, ...]) -> Selector:
    schema = Schema("image", tuple("0123456789"), shape, "uint8")
    network, generator = build_network(ModelChoice("scatter"), schema), np.random.default_rng(0)
    shapes = [variable.shape for variable in network.head.trainable_variables]
    checkpoints = [
        Checkpoint(step, step, [generator.normal(0, 0.02, s).astype(np.float32) for s in shapes])
        for step in range(1, _CHECKPOINTS + 1)
    ]
    return Selector(schema, [Member(network, checkpoints)])


def _served(selector: Selector, name: str) -> LocalSession:
    method = make_method(name, selector.members, LossSettings(), ScoreSettings())
    with tempfile.TemporaryDirectory() as folder:
        saved_model.write_saved_model(
            selector, method, SingleThreshold(method.bound / 2), Path(folder)
        )
        return LocalSession(Path(folder))


def main(_: list[str]) -> None:
    logging.disable(logging.WARNING)
    print("| Images | Rows | SR, ms | SCTD / SR | Soft SCTD / SR |\n|---|---|---|---|---|")
    for shape in _SHAPES:
        selector = _selector(shape)
        sessions = [_served(selector, name) for name in _METHODS]
        for rows in _ROWS:
            inputs = signatures.by_name(selector.schema.synthetic_inputs(rows))
            sr, *others = thinning.latencies(sessions, inputs, _SECONDS.value)
            ratios = " | ".join(f"{seconds / sr:.2f}" for seconds in others)
            print(f"| {'×'.join(map(str, shape))} | {rows} | {sr * 1e3:.2f} | {ratios} |")


if __name__ == "__main__":
    app.run(main)
