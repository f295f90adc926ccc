"""The files of a model in the Hugging Face Hub's layout: in the hub's cache, or in a folder."""

import contextlib
import dataclasses
import functools
import hashlib
import importlib
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfdpsc.errors import InputError, refusing
from tfdpsc.files import sha256_of

_LOG = logging.getLogger(__name__)
PREFIX = "hf://"
# All that a model is built from. A folder may also hold a README, other formats and download dates.
_CONTENTS = ("*.json", "*/config.json", "vocab.txt", "*.safetensors", "*.weights.h5")
_SUGGESTIONS = (
    "For text, take a BERT, DistilBERT or XLM-RoBERTa model such as "
    "hf://sentence-transformers/all-MiniLM-L6-v2. For images, take a DINOv2, ViT or timm ResNet "
    "model such as hf://facebook/dinov2-small."
)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A model's files at one revision.

    Attributes:
        name: As the user gave it: a folder, or `hf://owner/name`, perhaps with `@revision`.
        folder: It holds the files that describe the model. Others come with `fetch`.
        revision: The hub's commit, or a folder's `digest_of`.
    """

    name: str
    folder: Path
    revision: str

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        return self.read("config.json")

    @property
    def family(self) -> str | None:
        """A transformer's `model_type`. The models of timm and keras-hub have none."""
        return self.config.get("model_type")

    def has(self, file: str, must: bool = False) -> bool:
        """Whether the model has a file that describes it.

        Raises:
            InputError: This copy lacks it, but it `must` be there or may be on the hub.
        """
        if (self.folder / file).exists():
            return True
        is_cached = self.name.startswith(PREFIX)
        if must or (is_cached and not _is_known_absent(self.name, file, self.revision)):
            raise InputError(
                f"The copy of {self.name} on this machine has no {file}, without which it may give "
                "other features than the model does. Where there is a network, run `hf download "
                "OWNER/NAME --local-dir=FOLDER`, and give that whole folder as --model."
            )
        return False

    def read(self, file: str, default: Any = None) -> Any:
        """Returns a JSON file's content. A file that has no default must be there."""
        if default is not None and not self.has(file):
            return default
        with self.reading():
            return json.loads(self.path(file).read_bytes())

    def reading(self) -> contextlib.AbstractContextManager[None]:
        """Turns whatever damaged or unusual files make a block raise into a refusal."""
        return refusing(f"Cannot use {self.name}: its files cannot be read.", _SUGGESTIONS)

    def path(self, file: str) -> Path:
        """Returns the path of a file that must be there."""
        if not (self.folder / file).exists():
            raise self.refusal(f"it has no {file}")
        return self.folder / file

    def fetch(self, *patterns: str) -> None:
        """Downloads the files that match, unless some are there or the model is a folder."""
        if self.name.startswith(PREFIX) and not any(any(self.folder.glob(p)) for p in patterns):
            _LOG.info("Downloading %s of %s.", patterns[0], self.name)
            _download(self.name, patterns, self.revision)

    def refusal(self, reason: str) -> InputError:
        """Returns the error for a model that is there, but cannot be used."""
        return InputError(f"Cannot use {self.name}: {reason}. {_SUGGESTIONS}")


def is_folder(name: str) -> bool:
    """Whether a model's name is that of a folder in the hub's layout."""
    folder = Path(name).expanduser()
    return (folder / "config.json").is_file() and not (folder / "saved_model.pb").exists()


def digest_of(name: str) -> str:
    """Hashes the content of such a folder, in as many digits as a commit has."""
    folder = Path(name).expanduser()
    paths = sorted({path for pattern in _CONTENTS for path in folder.glob(pattern)})
    with refusing(f"Cannot read {name}.", "Copy the whole folder, and the files that it links to."):
        hashes = {
            path.relative_to(folder).as_posix(): _sha256_once(path, path.stat().st_ctime_ns)
            for path in paths
        }
    return hashlib.sha256(json.dumps(hashes).encode()).hexdigest()[:40]


@functools.cache
def _sha256_once(path: Path, changed: int) -> str:
    """Every step's key holds the hash of the weights, which are large."""
    return sha256_of(path)


def snapshot_of(name: str) -> Snapshot:
    """Returns the model that `--model` names."""
    if name.startswith(PREFIX):
        return _looked_up(name)
    return Snapshot(name, Path(name).expanduser(), digest_of(name))


@functools.cache
def _looked_up(name: str) -> Snapshot:
    """Asks the hub once in a process, so that all that is built from a name is of one revision."""
    folder = _download(name, ["*.json"], name.partition("@")[2] or None)
    return Snapshot(name, folder, folder.name)


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    utilities = import_extra("huggingface_hub.utils", name)
    import huggingface_hub

    cure = (
        "Check the name, which is hf://owner/name or hf://owner/name@revision, and the connection. "
        "A gated model needs `hf auth login`. With no network, give a copy's folder as --model."
    )
    # The hub's progress bars would tear our own.
    with refusing(f"Cannot download {name}.", cure), utilities.disable_progress_bars():
        folder = huggingface_hub.snapshot_download(
            _repository(name), revision=revision, allow_patterns=list(patterns)
        )
    return Path(folder)


def _is_known_absent(name: str, file: str, commit: str) -> bool:
    """Reads the cache's list of the model's files, or else its note that one does not exist."""
    import huggingface_hub

    with contextlib.suppress(huggingface_hub.errors.CachedRepoTreeNotFoundError):
        listed = huggingface_hub.get_cached_repo_tree(_repository(name), revision=commit)
        return file not in {entry.path for entry in listed}
    note = huggingface_hub.try_to_load_from_cache(_repository(name), file, revision=commit)
    return note is not None


def _repository(name: str) -> str:
    return name.removeprefix(PREFIX).partition("@")[0]


def import_extra(module: str, name: str) -> Any:
    """Imports one of the hub's libraries, for the model of this name."""
    with refusing(f"--model={name} needs the hub extra.", "Install it: pip install 'tfdpsc[hub]'."):
        return importlib.import_module(module)
