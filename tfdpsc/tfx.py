"""A TFX component around the whole run. It needs the extra `tfx`.

TFX retries steps, reruns them with its cache off, and deletes a failed step's outputs. So all that
must be remembered stays in an output folder of its own, and TFX is handed only the export.
"""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from tfx import types
from tfx.dsl.components.base import base_component, base_executor, executor_spec
from tfx.orchestration.data_types import RuntimeParameter
from tfx.types import standard_artifacts
from tfx.types.component_spec import ChannelParameter, ExecutionParameter
from tfx.utils import io_utils, path_utils

from tfdpsc import files
from tfdpsc.errors import InputError
from tfdpsc.serving import versions

_LOG_NAME = "tfx.log"
_RAW_FILES = (
    "PrivateTrainer takes the path of raw files, and no other component's output. ExampleGen "
    "infers types and splits in a way that lets one record move thousands of others, and Transform "
    "ships exact means and vocabularies, so the stated ε would be false. Give data= the path of "
    "the files themselves: they are split and encoded privately."
)
_UNFIT_FLAGS = {
    **dict.fromkeys(("calibration_data", "test_data"), "each span is split for that purpose"),
    "dry_run": "it makes no model",
    "strict": "exact test figures would then decide what ML Metadata records",
}


class PrivateTrainerSpec(types.ComponentSpec):
    """What ML Metadata records of the step: the user's own arguments, and two artifacts."""

    PARAMETERS = {  # noqa: RUF012
        "data": ExecutionParameter(type=str),
        "flags": ExecutionParameter(type=str),  # As JSON, by name.
    }
    INPUTS: dict[str, ChannelParameter] = {}  # noqa: RUF012
    OUTPUTS = {  # noqa: RUF012
        "model": ChannelParameter(type=standard_artifacts.Model),
        "blessing": ChannelParameter(type=standard_artifacts.ModelBlessing),
    }


class Executor(base_executor.BaseExecutor):
    """The step itself: `tfdpsc run` in a folder that has no model yet, and `update` after that."""

    def Do(self, input_dict: Any, output_dict: Any, exec_properties: dict[str, Any]) -> None:
        (model,), (blessing,) = output_dict["model"], output_dict["blessing"]
        data, flags = exec_properties["data"], json.loads(exec_properties["flags"])
        if "/Split-" in data or any(Path(data).glob("Split-*")):  # An artifact, by its path.
            raise InputError(_RAW_FILES)
        folder = Path(flags["output_dir"])
        root = Path(model.uri).resolve().parents[2]  # TFX writes to ROOT/NODE/OUTPUT/EXECUTION.
        for place in (folder, Path(flags.get("ledger", folder / "ledger.json")).parent):
            _require_durable(place, root)
        if is_blessed := _train(data, folder, [f"--{k}={v}" for k, v in flags.items()]):
            version = versions.require_versions(folder / "serving")[-1]
            io_utils.copy_dir(str(version), path_utils.serving_model_dir(model.uri))
            model.set_int_custom_property("version", int(version.name))
        blessing.set_int_custom_property("blessed", int(is_blessed))


class PrivateTrainer(base_component.BaseComponent):
    """A TFX component that trains privately, calibrates, tests and exports.

        trainer = PrivateTrainer(data="/data/span-1.csv", label="outcome", output_dir="/vault/out")
        pusher = Pusher(model=trainer.outputs["model"], model_blessing=trainer.outputs["blessing"])

    A model that the gate stops is not blessed, and its `model` artifact stays empty.

    Args:
        data: The path of raw files, in any form that `--data` takes, or a `RuntimeParameter` for
            it. Records that the folder has had cost nothing, and new ones update its model.
        output_dir: An existing folder outside the pipeline's root, which outlasts every run. It
            holds the records, the ledger and the step's messages, so guard it like the data.
        **options: Any other flag of `tfdpsc run` by its name, such as `ledger`.
    """

    SPEC_CLASS = PrivateTrainerSpec
    EXECUTOR_SPEC = executor_spec.ExecutorClassSpec(Executor)

    def __init__(
        self,
        data: str | os.PathLike[str] | RuntimeParameter = "",
        *,
        output_dir: str | os.PathLike[str],
        **options: Any,
    ) -> None:
        if not (data and isinstance(data, str | os.PathLike | RuntimeParameter)):
            raise InputError(_RAW_FILES)
        for name in sorted(options.keys() & _UNFIT_FLAGS):
            raise InputError(f"PrivateTrainer takes no {name}: {_UNFIT_FLAGS[name]}. Leave it out.")
        options["output_dir"] = output_dir
        flags = {name: _text(name, value) for name, value in options.items() if value is not None}
        spec = PrivateTrainerSpec(
            data=data if isinstance(data, RuntimeParameter) else os.fspath(data),
            flags=json.dumps(flags),
            model=types.Channel(type=standard_artifacts.Model),
            blessing=types.Channel(type=standard_artifacts.ModelBlessing),
        )
        super().__init__(spec=spec)


def _text(name: str, value: Any) -> str:
    """Writes a keyword argument as a command takes it."""
    if isinstance(value, dict):
        value = [f"{key}:{item}" for key, item in value.items()]
    items = value if isinstance(value, list | tuple) else [value]
    if not all(isinstance(item, str | int | float | os.PathLike) for item in items):
        raise InputError(f"{name} must be text, a number or a list of them. {_RAW_FILES}")
    return ",".join(map(str, items))


def _require_durable(folder: Path, root: Path) -> None:
    """A folder that the step had to make could be on a container's own disk, and go with it."""
    if not (folder.is_absolute() and folder.is_dir()) or folder.resolve().is_relative_to(root):
        raise InputError(
            f"{folder} may not outlast this step, and a retry would then spend ε again. Make it "
            "outside the pipeline's root, on a volume that every run mounts. Give its full path."
        )


def _train(data: str, folder: Path, flags: list[str]) -> bool:
    """Runs the commands, and returns whether the model has passed the gate and met its target."""
    summary = folder / "summary.json"
    if summary.exists():
        # With no new records `update` does nothing, so `export` takes up or refuses changed flags.
        status = _command(folder, "update", f"--data={data}", *flags)
        status = status or _command(folder, "export", *flags)
    else:
        status = _command(folder, "run", f"--data={data}", *flags)
    if status and not (status == 3 and summary.exists() and files.read_json(summary)["unmet"]):
        raise RuntimeError(
            f"tfdpsc ended with status {status}. Its message may quote records, so it is only in "
            f"{folder / _LOG_NAME}. Whatever was paid for is kept, and a retry carries on from it."
        )
    return not status


def _command(folder: Path, *arguments: str) -> int:
    """Runs a command. What it prints has exact figures, and orchestrators archive a step's log."""
    # Importing TFX has set this, which would swap the Keras behind `tf.keras`.
    environment = {k: v for k, v in os.environ.items() if k != "TF_USE_LEGACY_KERAS"}
    (path := folder / _LOG_NAME).touch(files.OWNER_ONLY)
    with path.open("a") as log:
        command = [sys.executable, "-m", "tfdpsc", *arguments]
        return subprocess.run(command, stdout=log, stderr=log, env=environment).returncode
