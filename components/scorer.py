"""Scorer: scores one split with every method. The scores are exact, and as private as the split."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from tfdpsc.components import keys
from tfdpsc.components.artifacts import Examples, Methods, Model, Scores
from tfdpsc.components.component import Channel, Component, StandardComponent
from tfdpsc.components.run import Job, Properties, Run
from tfdpsc.data import splits
from tfdpsc.data.reading import read
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, require_choice
from tfdpsc.privacy.randomness import Randomness, seed_for
from tfdpsc.selection.settings import ScoreSettings, logits_of


class Scorer(StandardComponent):
    """The scorer of one split, by every method that the models offer. The scores are private.

        scores = Scorer(examples=examples, models=models, split="test").outputs["scores"]

    Args:
        examples: The ExampleGen's.
        models: Every Trainer's.
        split: `calibration` for the Calibrator, or `test` for the Evaluator. A component of your
            own may also read `train`.
        **options: The flags of the scores, such as `sctd_k`. All Scorers need the same.
    """

    OUTPUTS = {"scores": Scores}
    SETTINGS = (ScoreSettings,)

    def __init__(
        self,
        *,
        examples: Channel[Examples],
        models: Sequence[Channel[Model]],
        split: str,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        require_choice("split", split, ("train", "calibration", "test"))
        self.examples = self._wired("examples", examples, Examples)
        self.models, self.split = self._all_wired("models", models, Model), split

    @staticmethod
    def plan(run: Run, split: str, with_logits: bool = True) -> Scores:
        """Plans the scores of the labelled rows; for calibration, of one random row of each person.

        Without `with_logits`, stored scores serve even if they hold no logits.
        """
        names = run.settings.method.with_chosen(run.names)
        if run.methods is None or names != run.names:
            run.names = names
            run.methods = methods_of(run)
        seed = run.settings.privacy.insecure_seed if split == "calibration" else None
        return run.cached(
            keys.SCORING,
            functools.partial(Scorer._score, run, split, run.methods),
            examples=run.holder(split),
            schema=run.schema,
            models=run.models,
            methods=run.methods,
            split=split,
            insecure_seed=seed,
            with_logits=with_logits,
        )

    @staticmethod
    def _score(run: Run, split: str, offered: Methods, job: Job) -> Properties:
        selector, records = run.selector(), run.holder(split).split(split)
        rows = np.flatnonzero(records.has_label)  # No answer to another row is right or wrong.
        if len(rows) < len(records):
            records = records.take(rows)
        if split == "calibration" and records.groups is not None:
            randomness = Randomness(seed_for(run.settings.privacy.insecure_seed, "rows"))
            drawn = splits.one_row_per_unit(records, randomness)
            records, rows = records.take(drawn), rows[drawn]
        methods = offered.build(selector)
        sources = {logits_of(name, list(methods)) for name in methods}
        labels, found = selector.score_records(records, methods, sources)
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


def require_split(user: Component, scores: Channel[Scores], split: str, reason: str) -> None:
    """Refuses a component that is wired to the Scorer of another split."""
    scorer = scores.producer
    assert isinstance(scorer, Scorer)
    if scorer.split != split:
        raise InputError(
            f"The {type(user).__name__} got scores of the {scorer.split} split, but {reason}. "
            f'Wire it to a Scorer with split="{split}".'
        )


def methods_of(run: Run) -> Methods:
    """Plans the scores' settings, and SCTD's empirical statistics where public data is given."""
    settings: dict[str, Any] = {"loss": run.settings.loss, "scoring": run.settings.scoring}
    public_data = None
    if run.settings.scoring.sctd_weighting == "empirical":
        public_data = Source(str(run.settings.public.public_data))

    def make(job: Job) -> Properties:
        rates = None
        if public_data is not None:
            selector = run.selector()
            records = read(public_data, selector.schema, scratch=run.root).records
            rates = selector.disagreement_rates(records)
        facts = ["the inputs that SCTD's weights come from"] if rates else []
        stored = {name: dataclasses.asdict(one) for name, one in settings.items()}
        return {"methods": {"names": run.names, **stored, "rates": rates, "public_facts": facts}}

    key = {"schema": run.schema, "models": run.models, "names": run.names}
    return run.cached(keys.METHODS, make, **key, **settings, public_data=public_data)
