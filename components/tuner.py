"""Searches for hyperparameters: a paid one on the private data, and a free one on public data."""

import dataclasses
import functools
import math
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tfdpsc import files
from tfdpsc.components import example_gen, keys
from tfdpsc.components.artifacts import Examples, Model
from tfdpsc.components.budget_splitter import privacy_of
from tfdpsc.components.inputs import MemoryData
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.components.settings import Settings
from tfdpsc.components.trainer import Trainer
from tfdpsc.data import splits
from tfdpsc.data.noisy_schema import discover_schema
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import Fractions, Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.budget import candidate_plans
from tfdpsc.privacy.charge import Charge, Reason, exact_counts, free
from tfdpsc.privacy.events import BestOf, Part, Plan
from tfdpsc.privacy.randomness import Randomness
from tfdpsc.privacy.settings import PrivacySettings, SearchSpace
from tfdpsc.training.checkpoints import CheckpointManager


@dataclasses.dataclass(eq=False)
class Tuner(Trainer):
    """A private search in the Trainer's place. Only its best trial, by a noisy score, leaves it.

    The number of trials and the losers are in `trials/` until the search ends. The guarantee
    assumes that nobody looks there, or times the search.
    """

    space: SearchSpace

    def plan(self, run: Run) -> Model:
        budget = run.budget.budget
        assert budget.search is not None
        spend = budget.spend("tuning", budget.search, run.examples.part("train"))
        key = {**self._key(run), "learning_rates": self.space.learning_rates}
        return run.cached(keys.SEARCH, functools.partial(self._train, run), spend, **key)

    def rehearsed(self, schema: Schema) -> Trainer:
        lowest = tuple(sorted(self.space.learning_rates)[:1])  # The others may diverge.
        return Tuner(dataclasses.replace(self.space, learning_rates=lowest))

    def _train(self, run: Run, job: Job) -> Properties:
        from tfdpsc.training import released_means

        folder, search = job.folders["model"], run.budget.budget.search
        assert search is not None
        charge = run.begin(job, search, "search")
        charge.release_once(folder / "best.json", lambda: self._search(run, job, charge))
        shutil.rmtree(folder / "trials", ignore_errors=True)
        if (best := files.read_json(folder / "best.json")["model"]) is None:
            raise UnmetError("The search found no model that trains. Lower --learning_rates.")
        released_means.warn_of_hidden(CheckpointManager(folder / "checkpoints").class_shares())
        return {"model": best}

    def _search(self, run: Run, job: Job, charge: Charge[BestOf]) -> dict[str, Any]:
        from tfdpsc.training.trials import draw_trial_count

        folder = job.folders["model"]
        trials = folder / "trials"
        if not (trials / "draws.json").exists():
            count = draw_trial_count(charge)
            trials.mkdir(exist_ok=True)
            draws = charge.randomness.uniform(2 * count).reshape(count, 2).tolist()
            files.write_json(trials / "draws.json", {"draws": draws}, files.OWNER_ONLY)

        best, best_score = None, -math.inf
        for number, draws in enumerate(files.read_json(trials / "draws.json")["draws"]):
            trial = trials / str(number)
            if not (trial / "result.json").exists():
                trial.mkdir(exist_ok=True)
                result = self._trial(run, job, charge, trial, draws)
                charge.meter.advance(0, 0)  # From here on, stopping would select among the trials.
                files.write_json(trial / "result.json", result)
            score = files.read_json(trial / "result.json")["score"]
            loser: Path | None = trial
            if score is not None and score > best_score:
                loser, best, best_score = best, trial, score
            if loser is not None:
                shutil.rmtree(loser / "checkpoints", ignore_errors=True)
        if best is None:
            return {"model": None}
        for name in ("network", "checkpoints"):
            shutil.copytree(best / name, folder / name, dirs_exist_ok=True)
        return {"model": files.read_json(best / "result.json")["model"]}

    def _trial(
        self, run: Run, job: Job, charge: Charge[BestOf], folder: Path, draws: list[float]
    ) -> dict[str, Any]:
        from tfdpsc.training import loop, trials

        network, data, budget = self._initial_network(run, job), self._data(run), run.budget.budget
        training, validation = trials.parts(charge.part)
        plan, task = trials.draw_candidate(
            budget.candidates, self.space.learning_rates, self._task(run), network, draws
        )
        checkpoints = CheckpointManager(folder / "checkpoints")
        key = f"{run.examples.secret}/epochs/{job.token}/{folder.name}"
        try:
            trial = charge.trial(plan, training)
            outcome = loop.train(network, data, task, trial, checkpoints, epoch_key=key)
        except UnmetError:  # It diverged, and loses.
            return {"score": None}
        units = data.units(network, task.settings, validation, checkpoints.class_shares())
        right = trials.count_right(network.head, units, charge.randomness)
        return {
            "score": trials.noisy_score(charge, right),
            "model": self._finished(run, network, task, plan, checkpoints, vars(outcome)),
        }


def search_in_public(
    run: Run,
    public: Source | MemoryData,
    space: SearchSpace,
    require_public: Callable[[Run], object] | None,
) -> list[dict[str, Any]]:
    """Returns the settings and the accuracy of each trial on public data, best first.

    Trials have the batch size and the noise that a private run would have, and are scored on a
    fifth of the public data, with the class weights. Of the private data they use only N.

    Args:
        run: Holds the private examples, unless `require_public` is None.
        public: Labelled records.
        space: What to search.
        require_public: Refuses the public data before a new search, if it is not what it claims.
    """
    settings, shares, plainly = run.training, Fractions(0.2, 0.0), PrivacySettings()
    examples = example_gen.split(run, public, shares, 1, privacy=plainly)
    examples = example_gen.sized(run, examples, public, shares, 1, plainly)[-1]
    sized = run.examples if require_public else examples
    privacy = privacy_of(run) if require_public else settings.privacy
    sizes = {"num_units": sized["num_units"], "train_fraction": sized["edges"]["train"][1]}

    def make(job: Job) -> Properties:
        plans = functools.partial(candidate_plans, privacy, space, **sizes)
        results = _public_trials(run, examples, space, plans)
        ranked = sorted(results, key=lambda trial: -trial["accuracy"])
        return {"trials": {"trials": ranked, "heeds_loss": True}}

    key = {"examples": examples, "model": run.source, "privacy": privacy, "recipe": settings.recipe}
    searched = functools.partial(run.cached, keys.PUBLIC_SEARCH, make, **key, space=space, **sizes)
    plain = searched(loss=None)
    # A search from when trials had no entropy term stands, or another winner would be paid for.
    has_entropy = settings.loss.entropy_weight and (not plain.is_done or plain["heeds_loss"])
    trials = searched(loss=settings.loss) if settings.loss.loss or has_entropy else plain
    if require_public and not trials.is_done:
        require_public(run)
    return trials["trials"]


def _public_trials(
    run: Run, examples: Examples, space: SearchSpace, plans_for: Callable[..., Sequence[Plan]]
) -> Iterator[dict[str, Any]]:
    """Trains different candidates from the same initial weights, and yields how each did."""
    from tfdpsc.selection import losses
    from tfdpsc.training import adaptation, loop, trials

    train, size, randomness = examples.split("train"), examples.nominal_size("train"), Randomness()
    exact = functools.partial(exact_counts, Reason.PUBLIC_DATA)
    schema = discover_schema(train, examples.declared(), exact(), size, randomness)
    network, family = run.source.build(schema), run.source.family(schema.kind, schema.input_shape)
    adaptation.noisy_statistics(network, train, schema, exact(), size, randomness, run.root)
    objective = functools.partial(losses.make_objective, "plain", run.training.loss, 0)
    recipe = dataclasses.replace(run.training.recipe, num_checkpoints=1)
    usual = loop.Task(recipe, family, objective)

    data, count = loop.TrainingData(train, schema, run.root), splits.count_units(train)
    held_out = loop.TrainingData(examples.split("calibration"), schema, run.root)
    shares = np.bincount(held_out.labels[held_out.labels >= 0], minlength=network.num_classes)
    even = np.maximum(shares, 1) if recipe.is_balanced else None
    validation = held_out.units(network, recipe, Part(""), even)
    if not len(validation) or not count:
        raise InputError("There is too little public data to search on. Give more.")
    most = float(validation.rows_of(np.arange(len(validation)), randomness)[2].sum())

    plans, initial = plans_for(family=family), network.head.get_weights()
    draws = randomness.uniform(40 * space.trials).reshape(-1, 2).tolist()
    drawn = (trials.draw_candidate(plans, space.learning_rates, usual, network, d) for d in draws)
    for plan, task in list(dict.fromkeys(drawn))[: space.trials]:
        network.head.set_weights(initial)
        with tempfile.TemporaryDirectory(dir=run.root) as folder:
            charge = free(trials.imitation(plan, count), Reason.PUBLIC_DATA)
            try:
                loop.train(network, data, task, charge, CheckpointManager(Path(folder)))
                right = trials.count_right(network.head, validation, randomness)
            except UnmetError:  # It diverged.
                right = 0.0
        factor = task.settings.embedding_rate_factor
        yield {
            "learning_rate": task.settings.learning_rate,
            "l2_norm_clip": plan.l2_norm_clip,
            "batch_size": round(plan.expected_batch_size),
            "steps": plan.steps,
            "schedule": task.settings.schedule,
            "accuracy": right / most,
        } | ({"embedding_rate_factor": factor} if factor else {})


def options_of(trial: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that a trial had."""
    return {name: v for name, v in trial.items() if name != "accuracy" and v is not None}


def require_plain(settings: Settings) -> None:
    if settings.method.training != "plain":
        raise InputError("A search trains one plain model. Use a method that needs no other.")
