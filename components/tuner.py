"""A private search in place of the Trainer. Only its best trial leaves this step."""

import dataclasses
import math
import shutil
from pathlib import Path
from typing import Any

from tfdpsc import files
from tfdpsc.components.orchestration.component import Get, Job, Properties
from tfdpsc.components.trainer import Trainer
from tfdpsc.errors import UnmetError
from tfdpsc.privacy import search
from tfdpsc.privacy.budget import SearchBudget
from tfdpsc.privacy.charge import Charge
from tfdpsc.privacy.events import BestOf, Spend
from tfdpsc.training.checkpoints import CheckpointManager


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Tuner(Trainer):
    """Runs a secret number of trials, and keeps the one with the best noisy score.

    That number and the losers are in `trials/` until the search ends. The guarantee
    assumes that nobody looks there, or times the search.
    """

    ACTIVITY = "Searching (the number of trials is secret)"

    learning_rates: tuple[float, ...] = ()

    def spend(self, get: Get) -> Spend:
        budget = get(self.budget).budget
        return budget.spend("tuning", budget.learning, get(self.examples).part("train"))

    def run(self, job: Job) -> Properties:
        from tfdpsc.training import released_means, run

        folder, budget = job.folders["model"], job.get(self.budget).budget
        assert isinstance(budget, SearchBudget)
        charge = job.begin(budget.search, budget.insecure_seed, "search")
        charge.release_once(folder / "best.json", lambda: self._search(job, charge, budget))
        shutil.rmtree(folder / "trials", ignore_errors=True)
        if (best := files.read_json(folder / "best.json")["model"]) is None:
            raise UnmetError("The search found no model that trains. Lower --learning_rates.")
        released_means.warn_of_hidden(run.class_shares(CheckpointManager(folder / "checkpoints")))
        return {"model": best}

    def _search(self, job: Job, charge: Charge[BestOf], budget: SearchBudget) -> dict[str, Any]:
        folder = job.folders["model"]
        trials = folder / "trials"
        if not (trials / "draws.json").exists():
            count = search.draw_trial_count(charge)
            trials.mkdir(exist_ok=True)
            draws = charge.randomness.uniform(2 * count).reshape(count, 2).tolist()
            files.write_json(trials / "draws.json", {"draws": draws}, files.OWNER_ONLY)

        best, best_score = None, -math.inf
        for number, draws in enumerate(files.read_json(trials / "draws.json")["draws"]):
            trial = trials / str(number)
            if not (trial / "result.json").exists():
                trial.mkdir(exist_ok=True)
                result = self._trial(job, charge, budget, trial, draws)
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
        self,
        job: Job,
        charge: Charge[BestOf],
        budget: SearchBudget,
        folder: Path,
        draws: list[float],
    ) -> dict[str, Any]:
        from tfdpsc.training import run, trials

        network, data = self._initial_network(job), self._data(job)
        training, validation = search.parts(charge.part)
        plan, task = trials.draw_candidate(
            budget.candidates, self.learning_rates, self._task(job), network, draws
        )
        checkpoints = CheckpointManager(folder / "checkpoints")
        key = f"{job.get(self.examples).secret}/epochs/{job.token}/{folder.name}"
        try:
            own = charge.trial(plan, training)
            outcome = run.train(network, data, task, own, checkpoints, epoch_key=key)
        except UnmetError:  # It diverged, and loses.
            return {"score": None}
        units = data.units(network, task.settings, validation, run.class_shares(checkpoints))
        right = trials.count_right(network.head, units, charge.randomness)
        return {
            "score": search.noisy_score(charge, right),
            "model": self._finished(network, task, plan, checkpoints, vars(outcome)),
        }
