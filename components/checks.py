"""What is checked before a spend, by a run and by a dry run alike.

Each check takes the planned run. It raises to refuse, and may yield warnings. Checks read exact
data, so they speak to the owner only and never change the plan.
"""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from tfdpsc import upgrade
from tfdpsc.components import feasibility, gate, keys, public_data
from tfdpsc.components.artifacts import HELD_OUT, TEST_FILE
from tfdpsc.components.run import Run
from tfdpsc.components.settings import changed_training_flags
from tfdpsc.data import findings
from tfdpsc.data.overlap import overlaps
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.evaluation import measurement
from tfdpsc.privacy.events import Part
from tfdpsc.privacy.ledger import Entry, LedgerState, Terms
from tfdpsc.selection import choice

WHAT_IS_FREE = (
    "What is paid for stays free: to predict, assess and export, and to choose another coverage, "
    "risk or method."
)
_LOG = logging.getLogger(__name__)
Check = Callable[[Run], Iterable[str] | None]


def privacy_is_kept(run: Run) -> None:
    """Refuses to replace a private model by one that is not."""
    if not run.budget.budget.private and run.last and run.last.budget.budget.private:
        raise UnmetError(
            f"This model has no privacy, and would replace the private one in {run.folder}. "
            "Nothing was changed. Give a baseline another --output_dir."
        )


def ledger_is_whole(run: Run) -> None:
    """Refuses a new spend beside checkpoints whose cost only a lost ledger recorded."""
    if not _new_entries(run):
        return
    known = {*run.charged, *run.spends}
    for training in run.cache.history(keys.TRAINING, keys.UPDATE):
        checkpoints = training.folder("model").glob("checkpoints/weights-*")
        if training.token not in known and any(checkpoints):
            raise InputError(
                f"{run.folder} holds an unfinished training that its ledger has lost. "
                "Restore ledger.json, or first repeat the command that began that training."
            )


def files_are_apart(run: Run) -> None:
    """Refuses a new spend on a held-out file whose records are charged somewhere else too."""
    ends = {entry.spend.part.high for entry in _new_entries(run)}
    for split, (_, end) in (("calibration", HELD_OUT), ("test", TEST_FILE)):
        if end not in ends:
            continue
        others = run.payers(run.examples["partition"])
        run.require_known(others, run.holder(split).part(split))
        others += [(run.examples, name) for name in run.examples.hashed_splits]
        others += [(run.held_out, "calibration")] if run.held_out and HELD_OUT[1] in ends else []
        distinct = {(one.token, name): (one, name) for one, name in others}.values()
        pools = (one.split(name) for one, name in distinct if one.part(name).high != end)
        records = run.holder(split).split(split)
        if overlaps(records, pools):
            raise InputError(
                f"The held-out {split} data repeats the training data, or another split: it shares "
                "a person, or more rows or longer stretches of rows than chance explains. That "
                f"voids what is measured on it, and charges those records twice. Give records "
                f"that the run has not seen, or have --{split}_fraction hold some out."
            )
        if split == "test":
            declared = run.examples.declared(), run.examples["declarations"]
            findings.require_none(findings.of_records(records, *declared))


def frame_is_new(run: Run) -> None:
    """Refuses to pay again for a stored model's DataFrame, if it only reads otherwise now."""
    last = None if run.flags or run.is_paid_for or run.parent else run.last
    if last and not changed_training_flags(last.settings, run.settings):
        columns = last.schema.schema.columns
        upgrade.require_other_frame(last.examples, columns, run.examples, run.folder)


def within_limit(run: Run) -> None:
    """Refuses a spend that would pass the limit, and says why the command would spend."""
    try:
        ledger_after(run)
    except UnmetError as error:
        if not (run.charged and (new := _new_entries(run))):
            raise
        cause = _cause(run, new)
        raise UnmetError(f"This is a new spend, because {cause}. {error} {WHAT_IS_FREE}") from None


def unchecked_model_is_sound(run: Run) -> None:
    """Checks a stored model that was trained with no checks. Of what is paid for, it only warns."""
    examples, held_out = run.examples, run.held_out
    if upgrade.was_checked(examples) or not run.is_trained:
        return
    try:
        apart = held_out.split("calibration") if held_out and not held_out["repeats"] else None
        if apart is not None and overlaps(apart, [examples.split("train")]):
            raise InputError(
                "The held-out data repeats the training data, so the stated ε is too low for "
                "those records. Calibrate on records that training has not seen."
            )
        if run.budget["family"] in ("imported", "backbone"):
            from tfdpsc.training import provenance

            splits = map(examples.split, examples.hashed_splits)
            provenance.require_public(run.models[0].network(), splits, run.schema.schema)
    except InputError as error:
        if not run.has_spent_all:
            raise
        _LOG.warning("Do NOT share this model. %s", error)


def target_is_certifiable(run: Run) -> None:
    """Refuses an unknown class or column, and a target for which there are too few records."""
    # Once the release is made, it says itself what can be certified.
    if run.release is None or run.release.is_done or any(_have_begun(run)):
        return
    target = run.settings.target
    if target.coverage and not (target.rests_on_shares or target.has_stakes):
        return
    schema = run.schema.schema if run.schema.is_done else feasibility.likely_schema(run)
    records = run.holder("calibration").split("calibration")
    choice.require_enough(target, records, schema, _calibration_noise(run))


def shares_are_real(run: Run) -> None:
    """Refuses a precision or costs on a file whose two classes were evened out."""
    target = run.settings.target
    if target.class_shares or not (target.target_precision or target.has_costs):
        return
    if run.release is None or run.decision is None or run.decision.is_done:
        return
    if not run.release.is_done and any(_have_begun(run)):  # It resumes.
        return
    examples = run.holder("calibration")
    parts = [examples.split(name) for name in examples.hashed_splits]
    labels = np.concatenate([np.asarray(part.labels)[part.has_label] for part in parts])
    names, sizes = np.unique(labels, return_counts=True)
    if len(names) == 2 and sizes[0] == sizes[1]:
        raise InputError(
            f"The two classes have exactly {sizes[0]:,} rows each, as if they had been evened out. "
            "A precision and costs depend on how common each class is in use. Declare that, as in "
            f"--class_shares={names[0]}:0.03, or with 0.5 if they really are equally common."
        )


def outcome_is_useful(run: Run) -> Iterator[str]:
    """Refuses data from which nothing can be learned, and warns of what may go badly."""
    if not is_about_to_spend(run):
        return
    if not run.is_trained:
        yield from feasibility.warnings(run)
    _, schema = feasibility.schemas(run)
    gate.require_replaceable(run, schema)
    if names := run.settings.reporting.report_by:
        measurement.divided(run.holder("test").split("test"), schema, names)
    if run.release is not None:
        rows = run.holder("calibration").nominal_size("calibration")
        yield from feasibility.target_warnings(run.settings.target, rows, _calibration_noise(run))


ALL: tuple[Check, ...] = (
    privacy_is_kept,
    ledger_is_whole,
    files_are_apart,
    frame_is_new,
    within_limit,
    unchecked_model_is_sound,
    gate.sample_is_fair,
    shares_are_real,
    target_is_certifiable,
    outcome_is_useful,
)


def perform(check: Check, run: Run) -> None:
    """Runs a check, and logs its warnings. With --strict they refuse."""
    warnings = list(check(run) or ())
    if warnings and run.settings.limits.strict:
        raise UnmetError(f"{' '.join(warnings)} With --strict, nothing was spent.")
    for warning in warnings:
        _LOG.warning("%s", warning)


def is_about_to_spend(run: Run) -> bool:
    """Whether a training or a calibration is about to begin.

    One that has begun resumes, and to refuse it would only strand what it has paid.
    """
    return _have_begun(run) == {False}


def ledger_after(run: Run) -> LedgerState:
    """Returns the ledger as the run would leave it. A model must also afford its calibration."""
    entries, budget = run.entries(*run.ends), run.budget.budget
    if run.release is None and run.names and not run.is_paid_for:
        examples = run.holder("calibration")
        has_split = examples.nominal_size("calibration")
        low, high = examples["edges"]["calibration"] if has_split else HELD_OUT
        part = Part(examples["partition"], low, high, examples["unit"])
        entries.append(Entry("calibration", budget.spend("calibration", budget.calibration, part)))
    return run.account.preview(entries, _terms(run))


def reserve(run: Run) -> None:
    """Reserves all that the model still has to spend, and says what that adds to the total."""
    before, terms, new = run.account.of_folder(), _terms(run), _new_entries(run)
    cause = _cause(run, new) if new and before.entries and not terms.is_under_way else None
    run.reserve(terms)
    # A first calibration reads a split of its own, and can change only the last digits.
    if cause and (after := run.account.of_folder().epsilon) > before.epsilon * 1.001:
        _LOG.warning(
            "This takes the total of %s from ε = %g to %g, because %s. Until the first result is "
            "saved, Ctrl-C takes it back.",
            *(run.folder, before.epsilon, after, cause),
        )


def _new_entries(run: Run) -> list[Entry]:
    held = run.charged
    return [entry for entry in run.entries(*run.ends) if entry.id not in held]


def _terms(run: Run) -> Terms:
    budget, learning = run.budget.budget, {token for m in run.models for token in m.spends}
    calibrations = run.cache.history(keys.CALIBRATION)
    is_under_way = run.is_paid_for and not any(learning <= c.spends.keys() for c in calibrations)
    return Terms(budget.delta, budget.accountant, budget.target_epsilon, is_under_way)


def _have_begun(run: Run) -> set[bool]:
    """Says whether each spend of the next stage has begun."""
    before = [run.schema, *(run.parent.models if run.parent else ())]
    stage, behind = (run.ends, run.models) if run.is_trained else (run.models, before)
    earlier = {token for one in behind if one.is_done for token in one.spends}
    charged, entries = run.charged, run.entries(*stage)
    return {entry.started or entry.id in charged for entry in entries if entry.id not in earlier}


def _calibration_noise(run: Run) -> float:
    is_public = "calibration" in public_data.public_splits(run)
    return 0.0 if is_public else run.budget.budget.calibration.noise_multiplier


def _cause(run: Run, new: Sequence[Entry]) -> str:
    if all(entry.spend.purpose in ("calibration", "testing") for entry in new):
        return "it reads calibration data again, for other records, scores or targets"
    if changed := run.last and changed_training_flags(run.last.settings, run.settings):
        return f"it trains again with another {', '.join(changed)}"
    if all(one.spend.part.partition != new[0].spend.part.partition for one in run.charged.values()):
        return "it trains again: the data has changed, or how it is read"
    return "it trains again: the model has changed, or the folder holds no finished one like it"
