"""The commands and calls that wrote the frozen folders. Add to these, and never change one.

A run's name is its folder's. Paths are relative to the unpacked archive, which also holds the input
files. Many of these runs would be refused as new ones, and must never be as finished ones.
"""

import dataclasses
from collections.abc import Callable
from pathlib import Path

import keras
import numpy as np
import pandas as pd

import tfdpsc
from tfdpsc.launch.main import main


@dataclasses.dataclass(frozen=True)
class Run:
    """One frozen output folder.

    Attributes:
        release: The commit that wrote it, which names its archive.
        new_inputs: The file that its stored predictions are for. None if it was interrupted.
        command: What wrote it, unless `calls` did.
        calls: Returns its calibrated classifier.
        earlier: A command that had already finished in the same folder.
    """

    release: str
    new_inputs: str | None
    command: str | None = None
    calls: Callable[[], tfdpsc.Classifier] | None = None
    earlier: str | None = None


def from_python():
    with np.load("blobs.npz") as arrays:
        x, y = arrays["x_train"], arrays["y_train"]
    model = keras.saving.load_model("own.keras")
    options = {"steps": 12, "num_checkpoints": 3, "output_dir": "python"}
    classifier = tfdpsc.fit(model, x[:700], y[:700], **options)
    return classifier.calibrate(x[700:], y[700:], target_coverage=0.7)


def from_several_inputs():
    """The inputs are standardised. The model was fitted before, and no `weights` says on what."""
    with np.load("standardised.npz") as arrays:
        x, y = {name: arrays[name] for name in ("blood", "urine")}, arrays["y"]
    with np.load("held_out.npz") as arrays:
        held_out = {name: arrays[name] for name in x}, arrays["y"]
    model = keras.saving.load_model("fitted.keras")
    classifier = tfdpsc.fit(model, x, y, steps=12, num_checkpoints=3, output_dir="several")
    return classifier.calibrate(*held_out, target_coverage=0.7)


def from_a_frame():
    """The rare class is oversampled, and one row has a dummy column to itself."""
    frame = pd.get_dummies(pd.read_csv("claims.csv"), columns=["cause"])
    training, held_out = frame[:900], frame[900:]
    training = pd.concat([training, *[training[training["fraud"] == "yes"]] * 4])
    options = {"steps": 12, "num_checkpoints": 3, "output_dir": "frame"}
    classifier = tfdpsc.fit(None, training, "fraud", epsilon=8, **options)
    return classifier.calibrate(held_out, "fraud", target_coverage=0.7)


_SHORT = "--steps=12 --num_checkpoints=3"
_BLOBS = f"--data=blobs.npz {_SHORT}"
_STAYS = "--data=stays.csv --label=outcome --drop_columns=patient --num_checkpoints=3"
RUNS = {
    "arrays": Run("feddd52", "public.npz", f"run {_BLOBS} --target_risk=0.3"),
    "table": Run(
        "feddd52",
        "new.csv",
        f"run --data=visits.csv --label=outcome --drop_columns=patient --epsilon=2 {_SHORT} "
        "--ledger=grant.json --total_epsilon=3",
    ),
    "people": Run(
        "feddd52",
        "new.csv",
        "run --data=visits.csv --label=outcome --group_column=patient --schema=schema.json "
        f"{_SHORT} --method=sat --accountant=pld",
    ),
    "scatter": Run("feddd52", "bars.npz", f"run --data=bars.npz {_SHORT} --method=sctd"),
    "imported": Run(
        "feddd52", "public.npz", f"run {_BLOBS} --model=own.keras --weights=public --method=mcdo"
    ),
    "ensemble": Run(
        "feddd52", "public.npz", f"run {_BLOBS} --ensemble_size=2 --ensemble_mode=partitioned"
    ),
    "pate": Run(
        "feddd52",
        "public.npz",
        f"pate {_BLOBS} --public_data=public.npz --teachers=40 --epsilon=8 --teacher_steps=20",
    ),
    "tuned": Run("feddd52", "public.npz", f"tune {_BLOBS} --trials=2"),
    "public_split": Run(
        "feddd52", "public.npz", f"run {_BLOBS} --public=calibration --sampling=fixed"
    ),
    "interrupted": Run("feddd52", None, f"run {_BLOBS}"),
    "python": Run("feddd52", "public.npz", calls=from_python),
    # Whole numbers only, patients who repeat in a dropped column, and a total above the first ε.
    "class_risks": Run(
        "c88985b",
        "new_stays.csv",
        f"run {_STAYS} --steps=12 --target_class_risk=back:0.4,home:0.3",
        earlier=f"train {_STAYS} --steps=8",
    ),
    # Decimal commas, dates with the day first, and an unedited draft as the schema.
    "patients": Run(
        "c88985b",
        "new_doses.csv",
        f"run --data=doses.csv --label=outcome --group_column=patient --schema=draft.json {_SHORT}",
    ),
    "text": Run(
        "c88985b",
        "new_notes.csv",
        f"run --data=notes.csv --label=topic --text_columns=note {_SHORT}",
    ),
    "example_gen": Run(
        "c88985b",
        "new_stays.csv",
        f"run --data=examples --label=outcome {_SHORT} --ledger=grant.json --total_epsilon=4",
    ),
    "several": Run("c88985b", "held_out.npz", calls=from_several_inputs),
    "frame": Run("c88985b", "new_claims.csv", calls=from_a_frame),
    "interrupted_table": Run("c88985b", None, f"run {_STAYS} --steps=12"),
}
JSON_COMMANDS = {
    "plan": "plan --num_examples=60000 --json",
    "budget": "budget --ledger=grant.json --json",
    "audit": "audit --steps=5 --canaries=100 --json",
}


def arguments(name, command=None):
    return [*(command or RUNS[name].command).split(), f"--output_dir={name}"]


def in_memory(path):
    if path.endswith(".csv"):
        is_german = ";" in Path(path).read_text()
        return pd.read_csv(path, **({"sep": ";", "decimal": ","} if is_german else {}))
    with np.load(path) as arrays:
        inputs = {name: arrays[name] for name in arrays if name != "y"}
    return inputs.get("x", inputs.get("x_test", inputs))


def write_predictions(name, path):
    new_inputs = RUNS[name].new_inputs
    if RUNS[name].calls is from_several_inputs:  # The commands take no such data.
        answers = tfdpsc.load(name).predict(in_memory(new_inputs))
        table = pd.DataFrame({"prediction": answers.prediction, "score": answers.score})
        table.to_csv(path, index=False)
    else:
        flags = [f"--output_dir={name}", f"--data={new_inputs}", f"--predictions={path}"]
        assert main(["predict", *flags]) == 0
