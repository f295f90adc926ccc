"""Gives each test the same noise, splits, masks and initial weights on every run.

Only what the operating system hands to tfdpsc is replaced, by a stream that never repeats and that
no seed in a test reaches. So code that reuses a key, or takes one from another generator, is still
caught. A fork or a new process draws from the operating system.

Set `TFDPSC_TEST_SEED` for other draws. A test that then fails has too thin a margin.
"""

import os
import random
import runpy
import secrets
import sys
from pathlib import Path

import numpy as np

PYTHON = [sys.executable, __file__]  # Runs a script with seeded draws.
_STREAM = random.Random()


def restart(name):
    """Begins the draws that belong to `name`."""
    _STREAM.seed(f"{os.environ.get('TFDPSC_TEST_SEED', '')}/{name}")
    random.seed(_STREAM.getrandbits(64))  # Keras seeds its initializers from this.
    np.random.seed(_STREAM.getrandbits(32))  # noqa: NPY002


def install():
    """Replaces the three ways in which tfdpsc asks the operating system for randomness."""
    seed = random.seed
    _replace(os, "urandom", _STREAM.randbytes)
    _replace(secrets, "randbits", _STREAM.getrandbits)
    _replace(
        random, "seed", lambda value: seed(_STREAM.getrandbits(64) if value is None else value)
    )


def _replace(module, name, seeded):
    """Other libraries keep the real one, or their imports and caches would shift the stream."""
    real, process = getattr(module, name), os.getpid()

    def either(*arguments, **options):
        caller = sys._getframe(1).f_globals.get("__name__", "")
        is_seeded = caller.startswith("tfdpsc.") and os.getpid() == process
        return (seeded if is_seeded else real)(*arguments, **options)

    setattr(module, name, either)


if __name__ == "__main__":
    script = Path(sys.argv[1])
    sys.argv, sys.path[0] = sys.argv[1:], str(script.parent)
    install()
    restart(script.name)
    runpy.run_path(str(script), run_name="__main__")
