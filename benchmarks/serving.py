"""The cost of serving: a table's export beside its bare network, and SCTD's beside SR's.

    python -m benchmarks.serving [table] [checkpoints]

The weights are random, as their values do not change the time.
"""

import logging
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from absl import app, flags

from tfdpsc.data.schema import Column, Schema
from tfdpsc.data.spelling import Spelling
from tfdpsc.models.build import build_network
from tfdpsc.models.input_spec import checked, input_spec
from tfdpsc.models.settings import ModelChoice
from tfdpsc.selection.rules import SingleThreshold
from tfdpsc.selection.scores import Member, make_method
from tfdpsc.selection.selector import Selector
from tfdpsc.selection.settings import LossSettings, ScoreSettings
from tfdpsc.serving import saved_model, signatures
from tfdpsc.serving.predictions import LocalSession
from tfdpsc.training.checkpoints import Checkpoint

_SECONDS = flags.DEFINE_float("seconds", 3.0, "How long to time each row of the table.")
_CHECKPOINTS = 50
_SHAPES = ((28, 28, 1), (32, 32, 3))
_ROWS = (1, 32, signatures.BATCH_ROWS)
_METHODS = ("sr", "sctd", "sctd_soft")


def _selector(schema: Schema, model: str) -> Selector:
    network, generator = build_network(ModelChoice(model), schema), np.random.default_rng(0)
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


def _numbered(outputs: Any) -> dict[str, tf.Tensor]:
    return {f"output_{number}": x for number, x in enumerate(tf.nest.flatten(outputs))}


def _part(function: Callable[[Any], Any], spec: Any) -> LocalSession:
    """Serves a part of a model as the export is served."""
    traced = saved_model.traced(lambda x: _numbered(function(x)), spec)
    with tempfile.TemporaryDirectory() as folder:
        saved_model.save_signatures({signatures.DEFAULT: traced}, Path(folder))
        return LocalSession(Path(folder))


def _cpu_seconds(session: LocalSession, inputs: signatures.Batch) -> float:
    session.run(signatures.DEFAULT, inputs)  # The first run optimises the graph.
    start, runs = time.process_time(), 0
    while time.process_time() < start + _SECONDS.value / 4:
        session.run(signatures.DEFAULT, inputs)
        runs += 1
    return (time.process_time() - start) / runs


def _table() -> None:
    """Times a census-like table of 6 numbers and 8 categories, with the default model and SR."""
    knots, names = tuple(map(float, range(9))), tuple(f"Kind {n}" for n in range(12))
    columns = [Column(f"x{n}", f"x{n}", "number", knots=knots) for n in range(6)]
    columns += [Column(f"c{n}", f"c{n}", "category", categories=names) for n in range(8)]
    schema = Schema("table", ("no", "yes"), columns=tuple(columns), spelling=Spelling()).completed()
    selector, spec = _selector(schema, "linear"), input_spec(schema)
    network = selector.members[0].network
    head = _part(network.head, tf.TensorSpec(network.head.input_shape, name="inputs"))
    bare = _part(lambda x: network.head(network.frozen_features(x)), spec)
    checks, export = _part(lambda x: checked(x, schema), spec), _served(selector, "sr")
    print("| Rows | Export, rows a CPU second | Export / network | Head, ms | Network, ms ", end="")
    print("| Checks, ms | Export, ms |\n|---|---|---|---|---|---|---|")
    for rows in (1, 1000):
        inputs = signatures.by_name(schema.synthetic_inputs(rows))
        seconds = [_cpu_seconds(head, {"inputs": network.frozen_features(inputs).numpy()})]
        seconds += [_cpu_seconds(session, inputs) for session in (bare, checks, export)]
        parts = " | ".join(f"{each * 1e3:.2f}" for each in seconds)
        print(f"| {rows} | {rows / seconds[3]:,.0f} | {seconds[3] / seconds[1]:.1f} | {parts} |")


def _checkpoints() -> None:
    """Times SCTD over 50 checkpoints as a multiple of SR, with the `scatter` model."""
    print("| Images | Rows | SR, ms | SCTD / SR | Soft SCTD / SR |\n|---|---|---|---|---|")
    for shape in _SHAPES:
        selector = _selector(Schema("image", tuple("0123456789"), shape, "uint8"), "scatter")
        sessions = [_served(selector, name) for name in _METHODS]
        for rows in _ROWS:
            inputs = signatures.by_name(selector.schema.synthetic_inputs(rows))
            sr, *others = (_cpu_seconds(session, inputs) for session in sessions)
            ratios = " | ".join(f"{seconds / sr:.2f}" for seconds in others)
            print(f"| {'×'.join(map(str, shape))} | {rows} | {sr * 1e3:.2f} | {ratios} |")


def main(arguments: list[str]) -> None:
    logging.disable(logging.WARNING)
    for name in arguments[1:] or ["table", "checkpoints"]:
        {"table": _table, "checkpoints": _checkpoints}[name]()


if __name__ == "__main__":
    app.run(main)
