"""Holds a wired run to its limit, pays for it, and says what that adds to the total, and why."""

import logging
from collections.abc import Sequence

from tfdpsc.components import held_out
from tfdpsc.components.artifacts.examples import HELD_OUT
from tfdpsc.components.calibrator import Calibrator
from tfdpsc.components.orchestration.runner import Runner
from tfdpsc.components.orchestration.settings import Settings
from tfdpsc.components.pipelines import finished, first_release
from tfdpsc.components.pipelines.run_state import RunState, stored
from tfdpsc.components.trainer import Trainer
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.privacy.events import Part
from tfdpsc.privacy.ledger import Entry, LedgerState, Terms

WHAT_IS_FREE = (
    "What is paid for stays free: to predict, assess and export, and to choose another coverage, "
    "risk or method."
)
_LOG = logging.getLogger(__name__)


def require_allowed(runner: Runner, state: RunState, settings: Settings) -> LedgerState:
    """Refuses a spend that the user has not allowed. Returns the ledger as it would then be.

    Raises:
        InputError: The held-out data repeats the training data, or the ledger lacks a training.
        UnmetError: The limit would be passed, or a private model replaced by one that is not.
    """
    _require_kept_private(runner, state)
    entries, held = runner.entries(*state.ends()), runner.account.own().entries
    if new := [entry for entry in entries if entry.id not in held]:
        _require_whole_ledger(runner, {*held, *(entry.id for entry in new)})
        if state.held_out:
            held_out.require_apart(runner.get(state.held_out), runner.get(state.examples))
    if state.release is None and not is_paid_for(runner, state):
        entries.append(_first_calibration(runner, state))
    try:
        return runner.account.preview(entries, _terms(runner, state))
    except UnmetError as error:
        if not (new and held):
            raise
        cause = _cause(runner, settings, new, list(held.values()))
        raise UnmetError(f"This is a new spend, because {cause}. {error} {WHAT_IS_FREE}") from None


def pay_for(runner: Runner, state: RunState, settings: Settings) -> None:
    """Reserves all that the model still has to spend, before any of it starts."""
    _require_kept_private(runner, state)
    first_release.recheck(runner, state)
    before, terms = runner.account.own(), _terms(runner, state)
    runner.reserve(*state.ends(), terms=terms)
    after = runner.account.own()
    # A first calibration reads a split of its own, and can change only the last digits.
    if before.entries and not terms.is_under_way and after.epsilon > before.epsilon * 1.001:
        new = [entry for entry in after.entries.values() if entry.id not in before.entries]
        _LOG.warning(
            "This takes the total of %s from ε = %g to %g, because %s. Until the first result is "
            "saved, Ctrl-C takes it back.",
            *(runner.output_dir, before.epsilon, after.epsilon),
            _cause(runner, settings, new, list(before.entries.values())),
        )


def is_paid_for(runner: Runner, state: RunState) -> bool:
    """Whether the ledger holds a spend of these very models, whether finished or interrupted.

    A run that stopped right after its schema discovery counts too.
    """
    partition, held = runner.get(state.examples)["partition"], runner.account.own().entries
    discovery = {entry.id for entry in runner.entries(state.schema)}
    learning = {entry.id for entry in runner.entries(*state.models)} - discovery
    on_these = {key for key, entry in held.items() if entry.spend.part.partition == partition}
    return bool(learning & on_these or (discovery and discovery == on_these))


def _terms(runner: Runner, state: RunState) -> Terms:
    budget, own = runner.get(state.budget).budget, {e.id for e in runner.entries(*state.models)}
    is_calibrated = any(own <= made.spends.keys() for made in runner.history(Calibrator))
    is_under_way = is_paid_for(runner, state) and not is_calibrated
    return Terms(budget.delta, budget.accountant, budget.target_epsilon, is_under_way)


def _first_calibration(runner: Runner, state: RunState) -> Entry:
    """Returns what calibration will cost later. A model that could not afford it is of no use."""
    budget, examples = runner.get(state.budget).budget, runner.get(state.calibration_examples)
    edges = examples["edges"]["calibration"] if examples.nominal_size("calibration") else HELD_OUT
    part = Part(examples["partition"], edges[0], edges[1], examples["unit"])
    return Entry("calibration", budget.spend("calibration", budget.calibration, part))


def _require_kept_private(runner: Runner, state: RunState) -> None:
    if runner.get(state.budget).budget.private:
        return
    last = finished.Finished.find(runner.output_dir)
    if last and stored(last.state.budget).budget.private:
        raise UnmetError(
            f"This model has no privacy, and would replace the private one in {runner.output_dir}. "
            "Nothing was changed. Give a baseline another --output_dir."
        )


def _require_whole_ledger(runner: Runner, known: set[str]) -> None:
    """Only the ledger recorded what an earlier release's unfinished training had cost."""
    for training in runner.history(Trainer):
        saved = runner.root.glob(f"Trainer/model/{training.id}/checkpoints/weights-*")
        if training.token not in known and any(saved):
            raise InputError(
                f"{runner.output_dir} holds an unfinished training that its ledger has lost. "
                "Restore ledger.json, or first repeat the command that began that training."
            )


def _cause(runner: Runner, settings: Settings, new: Sequence[Entry], old: Sequence[Entry]) -> str:
    if all(entry.spend.purpose == "calibration" for entry in new):
        return "it reads calibration data again, for other records, scores or targets"
    last = finished.Finished.find(runner.output_dir)
    if changed := last and finished.changed_training_flags(last.settings, settings):
        return f"it trains again with another {', '.join(changed)}"
    if new[0].spend.part.partition not in {entry.spend.part.partition for entry in old}:
        return "it trains again: the data has changed, or how it is read"
    return "it trains again: the model has changed, or the folder holds no finished one like it"
