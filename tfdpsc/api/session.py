"""One call of `fit`: what it checks before the spend, and who hears of its progress."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfdpsc.api.arguments import warn_of_low_rate, with_loss_fitted
from tfdpsc.api.callbacks import KerasWatch
from tfdpsc.api.validation import METRICS, Validation
from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import standard
from tfdpsc.components.pipelines.run_state import RunState
from tfdpsc.components.progress import Progress
from tfdpsc.components.trainer import Trainer
from tfdpsc.data.schema import Schema
from tfdpsc.training.checkpoints import Watch

_LOG = logging.getLogger(__name__)


class Session(Progress):
    """Wires a training, and shows it to the user and to their callbacks.

    Neither callbacks nor validation data are in a cache key, so a finished run stays finished.
    """

    def __init__(
        self,
        wire: standard.Wire,
        verbose: int,
        callbacks: Sequence[Any] = (),
        validation: Validation | None = None,
    ) -> None:
        super().__init__(quiet=not verbose)
        self._wire, self._callbacks, self._validation = wire, callbacks, validation
        self._settings = Settings()
        self._is_wired = False
        self._watch: KerasWatch | None = None
        self._is_watched = bool(callbacks) or validation is not None

    def wire(
        self, runner: Runner, data: standard.Data, model: ModelSource, settings: Settings
    ) -> RunState:
        model.fingerprint()  # A missing model is refused before the data is read.
        examples, _ = standard.read_examples(runner, data, settings)
        self._settings = with_loss_fitted(settings, model, examples)
        state = self._wire(runner, examples, model, self._settings)
        if self._validation is not None and not all(map(runner.is_cached, state.models)):
            self._validation.require_public(examples)
        is_plain = type(getattr(state.models[0], "producer", None)) is Trainer  # No search or PATE.
        if is_plain and not (self._is_wired or runner.is_cached(state.models[0])):
            planned = runner.get(state.budget)
            if not state.has_public_data:
                warn_of_low_rate(settings.recipe, planned.budget.plan, planned["family"])
        self._is_wired = True  # A run is wired once for each way that its data may have been read.
        return state

    def watch(self, member: int, initial: Path, schema: Schema) -> Watch:
        if not self._is_watched:
            return Watch()
        assert self.budget is not None
        self._watch = KerasWatch(
            self._callbacks,
            self._validation,
            initial,
            schema,
            self.budget.plan,
            self._settings.recipe.num_checkpoints,
            self._settings.loss,
        )
        return self._watch

    def figures(self) -> str:
        last = self._watch.rows[-1] if self._watch and self._watch.rows else {}
        return "".join(f", {n} {last[n]:.4f}" for n in METRICS if last.get(n) is not None)

    def warn_if_unwatched(self) -> None:
        if self._is_watched and self._watch is None:
            _LOG.warning(
                "This run was finished already, so nothing was trained, called back or validated. "
                "Its history is that of the first call."
            )
