"""The commands and calls that wrote the frozen folders. Add to these, and never change one.

Paths are relative to the unpacked archive, which also holds the input files.
"""

import keras
import numpy as np

import tfdpsc

_SHORT = "--steps=12 --num_checkpoints=3"
COMMANDS = {
    "arrays": f"run --data=blobs.npz {_SHORT} --target_risk=0.3",
    "table": f"run --data=visits.csv --label=outcome --drop_columns=patient --epsilon=2 {_SHORT} "
    "--ledger=grant.json --total_epsilon=3",
    "people": "run --data=visits.csv --label=outcome --group_column=patient --schema=schema.json "
    f"{_SHORT} --method=sat --accountant=pld",
    "scatter": f"run --data=bars.npz {_SHORT} --method=sctd",
    "imported": f"run --data=blobs.npz --model=own.keras --weights=public {_SHORT} --method=mcdo",
    "ensemble": f"run --data=blobs.npz {_SHORT} --ensemble_size=2 --ensemble_mode=partitioned",
    "pate": f"pate --data=blobs.npz --public_data=public.npz --teachers=40 --epsilon=8 {_SHORT} "
    "--teacher_steps=20",
    "tuned": f"tune --data=blobs.npz --trials=2 {_SHORT}",
    "public_split": f"run --data=blobs.npz {_SHORT} --public=calibration --sampling=fixed",
    "interrupted": f"run --data=blobs.npz {_SHORT}",
}
JSON_COMMANDS = {
    "plan": "plan --num_examples=60000 --json",
    "budget": "budget --ledger=grant.json --json",
    "audit": "audit --steps=5 --canaries=100 --json",
}


def arguments(name):
    return [*COMMANDS[name].split(), f"--output_dir={name}"]


def new_inputs(name):
    """Names the file that a run's stored predictions are for."""
    return {"table": "new.csv", "people": "new.csv", "scatter": "bars.npz"}.get(name, "public.npz")


def from_python():
    with np.load("blobs.npz") as arrays:
        x, y = arrays["x_train"], arrays["y_train"]
    model = keras.saving.load_model("own.keras")
    options = {"steps": 12, "num_checkpoints": 3, "output_dir": "python"}
    classifier = tfdpsc.fit(model, x[:700], y[:700], **options)
    return classifier.calibrate(x[700:], y[700:], target_coverage=0.7)
