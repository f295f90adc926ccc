"""The pipeline as a command, stopped at one stage."""

import dataclasses
import functools
import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tfdpsc import files
from tfdpsc.components.orchestration.settings import Settings, peel
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError
from tfdpsc.launch.cli.command import Command, Group, Options, require
from tfdpsc.training.replicas import ReplicaGroup

_REMEMBERED = "flags.json"
_PATH_FLAGS = (
    *("data", "test_data", "calibration_data", "public_data"),
    *("schema", "model", "ledger"),
)
_EITHER_OR = (
    {"epsilon", "noise_multiplier"},
    {"epochs", "steps"},
    {"target_coverage", "target_risk"},
)


@dataclasses.dataclass(frozen=True)
class Output:
    """The run.

    Attributes:
        output_dir: The folder for the model, its reports and its ledger.
        dry_run: Show the noise, the steps, the time and any problem, and spend nothing.
    """

    output_dir: str
    dry_run: bool = False


PIPELINE_GROUPS = (Group(Output), Group(Source), *map(Group, Settings.groups().values()))
# (runner, data, model, settings) -> state, as `pipeline.wire_training`.
Wire = Callable[..., Any]


def stage_command(name: str, summary: str, stage: str, inherits: bool = False) -> Command:
    """With `inherits`, flags that are not given are those of the folder's last command."""
    if inherits:
        summary += " Flags that are left out keep their values from the folder's last command."
    return Command(name, summary, PIPELINE_GROUPS, functools.partial(run_stage, stage, inherits))


def run_stage(stage: str, inherits: bool, options: Options, wire: Wire | None = None) -> None:
    """Runs the pipeline. `wire` replaces its training stage."""
    folder = Path(require(options, "output_dir", "a folder for the results")).expanduser()
    is_dry = options.pop("dry_run", False)
    del options["output_dir"]
    recalled = _recalled(folder, options) if inherits else {}
    if recalled is None:
        raise InputError(
            f"The model in {folder} was not made by `run` or `train`. Repeat the command that "
            "made it, with the new flags: what is done already is cached."
        )
    options = {**recalled, **options}
    data, others = peel(Source, {"data": "digits", **options})
    settings = Settings.of(others)

    from tfdpsc.components.distributed.chief import Chief, require_agreement
    from tfdpsc.components.orchestration.inputs import ModelSource
    from tfdpsc.components.pipelines import standard
    from tfdpsc.components.pipelines.run import Request, run_pipeline
    from tfdpsc.launch.cli import terminal
    from tfdpsc.launch.cli.progress import Progress

    model = ModelSource(settings.model)
    request = Request(folder, data, model, settings, stage, wire or standard.wire_training)
    if is_dry:
        from tfdpsc.launch.cli.forecast import show_dry_run

        show_dry_run(request)
        return
    group = settings.distribution.group()
    if group.size > 1:
        require_agreement(group, data, settings)
    if group.index > 0:
        _assist(group, data, settings)
        return
    chief = Chief(group)
    remember = functools.partial(_remember, folder, None if wire else options)
    with chief.leading(), Progress(remember) as progress:
        summary = run_pipeline(request, chief, progress)
    terminal.show_summary(summary, folder)
    if stage != "train" and summary["unmet"]:
        kept = "Nothing was pushed. The model is kept, so another target or limit costs nothing."
        raise UnmetError(" ".join([*summary["unmet"], kept]))


def _assist(group: ReplicaGroup, data: Source, settings: Settings) -> None:
    from tfdpsc.components.distributed import worker
    from tfdpsc.launch.cli.progress import Progress

    with Progress() as progress:
        count = worker.assist(group, data, settings, progress.began)
    print(f"Worker {group.index} is done, after {count} training(s). The chief has the results.")


def _remember(folder: Path, options: Options | None) -> None:
    """Stores the flags for `evaluate` and `export`; None where those could not repeat the run."""
    stored = {name: "inf" if v == math.inf else v for name, v in (options or {}).items()}
    for name in stored.keys() & set(_PATH_FLAGS):
        if name == "ledger" or Path(stored[name]).expanduser().exists():
            stored[name] = str(Path(stored[name]).expanduser().absolute())
    stored.pop("total_epsilon", None)  # The ledger keeps it, and it may change there.
    stored.pop("distribute", None)
    content = {"flags": None if options is None else stored}
    files.write_json(folder / "pipeline" / _REMEMBERED, content, files.OWNER_ONLY)


def _recalled(folder: Path, given: Options) -> Options | None:
    path = folder / "pipeline" / _REMEMBERED
    if not path.exists():
        return None if (folder / "model.keras").exists() else {}
    if (stored := files.read_json(path)["flags"]) is None:
        return None
    if stored.get("epsilon") == "inf":
        stored["epsilon"] = math.inf
    replaced = {name for pair in _EITHER_OR if pair & given.keys() for name in pair}
    return {name: value for name, value in stored.items() if name not in replaced}
