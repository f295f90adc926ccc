"""A search on public data. It costs nothing, and shows every trial."""

import dataclasses
import math
import tempfile
from pathlib import Path
from typing import Annotated, Any

import numpy as np

from tfdpsc.components.example_gen import split_of
from tfdpsc.components.model_check import exact_schema
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties, Takes
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.data import splits
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.planning import tuning
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.settings import TrainingSettings


@dataclasses.dataclass(frozen=True, eq=False)
class PublicTuner(Component):
    """Trains with the batch size and the noise that a private run on `num_units` would have.

    Trials are scored on the public data's calibration split.
    """

    OUTPUTS = {"trials": "Trials"}
    ACTIVITY = "Searching on the public data"

    examples: Annotated[Input, Takes("Examples")]
    model: ModelSource
    privacy: PrivacySettings
    recipe: TrainingSettings
    space: SearchSpace
    num_units: int
    train_fraction: float

    def run(self, job: Job) -> Properties:
        from tfdpsc.selection.methods.cross_entropy import CrossEntropy
        from tfdpsc.training import loop, trials
        from tfdpsc.training.batches import Units
        from tfdpsc.training.features import compute_features

        examples, randomness = job.artifact(self.examples), Randomness()
        schema = exact_schema(examples)
        network, family = (
            self.model.build(schema),
            self.model.family(schema.kind, schema.input_shape),
        )
        initial, objective = network.head.get_weights(), CrossEntropy(network.num_classes)

        def units_of(split: str) -> Units:
            records = split_of(examples, split)
            assert records.labels is not None
            return Units(
                compute_features(network.frozen_features, records, schema, job.scratch),
                schema.label_indices(records.labels),
                np.ones(len(schema.classes)),
                splits.unit_index(records),
                1 if records.groups is None else self.recipe.max_rows_per_group,
            )

        training, validation = units_of("train"), units_of("calibration")
        data = {
            "num_units": self.num_units,
            "train_fraction": self.train_fraction,
            "family": family,
        }
        plans = tuning.candidate_plans(self.privacy, self.space, **data)
        if not len(validation) or not len(training):
            raise InputError("There is too little public data to search on. Give more.")
        width = math.prod(training.features.shape[1:])
        results: dict[object, dict[str, Any]] = {}
        for draws in randomness.uniform(40 * self.space.trials).reshape(-1, 2):
            plan, recipe = trials.draw_candidate(
                plans, self.space.learning_rates, self.recipe, family, width, draws.tolist()
            )
            if (plan, recipe) in results or len(results) == self.space.trials:
                continue
            network.head.set_weights(initial)
            # The same noise for each example of a batch, where the public data has fewer.
            batch = min(plan.expected_batch_size, len(training))
            noise = plan.noise_multiplier * batch / plan.expected_batch_size
            imitation = dataclasses.replace(
                plan,
                sampling="poisson",
                sampling_prob=batch / len(training),
                expected_batch_size=batch,
                noise_multiplier=noise,
            )
            with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
                quick = dataclasses.replace(recipe, num_checkpoints=1)
                arguments = (imitation, quick, CheckpointManager(Path(folder)), loop.Unmetered())
                try:
                    loop.train(network.head, training, objective, *arguments, randomness)
                    right = trials.count_right(network.head, validation, objective, randomness)
                except UnmetError:  # It diverged.
                    right = 0.0
            results[plan, recipe] = {
                "learning_rate": recipe.learning_rate,
                "l2_norm_clip": plan.l2_norm_clip,
                "batch_size": round(plan.expected_batch_size),
                "steps": plan.steps,
                "schedule": recipe.schedule,
                "accuracy": right / len(validation),
            }
        return {"trials": {"trials": sorted(results.values(), key=lambda t: -t["accuracy"])}}
