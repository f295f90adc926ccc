"""Turns a command's flags into a request. Only those of `to_train` can train."""

import dataclasses
from pathlib import Path

from tfdpsc.components.orchestration.inputs import ModelSource
from tfdpsc.components.orchestration.runner import address_of
from tfdpsc.components.orchestration.settings import Settings, peel
from tfdpsc.components.pipelines import outputs, standard
from tfdpsc.components.pipelines.finished import Finished, changed_training_flags
from tfdpsc.components.pipelines.run import Request
from tfdpsc.components.pipelines.run_state import stored
from tfdpsc.components.pipelines.spending import WHAT_IS_FREE
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.launch.cli.command import Options
from tfdpsc.launch.cli.remembered import Remembered, absolute, merged
from tfdpsc.privacy.ledger import Account, FolderLedger

_DEMO = "digits"
_READING = {field.name for field in dataclasses.fields(Source)} - {"test_data"}


def to_train(
    folder: Path, stage: str, given: Options, wire: standard.Wire | None = None
) -> tuple[Request, Remembered]:
    """Returns the request of `run` and its like, which take no flag from an earlier command."""
    last = Remembered.read(folder)
    data, settings = _parsed(given)
    if "data" not in given:
        _require_demo(folder, last, settings)
    request = Request(
        folder, data, ModelSource(settings.model), settings, stage, wire or standard.wire_training
    )
    request = dataclasses.replace(request, earlier_test_data=last.flags.get("test_data"))
    return request, Remembered(given)


def to_continue(folder: Path, stage: str, given: Options) -> tuple[Request, Remembered]:
    """Returns the request of `evaluate` or `export`, which keep the flags that are left out."""
    last, done, given = Remembered.read(folder), Finished(*outputs.latest(folder)), absolute(given)
    # The last command may have broken off on other records than the model's.
    is_last = last.examples in (None, address_of(stored(done.state.examples)))
    reading = {k: v for k, v in last.flags.items() if k in _READING and is_last}
    earlier = done.settings.options()
    for name in ("ledger", "total_epsilon", "distribute", "device", "calibration_data"):
        earlier.pop(name, None)
    # A path that is given again names the same thing, whatever has become of its file.
    again: set[str] = {
        k for k in ("model", "public_data") if k in given and given[k] == last.flags.get(k)
    }
    if given.get("delta") == stored(done.state.budget).budget.delta:
        again.add("delta")
    new = {name: value for name, value in given.items() if name not in again}
    data, settings = _parsed(merged(earlier | reading, new))
    changed = [f"--{k}" for k in sorted(given.keys() & _READING) if given[k] != reading.get(k)]
    if changed := changed + changed_training_flags(done.settings, settings):
        ledger = Account(folder).widest()
        raise UnmetError(
            f"The model in {folder} was trained with another {', '.join(changed)}, and `{stage}` "
            "never trains. Leave that out, or train again with `tfdpsc run`, which adds to the "
            f"ε = {ledger.epsilon:g} that is spent of {ledger.limit:g}, and names the "
            f"--total_epsilon that it needs. {WHAT_IS_FREE}"
        )
    flags = merged(last.flags, given) if is_last else last.flags
    request = Request(folder, data, None, settings, stage, finished=done)
    return request, dataclasses.replace(last, flags=flags)


def _parsed(flags: Options) -> tuple[Source, Settings]:
    data, others = peel(Source, {"data": _DEMO, **flags})
    return data, Settings.of(others)


def _require_demo(folder: Path, last: Remembered, settings: Settings) -> None:
    """Refuses to spend a real budget on the digits only because --data was forgotten."""
    own = FolderLedger(folder).read()
    is_granted = any(vars(settings.allowance).values()) or own.shared or own.total_epsilon
    # Python and the first release's `tune` and `pate` left no flags, and may have read anything.
    was_demo = last.flags.get("data", _DEMO) == _DEMO and (last.is_complete or last.examples)
    if is_granted or (own.entries and not was_demo):
        raise InputError(
            "--data is missing, and the built-in digits would be charged to a real budget. Give "
            "your data, or --data=digits if you mean them."
        )
