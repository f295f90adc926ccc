"""The pipeline as a command, stopped at one stage."""

import dataclasses
from pathlib import Path

from tfdpsc.api.display import forecast_text
from tfdpsc.components import workers
from tfdpsc.components.checks import WHAT_IS_FREE
from tfdpsc.components.example_gen import absolute
from tfdpsc.components.inputs import ModelSource, RecordFile, TeacherSource
from tfdpsc.components.pipeline import Pipeline
from tfdpsc.components.progress import Progress
from tfdpsc.components.public_data import source_like
from tfdpsc.components.publishing import Summary, override
from tfdpsc.components.run import Run
from tfdpsc.components.settings import Settings, changed_training_flags, fill, peel
from tfdpsc.components.update import Update
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.launch.command import Options, Output
from tfdpsc.launch.terminal import say, show_summary, suggest
from tfdpsc.privacy.ledger import FolderLedger
from tfdpsc.privacy.settings import SearchSpace, Voting

_DEMO = "digits"
_READING = {field.name for field in dataclasses.fields(Source)} - {"test_data"}


def perform(
    command: str,
    output: Output,
    flags: Options,
    space: SearchSpace | None = None,
    voting: Voting | None = None,
) -> None:
    """Runs the pipeline as far as a command asks: with a `space` a search, with `voting` PATE."""
    folder = Path(output.output_dir).expanduser()
    stage = "export" if command in ("run", "update") else command
    if command == "update":
        pipeline = _updating(folder, flags)
    elif command in ("evaluate", "export"):
        pipeline = _continuing(folder, stage, flags)
    else:
        pipeline = _training(folder, stage, flags, space, voting)
    if output.dry_run:
        _dry_run(pipeline)
        suggest("to do it", command, output_dir=folder, **flags)
        return
    data, settings = pipeline.reader.data, pipeline.settings
    group = settings.distribution.group()
    if group.size > 1:
        workers.require_agreement(group, data, settings)
    if group.index > 0:
        with Progress() as progress:
            count = workers.assist(group, data, settings, progress.began)
        say(f"Worker {group.index} is done, after {count} training(s). The chief has the results.")
        return
    chief = workers.Chief(group)
    with chief.leading(), Progress() as progress:
        summary = pipeline.perform(progress, chief)
    if pipeline.is_idle:
        return
    show_summary(summary, folder, settings)
    if stage != "train":
        _require_met(summary, settings.limits.strict)


def parsed(flags: Options) -> tuple[Source, Settings]:
    data, others = peel(Source, {"data": _DEMO, **flags})
    return data, Settings.of(others)


def _dry_run(pipeline: Pipeline) -> None:
    pipeline.settings.distribution.select_device()
    with Progress() as progress:
        forecast = pipeline.forecast(progress)
    say(forecast_text(dataclasses.replace(forecast, problems=[])))
    if forecast.problems:
        raise UnmetError(" ".join(forecast.problems))


def _require_met(summary: Summary, strict: bool) -> None:
    if summary["unmet"]:
        kept = "Nothing was pushed. The model is kept, so a looser target or limit is free."
        raise UnmetError(" ".join([*summary["unmet"], kept, *override(summary)]))
    if strict and summary["warnings"]:
        version = summary["pushed_version"]
        raise UnmetError(
            "--strict: the test split gave the warnings above. Its exact figures are private and "
            "may not decide a push, and the noisy counts showed no fault"
            + (f", so version {version} IS pushed." if version else ".")
            + " To gate on test figures, give public ones: --test_data and --public=test."
        )


def _training(
    folder: Path, stage: str, flags: Options, space: SearchSpace | None, voting: Voting | None
) -> Pipeline:
    """Returns the pipeline of `run` and its like, which take no flag from an earlier command."""
    data, settings = parsed(flags)
    if "data" not in flags:
        _require_demo(folder, settings)
    source = ModelSource(settings.model)
    teacher = TeacherSource.of(voting.teacher, source, voting) if voting else None
    queries = source_like(data, str(settings.public.public_data)) if voting else None
    return Pipeline.standard(
        folder, data, source, settings, stage, space=space, teacher=teacher, queries=queries
    )


def _continuing(folder: Path, stage: str, flags: Options) -> Pipeline:
    """Returns the pipeline of `evaluate` or `export`, which keep the flags that are left out."""
    last, flags = Run.load(folder), absolute(flags)
    earlier = _inherited_reading(last)
    # A path that is given again names the same thing, whatever has become of its file.
    same = {k: last.flags.get(k) for k in ("model", "public_data")} | {
        "delta": last.budget.budget.delta
    }
    new = {name: value for name, value in flags.items() if name not in same or value != same[name]}
    data, settings = fill(Source, {"data": _DEMO, **earlier, **new}), last.settings.amended(new)
    fixed = flags.keys() & _READING - ({"group_column"} if data.is_separate else set())
    changed = [f"--{k}" for k in sorted(fixed) if flags[k] != earlier.get(k)]
    if changed := changed + changed_training_flags(last.settings, settings):
        ledger = last.account.widest()
        raise UnmetError(
            f"The model in {folder} was trained with another {', '.join(changed)}, and `{stage}` "
            "never trains. Leave that out, or train again with `tfdpsc run`, which adds to the "
            f"ε = {ledger.epsilon:g} that is spent of {ledger.limit:g}, and names the "
            f"--total_epsilon that it needs. {WHAT_IS_FREE}"
        )
    return Pipeline.continuing(last, settings, stage, data)


def _updating(folder: Path, flags: Options) -> Pipeline:
    """Returns the pipeline of `update`, which keeps the served model's flags."""
    last = Run.load(folder)
    parent, flags, trains = last.served or last, absolute(flags), "data" in flags
    paths = [flags.pop(name) for name in ("data", "calibration_data") if flags.get(name)]
    if len(paths) != 1:
        raise InputError(
            "Give --data to learn from new records, or --calibration_data to choose only the "
            "thresholds anew from them, but not both."
        )
    reading, options = peel(Source, {**_inherited_reading(parent), **flags, "data": paths[0]})
    update = Update(parent, RecordFile(paths[0], reading), trains, reading.is_separate)
    return Pipeline.updating(update, update.settings(options), "export", reading)


def _inherited_reading(run: Run) -> Options:
    return {name: value for name, value in run.flags.items() if name in _READING}


def _require_demo(folder: Path, settings: Settings) -> None:
    """Refuses to spend a real budget on the digits only because --data was forgotten."""
    ledger, last = FolderLedger(folder).read(), Run.find(folder)
    is_granted = any(vars(settings.allowance).values()) or ledger.shared or ledger.total_epsilon
    was_demo = last is None or (last.flags and last.flags.get("data", _DEMO) == _DEMO)
    if is_granted or not was_demo:
        raise InputError(
            "--data is missing, and the built-in digits would be charged to a real budget. Give "
            "your data, or --data=digits if you mean them."
        )
