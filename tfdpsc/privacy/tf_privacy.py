"""The one place that imports tensorflow-privacy.

Its top-level package needs Estimators, which TensorFlow no longer has. Its own switch skips them.
"""

import functools
import importlib.util
import logging
import sys
from types import ModuleType

NAME = "tensorflow-privacy"


def load(submodule: str) -> ModuleType:
    """Imports `tensorflow_privacy.privacy.<submodule>`."""
    sys.skip_tf_privacy_import = True  # type: ignore[attr-defined]
    module = importlib.import_module(f"tensorflow_privacy.privacy.{submodule}")
    logging.getLogger("absl").addFilter(_is_relevant)
    return module


def _is_relevant(record: logging.LogRecord) -> bool:
    """The notice warns of microbatches and of shuffling, and this trainer uses neither."""
    return "`compute_dp_sgd_privacy` is deprecated" not in str(record.msg)


@functools.cache
def is_installed() -> bool:
    """Whether tensorflow-privacy is there. Its last release installs on Python 3.11 at most."""
    return importlib.util.find_spec("tensorflow_privacy") is not None
