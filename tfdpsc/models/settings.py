"""The settings that say which model to train. Imports no TensorFlow."""

import dataclasses
import importlib.machinery
import math
import numbers
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tfdpsc import fingerprints
from tfdpsc.errors import InputError, require_choice, require_count, require_fraction
from tfdpsc.files import hash_tree
from tfdpsc.models import hub

BUILT_IN = ("linear", "mlp", "cnn", "scatter", "resnet18", "signal")
LEAST_SIGNAL_ASPECT = 8  # No picture is this many times as high as it is wide.
_SMALLEST_SIDE = 16  # of a picture or a signal that gets fixed features by default
_MOST_COLOURS = 4
_LARGEST_BACKBONE_SIDE = 1024
_FIRST_FIELDS = (
    *("model", "weights", "batch_norm", "trust_code", "dropout", "unfreeze", "rescale", "seed"),
    "backbone",
)


@dataclasses.dataclass(frozen=True)
class ModelChoice:
    """A model and how to prepare it.

    Attributes:
        model: A built-in name, a model file, `module:function`, `file.py:function`, `hf://…`, or
            a folder in the hub's layout. None picks by the kind of data.
        weights: For a model that is saved, fitted or adapted: `public` keeps what it holds and
            declares that no private data went into it, and `reset` draws new weights.
        batch_norm: `freeze` fixes BatchNormalization layers, and `group` replaces them.
        trust_code: Whether code inside a model file may run.
        dropout: A rate at which to add Dropout.
        unfreeze: How many of a backbone's last layers with a kernel to train.
        rescale: Whether uint8 data is divided by 255: `yes`, `no`, or `auto` for yes unless
            the model does it itself.
        seed: Fixes the initial weights, and nothing else.
        backbone: Freezes an imported model and trains a new last layer on its features.
        backbone_size: The side in pixels at which an image backbone runs. Smaller is faster.
            None is the size that it was made for, or 128 if it names none, as timm's do.
        pixel_range: What an imported model expects for black and for white, such as -1,1.
    """

    model: str | None = None
    weights: str | None = None
    batch_norm: str | None = None
    trust_code: bool = False
    dropout: float | None = None
    unfreeze: int = 0
    rescale: str = "auto"
    seed: int | None = None
    backbone: bool = False
    backbone_size: int | None = None
    pixel_range: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.model is not None and not (isinstance(self.model, str) and self.model):
            raise InputError(f"--model must be a name or a path, but is {self.model!r}.")
        if self.weights is not None:
            require_choice("--weights", self.weights, ("public", "reset"))
        if self.batch_norm is not None:
            require_choice("--batch_norm", self.batch_norm, ("freeze", "group"))
        if self.dropout is not None:
            require_fraction("--dropout", self.dropout)
        require_choice("--rescale", self.rescale, ("auto", "yes", "no"))
        for name, value in (("--unfreeze", self.unfreeze), ("--seed", self.seed or 0)):
            if not (isinstance(value, numbers.Integral) and value >= 0):
                raise InputError(f"{name} must be a whole number from 0 up, but is {value!r}.")
        if self.pixel_range is not None:
            self._check_pixel_range()
        if self.backbone_size is not None:
            require_count("--backbone_size", self.backbone_size, _LARGEST_BACKBONE_SIDE)
        if self.model in (None, *BUILT_IN):  # A stored run's folder may be gone by now.
            self._check_backbone_flags()
        if self.is_backbone and (self.weights == "reset" or self.batch_norm == "group"):
            raise InputError(
                "A backbone keeps its pretrained weights, which --weights=reset and "
                "--batch_norm=group would undo. Drop that flag."
            )

    def _check_backbone_flags(self) -> None:
        is_backbone = self.is_backbone and self.model not in BUILT_IN
        for flag in ("backbone", "unfreeze", "backbone_size"):
            if getattr(self, flag) and not is_backbone:
                raise InputError(
                    f"--{flag} applies to a backbone only. Drop it, or give --model=hf://… or a "
                    "model file with --backbone."
                )

    def _check_pixel_range(self) -> None:
        ends = self.pixel_range if isinstance(self.pixel_range, tuple) else ()
        are_numbers = all(isinstance(end, numbers.Real) and math.isfinite(end) for end in ends)
        if not (len(ends) == 2 and are_numbers and ends[0] < ends[1]):
            raise InputError(
                f"--pixel_range must be two rising numbers such as -1,1, but is {self.pixel_range}."
            )
        if self.rescale != "auto":
            raise InputError("--pixel_range and --rescale both set the pixels' scale. Drop one.")
        # So that 1 and 1.0 give one cache key.
        object.__setattr__(self, "pixel_range", tuple(map(float, ends)))

    @property
    def is_backbone(self) -> bool:
        """Whether the model only supplies features."""
        if self.backbone or self.model is None or self.model in BUILT_IN:
            return self.backbone
        return self.model.startswith(hub.PREFIX) or hub.is_folder(self.model)

    def source(self) -> str:
        """Says where the model comes from: `built_in`, `hub`, `file` or `function`.

        A folder in the hub's layout counts as `hub`.
        """
        if self.model is None or self.model in BUILT_IN:
            return "built_in"
        if self.model.startswith(hub.PREFIX):
            return "hub"
        module, _, function = self.model.rpartition(":")
        exists, is_encoder = Path(self.model).expanduser().exists(), hub.is_folder(self.model)
        if not (exists or (module and function.isidentifier())):
            raise InputError(
                f"--model={self.model} is neither a file that exists nor a known model. Give one "
                f"of {', '.join(BUILT_IN)}, a model file, module:function or hf://owner/name."
            )
        self._check_backbone_flags()
        if exists and self.weights is None:
            other = "" if is_encoder else ", or --weights=reset to draw new ones"
            raise InputError(
                f"The weights in {self.model} may have been learned from private data. Pass "
                f"--weights=public if they were not{other}."
            )
        return "hub" if is_encoder else "file" if exists else "function"

    def family(self, kind: str, input_shape: Sequence[int] | None) -> str:
        """Gives a built-in's name, `backbone` or `imported`.

        The default follows from the records' shape alone, which is public. Their values would tell
        a signal from a grey picture better, but one record could then change the model.
        """
        if self.source() != "built_in":
            return "backbone" if self.is_backbone else "imported"
        if self.model is not None:
            return self.model
        height, width, _ = image_shape(input_shape) or (0, 0, 0)
        if height < _SMALLEST_SIDE:
            return "linear"
        if kind == "array" and (width < _SMALLEST_SIDE or height >= LEAST_SIGNAL_ASPECT * width):
            return "signal"
        return "scatter" if width >= _SMALLEST_SIDE else "linear"

    def fingerprint(self) -> str:
        """Hashes the options, and the content of a model file or module instead of its path."""
        content: Any = self.model
        if self.source() == "file":
            content = hash_tree(Path(str(self.model)).expanduser())
        elif self.source() == "hub" and not content.startswith(hub.PREFIX):
            content = hub.digest_of(content)
        elif self.source() == "function":
            module, _, function = str(self.model).rpartition(":")
            content = [function, hash_tree(find_module_file(module))]
        return fingerprints.of_settings(self, _FIRST_FIELDS, model=content)

    def public_facts(self, revision: str | None = None) -> tuple[str, ...]:
        """Names what the guarantee takes as public about the model, at a hub model's `revision`."""
        if self.source() == "hub":
            at = f" at revision {revision}" if revision else ""
            name = self.model if str(self.model).startswith(hub.PREFIX) else "a local encoder"
            return (f"the pretrained weights of {name}{at}",)
        weights = "" if self.weights == "reset" else " and initial weights"
        return (
            () if self.source() == "built_in" else (f"the imported model's architecture{weights}",)
        )


def image_shape(shape: Sequence[int] | None) -> tuple[int, int, int] | None:
    """Reads one row's shape as (height, width, colours), if it can be that of an image."""
    if shape is not None and len(shape) == 2:
        return shape[0], shape[1], 1
    if shape is not None and len(shape) == 3 and shape[2] in range(_MOST_COLOURS + 1):
        return shape[0], shape[1], shape[2]
    return None


def find_module_file(module: str) -> Path:
    """Finds the file of `package.module` or `path/file.py` without running it."""
    origin = None
    if module.endswith(".py"):
        origin = module
    elif all(part.isidentifier() for part in module.split(".")):
        folders = [str(Path.cwd()), *sys.path]
        for part in module.split("."):
            spec = importlib.machinery.PathFinder.find_spec(part, folders)
            origin = spec.origin if spec else None
            folders = list(spec.submodule_search_locations or ()) if spec else []
        # Editable installs and the running script are not found along sys.path.
        origin = origin or getattr(sys.modules.get(module), "__file__", None)
    if origin is None or not Path(origin).expanduser().is_file():
        raise InputError(
            f"Cannot find the Python module {module}. Run from its folder, or give its file: "
            "--model=path/to/file.py:function."
        )
    return Path(origin).expanduser().resolve()
