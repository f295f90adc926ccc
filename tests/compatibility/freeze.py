"""Freezes a release: `python -m tests.compatibility.freeze EMPTY_FOLDER COMMIT`.

Run it once, with that release installed. It writes `frozen/COMMIT.tar.xz`, an archive because git
keeps neither empty folders nor permissions. The runs record the folder's path.
"""

import contextlib
import json
import os
import sys
import tarfile
from pathlib import Path
from unittest import mock

import keras
import numpy as np
import pandas as pd

from tests.compatibility import runs, surface
from tests.support import blobs, save_blobs
from tfdpsc.launch.main import main
from tfdpsc.training.checkpoints import CheckpointManager

FROZEN = Path(__file__).resolve().with_name("frozen")


def write_inputs():
    save_blobs("blobs.npz", rows=1200)
    np.savez("public.npz", x=blobs(150, seed=1)[0])
    generator = np.random.default_rng(0)

    x, y = blobs(1540, seed=2)
    table = pd.DataFrame(
        {
            "patient": [f"p{row // 2}" for row in range(len(y))],
            "dose": x[:, 0].round(1),
            "ward": np.where(x[:, 1] > 1, "Zürich", "basel"),
            "seen": (np.datetime64("2024-01-01") + generator.integers(0, 300, len(y))).astype(str),
            "outcome": np.where(np.arange(len(y)) % 200 == 7, "", np.where(y, "home", "back")),
        }
    )
    table[:1500].to_csv("visits.csv", index=False)
    table[1500:].drop(columns="outcome").to_csv("new.csv", index=False)
    columns = {"dose": {"type": "number", "range": [-3, 5]}, "seen": {"type": "ignore"}}
    columns["ward"] = {"type": "category", "categories": ["Zürich", "basel"]}
    Path("schema.json").write_text(json.dumps({"classes": ["back", "home"], "columns": columns}))

    y = generator.integers(0, 2, 340)
    lines = (generator.random((340, 16, 1)) < 0.3) * np.full((1, 16), 255, np.uint8)
    x = np.where(y[:, None, None] == 1, lines, lines.transpose(0, 2, 1))
    np.savez("bars.npz", x_train=x[:300], y_train=y[:300], x_test=x[300:], y_test=y[300:])

    layers = keras.layers
    hidden = [layers.Dense(8, "tanh"), layers.Dropout(0.1), layers.Dense(3, "softmax")]
    keras.Sequential([keras.Input((6,)), *hidden]).save("own.keras")


@contextlib.contextmanager
def interrupted_after_one_checkpoint():
    save = CheckpointManager.save

    def save_and_stop(*arguments):
        save(*arguments)
        raise KeyboardInterrupt

    with mock.patch.object(CheckpointManager, "save", save_and_stop):
        yield


def freeze(folder, commit):
    os.chdir(folder)
    write_inputs()
    for name in runs.COMMANDS:
        if name == "interrupted":
            with interrupted_after_one_checkpoint():
                assert main(runs.arguments(name)) == 130
            continue
        assert main(runs.arguments(name)) == 0
        flags = [f"--output_dir={name}", f"--data={runs.new_inputs(name)}"]
        assert main(["predict", *flags, f"--predictions={name}.predictions.csv"]) == 0
    classifier = runs.from_python()
    classifier.export("python/serving")
    flags = ["--output_dir=python", "--data=public.npz", "--predictions=python.predictions.csv"]
    assert main(["predict", *flags]) == 0

    offered = {"flags": surface.flags(), "python": surface.python_names()}
    Path("surface.json").write_text(json.dumps(offered, indent=1))
    for name, command in runs.JSON_COMMANDS.items():
        with Path(f"{name}.printed.json").open("w") as file, contextlib.redirect_stdout(file):
            assert main(command.split()) == 0
    with tarfile.open(FROZEN / f"{commit}.tar.xz", "x:xz") as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path)


if __name__ == "__main__":
    freeze(*sys.argv[1:])
