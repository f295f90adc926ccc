"""Gives each peer that cannot share our packages a virtual environment of its own."""

import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

_REQUIREMENTS = {
    "opacus": ("torch==2.13.0", "opacus==1.6.0"),
    "jax": ("jax==0.10.2", "jax-privacy==2.0.0", "optax==0.2.9"),
    "ebm": ("interpret-core==0.7.8", "scikit-learn==1.9.1", "pandas==3.1.2"),
}


def python_for(trainer: str) -> Path:
    """The interpreter for a trainer. Installs its packages into `.venv-TRAINER` the first time."""
    if trainer not in _REQUIREMENTS:
        return Path(sys.executable)
    folder, wanted = ROOT / f".venv-{trainer}", _REQUIREMENTS[trainer]
    python, receipt = folder / "bin" / "python", folder / "installed.txt"
    if not (receipt.exists() and receipt.read_text() == " ".join(wanted)):
        print(f"Installing {' '.join(wanted)} into {folder}", file=sys.stderr)
        if not python.exists():
            venv.create(folder, with_pip=True, symlinks=True)
        subprocess.run([python, "-m", "pip", "install", "--quiet", *wanted], check=True)
        receipt.write_text(" ".join(wanted))
    return python
