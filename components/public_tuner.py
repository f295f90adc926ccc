"""A search on public data. It costs nothing, and shows every trial."""

import dataclasses
import functools
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc.components.artifacts.examples import Examples
from tfdpsc.components.artifacts.training import Trials
from tfdpsc.components.orchestration.component import Component, Input, Job, Properties
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.data import splits
from tfdpsc.data.discovery.noisy_schema import discover_schema
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy import planning
from tfdpsc.privacy.charge import Reason, exact_counts, free
from tfdpsc.privacy.events import Part
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace
from tfdpsc.selection.settings import LossSettings
from tfdpsc.training.checkpoints import CheckpointManager
from tfdpsc.training.settings import TrainingSettings


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class PublicTuner(Component):
    """Trains with the batch size and the noise that a private run on `num_units` would have.

    Trials are scored on the public data's calibration split, with the class weights.
    """

    OUTPUTS = {"trials": Trials}
    ACTIVITY = "Searching on the public data"

    examples: Input[Examples]
    model: ModelSource
    privacy: PrivacySettings
    recipe: TrainingSettings
    space: SearchSpace
    num_units: int
    train_fraction: float
    loss: LossSettings | None = None

    def run(self, job: Job) -> Properties:
        from tfdpsc.selection import losses
        from tfdpsc.training import adaptation, run, trials

        examples, randomness = job.get(self.examples), Randomness()
        train, size = examples.split("train"), examples.nominal_size("train")
        exact = functools.partial(exact_counts, Reason.PUBLIC_DATA)
        schema = discover_schema(train, examples.declared(), exact(), size, randomness)
        network = self.model.build(schema)
        adaptation.noisy_statistics(network, train, schema, exact(), size, randomness, job.scratch)
        family, initial = (
            self.model.family(schema.kind, schema.input_shape),
            network.head.get_weights(),
        )
        objective = functools.partial(
            losses.make_objective, "plain", self.loss or LossSettings(), 0
        )
        usual, data = (
            run.Task(self.recipe, family, objective),
            run.TrainingData(train, schema, job.scratch),
        )
        held_out = run.TrainingData(examples.split("calibration"), schema, job.scratch)
        shares = np.bincount(held_out.labels[held_out.labels >= 0], minlength=network.num_classes)
        even = np.maximum(shares, 1) if self.recipe.is_balanced else None
        validation, count = (
            held_out.units(network, self.recipe, Part(""), even),
            splits.count_units(train),
        )
        if not len(validation) or not count:
            raise InputError("There is too little public data to search on. Give more.")
        most = float(validation.rows_of(np.arange(len(validation)), randomness)[2].sum())
        sizes = {"num_units": self.num_units, "train_fraction": self.train_fraction}
        plans = planning.candidate_plans(self.privacy, self.space, family=family, **sizes)
        results: dict[object, dict[str, Any]] = {}
        for draws in randomness.uniform(40 * self.space.trials).reshape(-1, 2):
            plan, task = trials.draw_candidate(
                plans, self.space.learning_rates, usual, network, draws.tolist()
            )
            recipe = task.settings
            if (plan, recipe) in results or len(results) == self.space.trials:
                continue
            network.head.set_weights(initial)
            # The same noise for each example of a batch, where the public data has fewer.
            batch = min(plan.expected_batch_size, count)
            noise = plan.noise_multiplier * batch / plan.expected_batch_size
            imitation = dataclasses.replace(
                plan,
                sampling="poisson",
                sampling_prob=batch / count,
                expected_batch_size=batch,
                noise_multiplier=noise,
            )
            with tempfile.TemporaryDirectory(dir=job.scratch) as folder:
                quick = dataclasses.replace(
                    task, settings=dataclasses.replace(recipe, num_checkpoints=1)
                )
                charge = free(imitation, Reason.PUBLIC_DATA)
                try:
                    run.train(network, data, quick, charge, CheckpointManager(Path(folder)))
                    right = trials.count_right(network.head, validation, randomness)
                except UnmetError:  # It diverged.
                    right = 0.0
            results[plan, recipe] = {
                "learning_rate": recipe.learning_rate,
                "l2_norm_clip": plan.l2_norm_clip,
                "batch_size": round(plan.expected_batch_size),
                "steps": plan.steps,
                "schedule": recipe.schedule,
                "accuracy": right / most,
            }
            if factor := recipe.embedding_rate_factor:
                results[plan, recipe]["embedding_rate_factor"] = factor
        ranked = sorted(results.values(), key=lambda trial: -trial["accuracy"])
        return {"trials": {"trials": ranked, "heeds_loss": True}}
