"""Freezes a release: `python -m tests.compatibility.freeze EMPTY_FOLDER COMMIT`.

Add its runs to `runs.py` and their inputs here. Then run this once, with that release installed. It
writes `frozen/COMMIT.tar.xz`, an archive because git keeps neither empty folders nor permissions.
The runs record the folder's path.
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
import tensorflow as tf

from tests.compatibility import runs, surface
from tests.support import blobs
from tfdpsc.launch.main import main
from tfdpsc.training.checkpoints import CheckpointManager

FROZEN = Path(__file__).resolve().with_name("frozen")


def write_table(table, name, label, **options):
    """Writes the table, and its last rows apart as new inputs."""
    table[:-40].to_csv(f"{name}.csv", index=False, **options)
    table[-40:].drop(columns=label).to_csv(f"new_{name}.csv", index=False, **options)


def write_stays(generator):
    """Three stays for each patient, as a table and, without the patient, as TFX's ExampleGen."""
    patient = np.arange(3040) // 3
    age, height = generator.integers([20, 150], [90, 200], (patient[-1] + 1, 2))[patient].T
    nights = generator.integers(1, 30, len(patient))
    stays = pd.DataFrame({"age": age, "height": height, "nights": nights})
    stays["ward"] = generator.choice(["east", "west"], len(stays))
    stays["outcome"] = np.where(
        age + nights + generator.normal(0, 8, len(age)) > 80, "back", "home"
    )
    write_table(stays.assign(patient=[f"p{number}" for number in patient]), "stays", "outcome")

    for split, rows in {"train": stays[:2000:2], "eval": stays[2001:3000:2]}.items():
        path = Path(f"examples/Split-{split}/data_tfrecord-00000-of-00001.gz")
        path.parent.mkdir(parents=True)
        with tf.io.TFRecordWriter(str(path), "GZIP") as writer:
            for row in rows.to_dict("records"):
                example = tf.train.Example()
                for name, value in row.items():
                    feature = example.features.feature[name]
                    if isinstance(value, str):
                        feature.bytes_list.value.append(value.encode())
                    else:
                        feature.int64_list.value.append(value)
                writer.write(example.SerializeToString())


def write_doses(generator):
    x, y = blobs(1240, seed=2)
    days = pd.Timestamp("2024-01-01") + pd.to_timedelta(generator.integers(0, 300, len(y)), "D")
    doses = pd.DataFrame({"patient": np.arange(len(y)) // 2, "dose": x[:, 0].round(1)})
    doses["seen"] = days.strftime("%d/%m/%Y")
    doses["diagnosis"] = np.where(x[:, 1] > 1, "Grippe", "Röteln")
    doses.loc[7, "diagnosis"] = "Lepra"
    doses["outcome"] = np.where(y, "home", "back")
    write_table(doses, "doses", "outcome", sep=";", decimal=",")
    flags = "--data=doses.csv --label=outcome --group_column=patient"
    with Path("draft.json").open("w") as file, contextlib.redirect_stdout(file):
        assert main(["schema", *flags.split()]) == 0


def write_notes(generator):
    words = {"bill": ["invoice", "paid", "refund"], "fault": ["broken", "error", "café"]}
    common = ["my", "the", "is", "was", "please", "again", "today", "why", "not", "still"]
    topics = generator.choice(list(words), 840)
    notes = [" ".join(generator.choice(common + 3 * words[topic], 8)) for topic in topics]
    write_table(pd.DataFrame({"note": notes, "topic": topics}), "notes", "topic")


def write_claims(generator):
    x, y = blobs(1400, seed=3)
    claims = pd.DataFrame({"amount": (100 * x[:, 0]).round(2), "delay": x[:, 3].round(2)})
    claims["cause"] = generator.choice(["fire", "flood"], len(y))
    claims.loc[7, "cause"] = "meteor"
    claims["fraud"] = np.where((y == 0) & (x[:, 0] > 2), "yes", "no")
    claims.to_csv("claims.csv", index=False)
    new = pd.get_dummies(claims, columns=["cause"])[-40:]
    new.drop(columns="fraud").to_csv("new_claims.csv", index=False)


def write_several_inputs():
    x, y = blobs(1000, seed=4)
    x = (x - x[:700].mean(axis=0)) / x[:700].std(axis=0)
    for name, rows in {"standardised": slice(700), "held_out": slice(700, None)}.items():
        np.savez(f"{name}.npz", blood=x[rows, :2], urine=x[rows, 2:], y=y[rows])
    inputs = [keras.Input((2,), name="blood"), keras.Input((4,), name="urine")]
    hidden = keras.layers.Dense(8, "tanh")(keras.layers.Concatenate()(inputs))
    model = keras.Model(inputs, keras.layers.Dense(3, "softmax")(hidden))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit([x[:700, :2], x[:700, 2:]], y[:700], epochs=5, verbose=0)
    model.save("fitted.keras")


@contextlib.contextmanager
def interrupted_after_one_checkpoint(name):
    save = CheckpointManager.save

    def save_and_stop(*arguments):
        save(*arguments)
        if Path(name, "ledger.json").exists():  # Until then it is only the rehearsal.
            raise KeyboardInterrupt

    with mock.patch.object(CheckpointManager, "save", save_and_stop):
        yield


def write_run(name, run):
    if run.new_inputs is None:
        with interrupted_after_one_checkpoint(name):
            assert main(runs.arguments(name)) == 130
        return
    for command in filter(None, [run.earlier, run.command]):
        assert main(runs.arguments(name, command)) == 0
    if run.calls:
        run.calls().export(f"{name}/serving")
    runs.write_predictions(name, f"{name}.predictions.csv")


def freeze(folder, commit):
    os.chdir(folder)
    for write in (write_stays, write_doses, write_notes, write_claims):
        write(np.random.default_rng(0))
    write_several_inputs()
    for name, run in runs.RUNS.items():
        if run.release == commit:
            write_run(name, run)

    offered = {"flags": surface.flags(), "python": surface.python_names()}
    Path("surface.json").write_text(json.dumps(offered, indent=1))
    for name, command in runs.JSON_COMMANDS.items():
        with Path(f"{name}.printed.json").open("w") as file, contextlib.redirect_stdout(file):
            assert main(command.split()) == 0
    with tarfile.open(FROZEN / f"{commit}.tar.xz", "x:xz", preset=9) as archive:
        for path in sorted(Path().iterdir()):
            archive.add(path)


if __name__ == "__main__":
    freeze(*sys.argv[1:])
