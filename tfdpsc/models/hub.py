"""One revision of a model on the Hugging Face Hub, and its files in the local cache."""

import contextlib
import dataclasses
import functools
import json
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfdpsc.errors import InputError, refusing
from tfdpsc.models.settings import HUB_PREFIX

_LOG = logging.getLogger(__name__)
_DESCRIPTIONS = ("*config.json", "modules.json", "tokenizer.json", "image_converter.json")
_SUGGESTIONS = (
    "For text, take a BERT or DistilBERT model such as "
    "hf://sentence-transformers/all-MiniLM-L6-v2. For images, take a DINOv2, ViT or timm ResNet "
    "model such as hf://facebook/dinov2-small."
)


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A model's files at one commit, in the hub's local cache.

    Attributes:
        name: As the user gave it: `hf://owner/name`, perhaps with `@revision`.
        folder: It holds the files that describe the model. Weights come with `fetch`.
    """

    name: str
    folder: Path

    @property
    def commit(self) -> str:
        """The hash of the revision, after which the cache names the folder."""
        return self.folder.name

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """The content of config.json."""
        return self.read("config.json")

    def read(self, file: str, default: Any = None) -> Any:
        """Returns a JSON file's content. A file that has no default must be there."""
        if default is not None and not (self.folder / file).exists():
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
        """Downloads the files that match, unless the cache has some."""
        if not any(any(self.folder.glob(pattern)) for pattern in patterns):
            _LOG.info("Downloading the weights of %s.", self.name)
            _download(self.name, patterns, self.commit)

    def refusal(self, reason: str) -> InputError:
        """Returns the error for a model that is there, but cannot be used."""
        return InputError(f"Cannot use {self.name}: {reason}. {_SUGGESTIONS}")


@functools.cache
def snapshot_of(name: str) -> Snapshot:
    """Looks a model up once in a process, so that all that is built from it is of one revision."""
    return Snapshot(name, _download(name, _DESCRIPTIONS, name.partition("@")[2] or None))


def _download(name: str, patterns: Sequence[str], revision: str | None) -> Path:
    try:
        import huggingface_hub.utils
    except ImportError as error:
        raise missing_extra(name) from error
    repository = name.removeprefix(HUB_PREFIX).partition("@")[0]
    cure = (
        "Check the name, which is hf://owner/name or hf://owner/name@revision, and the connection. "
        "A gated model needs `hf auth login`."
    )
    # The hub's progress bars would tear our own.
    with refusing(f"Cannot download {name}.", cure), huggingface_hub.utils.disable_progress_bars():
        folder = huggingface_hub.snapshot_download(
            repository, revision=revision, allow_patterns=list(patterns)
        )
    return Path(folder)


def missing_extra(name: str) -> InputError:
    """Returns the error for an install that lacks the hub's libraries."""
    return InputError(f"--model={name} needs the hub extra. Install it: pip install 'tfdpsc[hub]'.")
