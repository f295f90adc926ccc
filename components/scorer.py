"""Scores one split with every method. The scores are exact, and as private as the split."""

import dataclasses
from typing import Annotated

import numpy as np

from tfdpsc.components.example_gen import randomness_for, split_of
from tfdpsc.components.method_gen import methods_of, shared_selector
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.data import splits


def scores_of(scores: Artifact) -> tuple[np.ndarray, dict[str, tuple[np.ndarray, np.ndarray]]]:
    """Returns the labels and, by name, each row's score and whether its answer is right."""
    with np.load(scores.path / "scores.npz") as stored:
        labels = stored["labels"]
        rows = zip(scores["bounds"], stored["scores"], stored["top_classes"], strict=True)
        return labels, {name: (score, top_class == labels) for name, score, top_class in rows}


@dataclasses.dataclass(frozen=True, eq=False)
class Scorer(Component):
    """Scores the labelled rows; on the calibration split, one random such row of each person."""

    OUTPUTS = {"scores": "Scores"}
    ACTIVITY = "Scoring"

    examples: Annotated[Input, Takes("Examples")]
    schema: Annotated[Input, Takes("Schema")]
    models: Annotated[tuple[Input, ...], Takes("Model")]
    methods: Annotated[Input, Takes("Methods")]
    split: str
    insecure_seed: int | None = None

    def run(self, job: Job) -> Properties:
        from tfdpsc.training.features import input_blocks

        selector = shared_selector(job, self.schema, self.models)
        methods = methods_of(job.artifact(self.methods), selector)
        records = split_of(job.artifact(self.examples), self.split)
        if not records.has_label.all():  # No answer to such a row is right or wrong.
            records = records.take(records.has_label)
        if self.split == "calibration" and records.groups is not None:
            randomness = randomness_for(self.insecure_seed, "rows")
            records = records.take(splits.one_row_per_unit(records, randomness))
        assert records.labels is not None
        found = selector.score(input_blocks(records, selector.schema), methods)
        np.savez(
            job.folders["scores"] / "scores.npz",
            labels=selector.schema.label_indices(records.labels),
            scores=np.stack([found[name].score for name in methods]),
            top_classes=np.stack([found[name].top_class for name in methods]),
        )
        return {"scores": {"bounds": {name: method.bound for name, method in methods.items()}}}
