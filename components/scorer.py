"""Scores one split with every method. The scores are exact, and as private as the split."""

import dataclasses

import numpy as np

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.selection import Methods, Scores
from tfdpsc.components.artifacts.training import Model, ReleasedSchema
from tfdpsc.components.method_gen import shared_selector
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.data import splits
from tfdpsc.privacy.randomness import Randomness, seed_for
from tfdpsc.selection.candidates import logits_of


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Scorer(Component):
    """Scores the labelled rows; on the calibration split, one random such row of each person.

    Attributes:
        with_logits: Whether stored scores that lack logits, as the first release's do, are made
            again. That changes the cache key of every step that reads them.
    """

    OUTPUTS = {"scores": Scores}
    ACTIVITY = "Scoring"

    examples: Input[Examples]
    schema: Input[ReleasedSchema]
    models: tuple[Input[Model], ...]
    methods: Input[Methods]
    split: str
    insecure_seed: int | None = None
    with_logits: bool = False

    def run(self, job: Job) -> Properties:
        selector = shared_selector(job, self.schema, self.models)
        methods = job.get(self.methods).build(selector)
        records = job.get(self.examples).split(self.split)
        rows = np.flatnonzero(records.has_label)  # No answer to another row is right or wrong.
        if len(rows) < len(records):
            records = records.take(rows)
        if self.split == "calibration" and records.groups is not None:
            randomness = Randomness(seed_for(self.insecure_seed, "rows"))
            drawn = splits.one_row_per_unit(records, randomness)
            records, rows = records.take(drawn), rows[drawn]
        labels, found = selector.score_records(records, methods)
        sources = {logits_of(name, list(methods)) for name in methods}
        np.savez(
            job.folders["scores"] / "scores.npz",
            labels=labels,
            scores=np.stack([found[name].score for name in methods]),
            top_classes=np.stack([found[name].top_class for name in methods]),
            rows=rows,
            **{f"logits {name}": found[name].logits for name in sources},
        )
        bounds = {name: method.bound for name, method in methods.items()}
        return {"scores": {"bounds": bounds, "schema": selector.schema.to_json()}}
