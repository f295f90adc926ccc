"""Selectors from small untrained networks and made-up checkpoints, and their exports."""

import dataclasses
from pathlib import Path

import keras
import numpy as np

from tfdpsc import files
from tfdpsc.data.schema import Column, Schema
from tfdpsc.models.build import build_network, network_from_model
from tfdpsc.models.settings import ModelChoice
from tfdpsc.privacy import report
from tfdpsc.selection import losses
from tfdpsc.selection.rules import SingleThreshold
from tfdpsc.selection.scores import Member, Method, make_method
from tfdpsc.selection.selector import RowScores, Selector
from tfdpsc.selection.settings import LossSettings, ScoreSettings
from tfdpsc.serving import saved_model, validation
from tfdpsc.training.checkpoints import Checkpoint

CLASSES = ("a", "b", "ç")
VECTORS = Schema("array", CLASSES, (6,))
IMAGES = Schema("image", CLASSES, (16, 16, 3), "uint8")
JOB = Column("job", "job", "category", categories=("cook", "pilot", "7"))
AGE = Column("age (years)", "age_years", "number", knots=(0.0, 30.0, 60.0, 90.0))
SINCE = Column("since", "since", "date", knots=(0.0, 20000.0))
TABLE = Schema("table", CLASSES, columns=(JOB, AGE, SINCE))
CHECKPOINTS = 4
METHODS = (
    *("sr", "sctd", "sctd_soft", "mcdo", "top_logit", "de", "de_sctd"),
    *("dg/rejection", "sat/rejection", "sn/rejection@0.8"),
)


@dataclasses.dataclass(frozen=True)
class Export:
    folder: Path
    selector: Selector
    method: Method
    threshold: float
    scores: RowScores  # Offline, of `synthetic_inputs(10)`.

    def problems(self):
        parts = (self.folder, self.selector, self.method, SingleThreshold(self.threshold))
        return " ".join(validation.find_problems(*parts))

    def offline(self, inputs):
        return self.selector.score([inputs], {"": self.method})[""]


def member(schema, model, seed=0, extra_outputs=0):
    if isinstance(model, str):
        model = ModelChoice(model, dropout=0.2, seed=seed)
    if isinstance(model, ModelChoice):
        network = build_network(model, schema)
    else:
        network = network_from_model(model, schema, ModelChoice())
    if extra_outputs:
        network = network.with_extra_outputs(extra_outputs, seed)
    generator = np.random.default_rng(seed)
    for variable in network.head.trainable_variables:
        if schema is TABLE and variable.ndim > 1:  # It starts near zero, and answers all alike.
            variable.assign(generator.normal(size=variable.shape))
    last = [variable.numpy() for variable in network.head.trainable_variables]
    history = [
        [(w + generator.normal(0, w.std() / 2, w.shape)).astype(w.dtype) for w in last]
        for _ in range(CHECKPOINTS - 1)
    ]
    return Member(network, [Checkpoint(t, t, w) for t, w in enumerate([*history, last], 1)])


def sealed(folder):
    """Gives a made-up export as much of a report as a push reads."""
    privacy = dict.fromkeys(report.Privacy.__dataclass_fields__, 1) | {"accountant": "rdp"}
    stored = {"format_version": 3, "privacy": privacy, "files": report.shipped_hashes(folder)}
    (folder / report.REPORT_PATH).parent.mkdir(exist_ok=True)
    files.write_json(folder / report.REPORT_PATH, stored | {"checksum": report.checksum(stored)})
    return folder


def exported(folder, schema, model, name="sr", **scoring):
    """Exports with a threshold that about half of the synthetic inputs meet."""
    extra = losses.extra_outputs(name.partition("/")[0], len(schema.classes))
    members = [member(schema, model, i, extra) for i in range(2 if name.startswith("de") else 1)]
    selector = Selector(schema, members)
    method = make_method(name, members, LossSettings(), ScoreSettings(**scoring))
    scores = selector.score([schema.synthetic_inputs(10)], {"": method})[""]
    threshold = float(np.median(scores.score))
    saved_model.write_saved_model(selector, method, SingleThreshold(threshold), folder)
    sealed(folder)
    return Export(folder, selector, method, threshold, scores)


def with_lookup_table():
    job, age = keras.Input((1,), dtype="string", name="job"), keras.Input((1,), name="age_years")
    lookup = keras.layers.StringLookup(vocabulary=list(JOB.categories), output_mode="one_hot")
    features = keras.layers.Concatenate()([keras.ops.cast(lookup(job), "float32"), age / 90])
    return Schema("table", CLASSES, columns=(JOB, AGE)), keras.Model(
        [job, age], keras.layers.Dense(3)(features)
    )


def with_grouped_convolution():
    layers = [keras.layers.Conv1D(4, 3, groups=2), keras.layers.Flatten(), keras.layers.Dense(3)]
    return Schema("array", CLASSES, (5, 4)), keras.Sequential([keras.Input((5, 4)), *layers])


RECIPES = {
    **{name: lambda name=name: (VECTORS, "mlp", name) for name in METHODS},
    "images": lambda: (IMAGES, "scatter", "sctd"),
    "table": lambda: (TABLE, "linear", "sctd_soft"),
    "lookup": lambda: (*with_lookup_table(), "sctd"),
    "grouped": lambda: (*with_grouped_convolution(), "sctd"),
}
