"""The pipeline as a command, stopped at one stage."""

import dataclasses
import functools
from pathlib import Path

from tfdpsc.components import workers
from tfdpsc.components.checks import WHAT_IS_FREE
from tfdpsc.components.example_gen import absolute
from tfdpsc.components.inputs import ModelSource, RecordFile, TeacherSource
from tfdpsc.components.progress import Progress, forecast_text
from tfdpsc.components.public_data import source_like
from tfdpsc.components.publishing import Summary, require_met
from tfdpsc.components.run import Run
from tfdpsc.components.settings import Settings, changed_training_flags, fill, peel
from tfdpsc.components.update import Update
from tfdpsc.components.workflow import Continuation, Training, Workflow
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.evaluation import tables
from tfdpsc.launch.command import Options, Output
from tfdpsc.launch.terminal import command_line, say, show_answers, show_table, show_tables, suggest
from tfdpsc.privacy.ledger import Ledger
from tfdpsc.privacy.report import Privacy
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
    data, settings = pipeline.reader.data, pipeline.settings
    if output.dry_run:
        settings.distribution.select_device()
        with Progress() as progress:
            forecast = pipeline.forecast(progress)
        say(forecast_text(dataclasses.replace(forecast, problems=[])))
        if forecast.problems:
            raise UnmetError(" ".join(forecast.problems))
        suggest("to do it", command, output_dir=folder, **flags)
        return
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
    _show_verdict(summary, folder, settings)
    _show_details(summary, folder)
    if stage == "train":
        return
    kept = "The model is kept, so a looser target or limit is free."
    require_met(summary, f"Nothing was pushed. {kept}")
    if settings.limits.strict and summary["warnings"]:
        version = summary["pushed_version"]
        raise UnmetError(
            "--strict: the test split gave the warnings above. Its exact figures are private and "
            "may not decide a push, and the noisy counts showed no fault"
            + (f", so version {version} IS pushed." if version else ".")
            + " To gate on test figures, give public ones: --test_data and --public=test."
        )


def parsed(flags: Options) -> tuple[Source, Settings]:
    data, others = peel(Source, {"data": _DEMO, **flags})
    return data, Settings.of(others)


def _training(
    folder: Path, stage: str, flags: Options, space: SearchSpace | None, voting: Voting | None
) -> Workflow:
    """Returns the pipeline of `run` and its like, which take no flag from an earlier command."""
    data, settings = parsed(flags)
    if "data" not in flags:
        _require_demo(folder, settings)
    source = ModelSource(settings.model)
    teacher = TeacherSource.of(voting.teacher, source, voting) if voting else None
    queries = source_like(data, str(settings.public.public_data)) if voting else None
    return Training(
        folder, data, source, settings, stage, space=space, teacher=teacher, queries=queries
    )


def _continuing(folder: Path, stage: str, flags: Options) -> Workflow:
    """Returns the pipeline of `evaluate` or `export`, which keep the flags that are left out."""
    last, flags = Run.load(folder), absolute(flags)
    earlier = _inherited_reading(last)
    # A path that is given again names the same thing, whatever has become of its file.
    same = {name: last.flags.get(name) for name in ("model", "public_data")}
    same["delta"] = last.budget.budget.delta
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
    return Continuation(last, settings, stage, data)


def _updating(folder: Path, flags: Options) -> Workflow:
    """Returns the pipeline of `update`, which keeps the served model's flags."""
    last = Run.load(folder)
    parent, flags, trains = last.served or last, absolute(flags), "data" in flags
    paths = [flags.pop(name) for name in ("data", "calibration_data") if flags.get(name)]
    if len(paths) != 1:
        raise InputError(
            "Give --data to learn from new records, or --calibration_data to choose only the "
            "thresholds anew from them, but not both."
        )
    inherited = _inherited_reading(parent)
    if inherited.get("group_column") == "none":  # That said nothing of who is in a later file.
        del inherited["group_column"]
    reading, options = peel(Source, {**inherited, **flags, "data": paths[0]})
    return Update(parent, RecordFile(paths[0], reading), options, "export", trains)


def _inherited_reading(run: Run) -> Options:
    return {name: value for name, value in run.flags.items() if name in _READING}


def _require_demo(folder: Path, settings: Settings) -> None:
    """Refuses to spend a real budget on the digits only because --data was forgotten."""
    ledger, last = Ledger.of(folder).read(), Run.find(folder)
    is_granted = any(vars(settings.allowance).values()) or ledger.shared or ledger.total_epsilon
    was_demo = last is None or (last.flags and last.flags.get("data", _DEMO) == _DEMO)
    if is_granted or not was_demo:
        raise InputError(
            "--data is missing, and the built-in digits would be charged to a real budget. Give "
            "your data, or --data=digits if you mean them."
        )


def _show_verdict(summary: Summary, folder: Path, settings: Settings) -> None:
    """Says what became of the run, with what went badly first, and names the next command."""
    test, version, unmet = summary["test"], summary["pushed_version"], summary["unmet"]
    if unmet:
        say(f"Nothing was pushed. {' '.join(unmet)}\n")
    for warning in summary["warnings"] if test else ():
        if warning not in unmet:
            say(f"Warning: {warning}\n")
    if version:
        say(f"Pushed: {folder / 'serving' / str(version)}")
    elif not unmet:
        say(f"Trained{' and evaluated' * bool(test)}, but not yet pushed: {folder / 'model.keras'}")
    if test:
        if not test["count"]:
            say("The test split is empty, so only calibration's noisy counts were checked")
        show_answers(test, summary["unit"], "Test split: the model")
    if (comparison := summary.get("comparison")) and comparison["against"]:
        gain = tables.GAIN.format(*comparison["gain"])
        say(f"Gain in skill on version {comparison['against']}, where 1 is perfect: {gain}")
    say(f"Privacy: {Privacy(**summary['privacy'])}")
    say(f"Report: {folder / ('report.html' if test else 'privacy.json')}")

    then = functools.partial(suggest, output_dir=folder)
    if unmet:
        targets = [name for name in settings.options() if name.startswith("target_")]
        limits = [name for name in ("min_accuracy", "min_coverage") if f"--{name}" in str(unmet)]
        if missed := limits if summary["selection"] else targets:
            then("to ask for less, which is free", "export", **dict.fromkeys(missed, "LOOSER"))
    elif version:
        then("to get its answers", "predict", data="NEW_INPUTS", predictions="answers.csv")
    elif test:
        then("to push it", "export")
    else:
        then("to choose its threshold and see if it is of use", "evaluate")


def _show_details(summary: Summary, folder: Path) -> None:
    """Shows the other choices, the tables of figures, and how the model was trained."""
    if summary.get("options"):
        say(
            "\nOther choices, estimated from the noisy calibration counts. To take one for free, "
            f"add its flag to\n  {command_line('export', {'output_dir': folder})}"
        )
        show_table(*tables.of_options(summary["options"]))
    if summary["test"]:
        show_tables(summary)
    rows = [
        [name + " *" * (name == summary["score"]), m["accuracy"], m["normalized_score"], m["aurc"]]
        for name, m in summary["methods"].items()
        if name == summary["score"] or name != summary["method"]
    ]
    # A rule with a threshold for each class uses none of the methods' scores.
    if rows and not (summary["selection"] or {}).get("class_thresholds"):
        show_table(["Method (* in use)", "Accuracy", "Normalized score", "AURC"], rows)
    say()
    if (privacy := Privacy(**summary["privacy"])).noise_multiplier is not None:
        say(f"Plan: {tables.plan_text(privacy, min(summary['training']['updates']))}")
    if device := summary.get("device"):
        count = f"{device['count']} × " * (device["count"] > 1)
        how = "compiled by XLA" if device["xla"] else "without XLA"
        say(f"Trained on: {count}{device['name']}, by the {device['engine']} engine, {how}")
    if pate := summary["pate"]:
        say("PATE: {teachers} teachers answered {answered} of {queries} queries".format(**pate))
    if pixels := summary.get("keras_pixel_range"):
        say("Pixels: model.keras takes {:g} to {:g}, and the export 0 to 255".format(*pixels))
