"""The pipeline as a command, stopped at one stage."""

import dataclasses
import functools
from pathlib import Path
from typing import TYPE_CHECKING

from tfdpsc.components.settings import Settings, changed_training_flags, peel
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.launch.command import Command, Group, Options, require
from tfdpsc.pate.settings import Voting
from tfdpsc.privacy.settings import SearchSpace
from tfdpsc.selection.settings import Target
from tfdpsc.training.replicas import Distribution

if TYPE_CHECKING:
    from tfdpsc.components.pipeline import Forecast, Pipeline


@dataclasses.dataclass(frozen=True)
class Output:
    """The run.

    Attributes:
        output_dir: The folder for the model, its reports and its ledger.
        dry_run: Show the noise, the steps, the time and any problem, and spend nothing.
    """

    output_dir: str
    dry_run: bool = False


DEVICE = Group(Distribution, only=("device",))  # For the commands that train on a single one.
PIPELINE_GROUPS = (Group(Output), Group(Source), *map(Group, Settings.groups().values()))
_DEMO = "digits"
_READING = {field.name for field in dataclasses.fields(Source)} - {"test_data"}
_RIVALS = (("epsilon", "noise_multiplier"), ("epochs", "steps"), ("target_",))


def stage_command(name: str, summary: str, stage: str, inherits: bool = False) -> Command:
    """With `inherits`, flags that are not given are those of the folder's last command."""
    if inherits:
        summary += " Flags that are left out keep their values. It never trains."
    return Command(name, summary, PIPELINE_GROUPS, functools.partial(run_stage, stage, inherits))


def run_stage(
    stage: str,
    inherits: bool,
    options: Options,
    space: SearchSpace | None = None,
    voting: Voting | None = None,
) -> None:
    """Runs the pipeline: with a `space` as a search, and with `voting` as PATE."""
    folder = Path(require(options, "output_dir", "a folder for the results")).expanduser()
    output, options = peel(Output, options)
    if inherits:
        pipeline = _continuing(folder, stage, options)
    else:
        pipeline = _training(folder, stage, options, space, voting)
    from tfdpsc.components import workers
    from tfdpsc.components.progress import Progress
    from tfdpsc.launch import terminal

    data, settings = pipeline.reader.data, pipeline.settings
    if output.dry_run:
        settings.distribution.select_device()
        with Progress() as progress:
            forecast = pipeline.forecast(progress)
        _show(forecast, settings.target)
        if forecast.problems:
            raise UnmetError(" ".join(forecast.problems))
        return
    group = settings.distribution.group()
    if group.size > 1:
        workers.require_agreement(group, data, settings)
    if group.index > 0:
        with Progress() as progress:
            count = workers.assist(group, data, settings, progress.began)
        print(
            f"Worker {group.index} is done, after {count} training(s). The chief has the results."
        )
        return
    chief = workers.Chief(group)
    with chief.leading(), Progress() as progress:
        summary = pipeline.perform(progress, chief)
    terminal.show_summary(
        {**summary, "strict": settings.limits.strict and stage != "train"}, folder
    )
    if stage != "train" and summary["unmet"]:
        kept = "Nothing was pushed. The model is kept, so a looser target or limit is free."
        raise UnmetError(" ".join([*summary["unmet"], kept]))


def parsed(flags: Options) -> tuple[Source, Settings]:
    data, others = peel(Source, {"data": _DEMO, **flags})
    return data, Settings.of(others)


def _training(
    folder: Path, stage: str, flags: Options, space: SearchSpace | None, voting: Voting | None
) -> "Pipeline":
    """Returns the pipeline of `run` and its like, which take no flag from an earlier command."""
    data, settings = parsed(flags)  # A wrong flag is refused before the slow imports.
    from tfdpsc.components.inputs import ModelSource, TeacherSource
    from tfdpsc.components.pipeline import Pipeline
    from tfdpsc.components.public_data import source_like

    if "data" not in flags:
        _require_demo(folder, settings)
    source = ModelSource(settings.model)
    teacher = TeacherSource.of(voting.teacher, source, voting) if voting else None
    queries = source_like(data, str(settings.public.public_data)) if voting else None
    return Pipeline.standard(
        folder, data, source, settings, stage, space=space, teacher=teacher, queries=queries
    )


def _continuing(folder: Path, stage: str, flags: Options) -> "Pipeline":
    """Returns the pipeline of `evaluate` or `export`, which keep the flags that are left out."""
    from tfdpsc.components.checks import WHAT_IS_FREE
    from tfdpsc.components.example_gen import absolute
    from tfdpsc.components.pipeline import Pipeline
    from tfdpsc.components.run import Run

    last, flags = Run.load(folder), absolute(flags)
    earlier = last.settings.options() | {k: v for k, v in last.flags.items() if k in _READING}
    for name in ("ledger", "total_epsilon", "distribute", "device", "calibration_data"):
        earlier.pop(name, None)
    # A path that is given again names the same thing, whatever has become of its file.
    same = {k: last.flags.get(k) for k in ("model", "public_data")} | {
        "delta": last.budget.budget.delta
    }
    new = {name: value for name, value in flags.items() if name not in same or value != same[name]}
    rivals = tuple(
        name for names in _RIVALS if any(k.startswith(names) for k in new) for name in names
    )
    data, settings = parsed({k: v for k, v in earlier.items() if not k.startswith(rivals)} | new)
    changed = [f"--{k}" for k in sorted(flags.keys() & _READING) if flags[k] != earlier.get(k)]
    if changed := changed + changed_training_flags(last.settings, settings):
        ledger = last.account.widest()
        raise UnmetError(
            f"The model in {folder} was trained with another {', '.join(changed)}, and `{stage}` "
            "never trains. Leave that out, or train again with `tfdpsc run`, which adds to the "
            f"ε = {ledger.epsilon:g} that is spent of {ledger.limit:g}, and names the "
            f"--total_epsilon that it needs. {WHAT_IS_FREE}"
        )
    return Pipeline.continuing(last, settings, stage, data)


def _require_demo(folder: Path, settings: Settings) -> None:
    """Refuses to spend a real budget on the digits only because --data was forgotten."""
    from tfdpsc.components.run import Run
    from tfdpsc.privacy.ledger import FolderLedger

    ledger, last = FolderLedger(folder).read(), Run.find(folder)
    is_granted = any(vars(settings.allowance).values()) or ledger.shared or ledger.total_epsilon
    was_demo = last is None or (last.flags and last.flags.get("data", _DEMO) == _DEMO)
    if is_granted or not was_demo:
        raise InputError(
            "--data is missing, and the built-in digits would be charged to a real budget. Give "
            "your data, or --data=digits if you mean them."
        )


def _show(forecast: "Forecast", target: Target) -> None:
    from tfdpsc.components.progress import duration
    from tfdpsc.launch.terminal import show_plan

    print("Dry run: nothing was spent.")
    show_plan(forecast.privacy)
    print(f"Limit: ε = {forecast.limit:g} in all")
    print(f"Model: {forecast.family}, with no unsafe layers; {forecast.engine} engine")
    print(f"Estimated training time: {duration(forecast.seconds)}")
    verdict = (
        "; enough to try --target_risk" if target.target_risk and not forecast.problems else ""
    )
    print(f"Calibration: about {forecast.calibration_rows:,.0f} records{verdict}")
