"""The pipeline as a command, stopped at one stage."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfdpsc.components.orchestration.settings import Settings, peel
from tfdpsc.data.source import Source
from tfdpsc.errors import UnmetError
from tfdpsc.launch.cli.command import Command, Group, Options, require
from tfdpsc.training.replicas import Distribution, ReplicaGroup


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
# (runner, data, model, settings) -> state, as `standard.wire_training`.
Wire = Callable[..., Any]


def stage_command(name: str, summary: str, stage: str, inherits: bool = False) -> Command:
    """With `inherits`, flags that are not given are those of the folder's last command."""
    if inherits:
        summary += " Flags that are left out keep their values. It never trains."
    return Command(name, summary, PIPELINE_GROUPS, functools.partial(run_stage, stage, inherits))


def run_stage(stage: str, inherits: bool, options: Options, wire: Wire | None = None) -> None:
    """Runs the pipeline. `wire` replaces its training stage."""
    folder = Path(require(options, "output_dir", "a folder for the results")).expanduser()
    is_dry = options.pop("dry_run", False)
    del options["output_dir"]
    if not inherits:  # A wrong flag is refused before the slow imports.
        Settings.of(peel(Source, {"data": "digits", **options})[1])
    from tfdpsc.components.distributed.chief import Chief, require_agreement
    from tfdpsc.components.orchestration.runner import address_of
    from tfdpsc.components.pipelines.run import run_pipeline
    from tfdpsc.components.progress import Progress
    from tfdpsc.launch.cli import requests, terminal

    if inherits:
        request, remembered = requests.to_continue(folder, stage, options)
    else:
        request, remembered = requests.to_train(folder, stage, options, wire)
    data, settings = request.data, request.settings
    assert isinstance(data, Source)
    if is_dry:
        from tfdpsc.launch.cli.forecast import show_dry_run

        settings.distribution.select_device()
        show_dry_run(request)
        return
    group = settings.distribution.group()
    if group.size > 1:
        require_agreement(group, data, settings)
    if group.index > 0:
        _assist(group, data, settings)
        return
    chief = Chief(group)

    def remember(examples: Any) -> None:
        address = remembered.examples if request.finished else address_of(examples)
        dataclasses.replace(remembered, examples=address).write(folder)

    with chief.leading(), Progress() as progress:
        summary = run_pipeline(request, chief, progress, remember)
    terminal.show_summary(summary, folder)
    if stage != "train" and summary["unmet"]:
        kept = "Nothing was pushed. The model is kept, so a looser target or limit is free."
        raise UnmetError(" ".join([*summary["unmet"], kept]))


def _assist(group: ReplicaGroup, data: Source, settings: Settings) -> None:
    from tfdpsc.components.distributed import worker
    from tfdpsc.components.progress import Progress

    with Progress() as progress:
        count = worker.assist(group, data, settings, progress.began)
    print(f"Worker {group.index} is done, after {count} training(s). The chief has the results.")
