"""The flags of a folder's last command, which `evaluate` and `export` carry on from."""

import dataclasses
import math
from pathlib import Path

from tfdpsc import files
from tfdpsc.launch.cli.command import Options
from tfdpsc.privacy.ledger import FolderLedger

_FILE = "pipeline/flags.json"
_PATH_FLAGS = (
    *("data", "test_data", "calibration_data", "public_data"),
    *("schema", "model", "ledger"),
)
_EITHER_OR = (("epsilon", "noise_multiplier"), ("epochs", "steps"), ("target_",))


@dataclasses.dataclass(frozen=True)
class Remembered:
    """What the last command that got as far as paying was given.

    Attributes:
        flags: With absolute paths.
        is_complete: Whether they say what the model was trained on. Python leaves no flags.
        examples: Where the records that it read are stored. The first release did not say.
    """

    flags: Options
    is_complete: bool = True
    examples: str | None = None

    @classmethod
    def read(cls, folder: Path) -> "Remembered":
        if not (folder / _FILE).exists():
            return cls({}, not any(e.started for e in FolderLedger(folder).read().entries.values()))
        content = files.read_json(folder / _FILE)
        stored = content["flags"] or content.get("other_flags", {})
        flags = {k: tuple(v) if isinstance(v, list) else v for k, v in stored.items()}
        if flags.get("epsilon") == "inf":
            flags["epsilon"] = math.inf
        return cls(flags, content["flags"] is not None, content.get("examples"))

    def write(self, folder: Path) -> None:
        flags = {k: "inf" if v == math.inf else v for k, v in absolute(self.flags).items()}
        flags.pop("total_epsilon", None)  # The ledger keeps it, and it may change there.
        flags.pop("distribute", None)  # The next command may run on another machine.
        flags.pop("device", None)
        content = {"flags": flags} if self.is_complete else {"flags": None, "other_flags": flags}
        files.write_json(folder / _FILE, {**content, "examples": self.examples}, files.OWNER_ONLY)


def absolute(flags: Options) -> Options:
    """Returns the flags with each path that exists made absolute."""
    paths = {name: Path(flags[name]).expanduser() for name in _PATH_FLAGS if flags.get(name)}
    found = {name: path for name, path in paths.items() if name == "ledger" or path.exists()}
    return flags | {name: str(path.absolute()) for name, path in found.items()}


def merged(earlier: Options, given: Options) -> Options:
    """Returns the earlier flags with the given ones in place of them, and of their rivals."""
    rivals = [names for names in _EITHER_OR if any(name.startswith(names) for name in given)]
    kept = {k: v for k, v in earlier.items() if not any(k.startswith(names) for names in rivals)}
    return kept | given
