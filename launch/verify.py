"""Recomputes a shipped model's privacy report.

It exits with status 3 if a file was altered, or the report contradicts itself.

Example:
    tfdpsc verify --model_dir=out/serving/1
"""

import dataclasses
from pathlib import Path

from tfdpsc.launch.command import Command, Group, Options
from tfdpsc.launch.terminal import say


@dataclasses.dataclass(frozen=True)
class VerifyFlags:
    """The model.

    Attributes:
        model_dir: One version's folder, such as out/serving/1, or an output folder.
        keras_file: The model.keras to check, if it is not in the version's output folder.
    """

    model_dir: str
    keras_file: str | None = None


def _act(flags: VerifyFlags, _: Options) -> None:
    from tfdpsc.privacy.verification import verdict

    keras_file = Path(flags.keras_file).expanduser() if flags.keras_file else None
    say(verdict(Path(flags.model_dir).expanduser(), keras_file))


COMMAND = Command("verify", __doc__, [Group(VerifyFlags)], _act)

if __name__ == "__main__":
    raise SystemExit(COMMAND.main())
