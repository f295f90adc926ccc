"""A private search in place of the Trainer. Only its best trial leaves this step."""

import dataclasses
import math
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfdpsc import files
from tfdpsc.components.budget_splitter import budget_of
from tfdpsc.components.example_gen import part_of, randomness_for, secret_of
from tfdpsc.components.orchestration.artifact import Artifact
from tfdpsc.components.orchestration.component import Input, Job, Properties
from tfdpsc.components.schema_gen import schema_of
from tfdpsc.components.trainer import Trainer
from tfdpsc.errors import UnmetError
from tfdpsc.privacy.events import Spend
from tfdpsc.privacy.planning import tuning
from tfdpsc.training.checkpoints import CheckpointManager


@dataclasses.dataclass(frozen=True, eq=False)
class Tuner(Trainer):
    """Keeps the number of trials and the losers in `trials/`, and deletes it before it ends.

    The guarantee assumes that nobody looks there, or times the search.
    """

    ACTIVITY = "Searching (the number of trials is secret)"

    learning_rates: tuple[float, ...] = ()

    def spend(self, artifact: Callable[[Input], Artifact]) -> Spend:
        budget = budget_of(artifact(self.budget))
        assert budget.search is not None
        part = part_of(artifact(self.examples), "train")
        return Spend("tuning", budget.charge_for(budget.search), part)

    def run(self, job: Job) -> Properties:
        folder = job.folders["model"]
        job.release_once(folder / "best.json", lambda: self._search(job, folder))
        shutil.rmtree(folder / "trials", ignore_errors=True)
        if (best := files.read_json(folder / "best.json")["model"]) is None:
            raise UnmetError("The search found no model that trains. Lower --learning_rates.")
        return {"model": best}

    def _search(self, job: Job, folder: Path) -> dict[str, Any]:
        budget, trials = budget_of(job.artifact(self.budget)), folder / "trials"
        assert budget.search is not None
        if not (trials / "draws.json").exists():
            randomness = randomness_for(budget.insecure_seed, "search")
            count = tuning.draw_trial_count(budget.search, randomness)
            trials.mkdir(exist_ok=True)
            draws = randomness.uniform(2 * count).reshape(count, 2).tolist()
            files.write_json(trials / "draws.json", {"draws": draws}, files.OWNER_ONLY)

        best, best_score = None, -math.inf
        for number, draws in enumerate(files.read_json(trials / "draws.json")["draws"]):
            trial = trials / str(number)
            if not (trial / "result.json").exists():
                trial.mkdir(exist_ok=True)
                files.write_json(trial / "result.json", self._trial(job, trial, draws))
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

    def _trial(self, job: Job, folder: Path, draws: list[float]) -> dict[str, Any]:
        from tfdpsc.selection.methods import registry
        from tfdpsc.training import loop, trials

        examples, budget = job.artifact(self.examples), budget_of(job.artifact(self.budget))
        schema, family = schema_of(job.artifact(self.schema)), job.artifact(self.budget)["family"]
        network = self._initial_network(job, schema)
        training, validation = (
            self._units(job, network, schema, part)
            for part in tuning.search_parts(part_of(examples, "train"))
        )
        plan, recipe = trials.draw_candidate(
            budget.candidates,
            self.learning_rates,
            dataclasses.replace(self.recipe, engine=self.engine),
            family,
            math.prod(training.features.shape[1:]),
            draws,
        )
        objective = registry.make_objective("plain", self.loss, 0, network.num_classes, 0)
        randomness = randomness_for(budget.insecure_seed, f"trial/{folder.name}")
        checkpoints = CheckpointManager(folder / "checkpoints")
        arguments = (training, objective, plan, recipe, checkpoints, loop.Unmetered(), randomness)
        try:
            key = f"{secret_of(examples)}/epochs/{job.token}/{folder.name}"
            outcome = loop.train(network.head, *arguments, epoch_key=key)
        except UnmetError:  # It diverged, and loses.
            return {"score": None}
        network.save(folder / "network")
        assert budget.search is not None
        noise = tuning.score_noise(budget.search) * float(randomness.normal(()))
        return {
            "score": trials.count_right(network.head, validation, objective, randomness) + noise,
            "model": self._properties(outcome, checkpoints, plan, recipe),
        }
