"""Golden hashes of every step that spends, or comes before one. They are c88985b's.

A key that changes makes finished runs pay again. Add cases, and never change a hash.
"""

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from tfdpsc.components import cache, checks, example_gen, keys
from tfdpsc.launch.main import main

TABLE = "--data=table.csv --label=y"
COMMANDS = {
    "default": "run --data=digits",
    "everything set": f"run {TABLE} --calibration_data=later.csv --public=calibration --epsilon=5 "
    "--batch_size=64 --epochs=2 --insecure_seed=0 --sampling=fixed --class_weights=a:2 "
    "--learning_rate=1 --sctd_k=2 --engine=vectorized",
    "ensemble": f"run {TABLE} --ensemble_size=2 --ensemble_mode=partitioned --classes=a,b",
    "pictures": "run --data=pictures --model=net.py:make --method=sn --sn_coverages=0.5",
    "search": f"tune {TABLE} --trials=3 --learning_rates=0.1,1",
    "public search": "tune --public_data=table.csv --label=y --loss=hinge",
    "pate": f"pate {TABLE} --public_data=later.csv --teachers=200 --epsilon=8",
}
GOLDEN = {
    "default": "BudgetSplitter 582afd0c66d1, Calibrator 5bde39a12942, "
    "Calibrator 90387acc9b0f, ExampleGen d298d5169b43, MethodGen d530c5a1ad5c, "
    "ModelCheck ec09a56ec6e2, SchemaGen 690e4f4e42b4, Scorer 7292c9bb9d14, "
    "Scorer ae11266e6278, Trainer 25f8013523d2",
    "everything set": "BudgetSplitter 7e4f757838d8, Calibrator 22bb78a0c269, "
    "Calibrator 801b1228db21, ExampleGen f0917cdef5b2, HeldOutGen f3bfa3df13a0, "
    "MethodGen 8f1113fae67e, ModelCheck c835b3cb635e, "
    "PublicSplitCheck 5f69a59dddb5, SchemaGen 690e4f4e42b4, Scorer 03b905273195, "
    "Scorer 0e13f8983470, Trainer b82bdfe9bcf0",
    "ensemble": "BudgetSplitter 86b1ddf75d1b, Calibrator 5bde39a12942, "
    "Calibrator 90387acc9b0f, ExampleGen 92b451e38a06, MethodGen d771f0a717ab, "
    "ModelCheck 2996abc04095, SchemaGen 690e4f4e42b4, Scorer 810935d8e218, "
    "Scorer ef21b89743b6, Trainer 9697edb3ffd8, Trainer f4fe619a784f",
    "pictures": "BudgetSplitter 40d7d7ff88af, Calibrator 5bde39a12942, "
    "Calibrator 90387acc9b0f, ExampleGen b5e503f80113, ExampleGen bb841b550e23, "
    "MethodGen 7cde73c098d9, ModelCheck 56ac3af2ee6f, PictureShape 7b9b184a7ffa, "
    "SchemaGen 690e4f4e42b4, Scorer 7292c9bb9d14, Scorer ae11266e6278, "
    "Trainer 6c2209ffd7af",
    "search": "BudgetSplitter 43068f575f10, Calibrator 5bde39a12942, "
    "Calibrator 90387acc9b0f, ExampleGen 6b934f28f389, MethodGen d530c5a1ad5c, "
    "ModelCheck ec09a56ec6e2, SchemaGen 690e4f4e42b4, Scorer 7292c9bb9d14, "
    "Scorer ae11266e6278, Tuner 42611cef8da0",
    "public search": "ExampleGen 5ced2495da97, PublicTuner 4ade1175a1a0, PublicTuner d067eb824bc8",
    "pate": "Calibrator 5bde39a12942, Calibrator 90387acc9b0f, ExampleGen 6b934f28f389, "
    "Labeller f4f8b104efd0, MethodGen d530c5a1ad5c, ModelCheck ec09a56ec6e2, "
    "PateBudget 1b01afab7208, PublicCheck 45124f371903, PublicCheck de6af2489c8f,"
    " QueryGen 88ab3b0c8a0d, SchemaGen 690e4f4e42b4, Scorer 7292c9bb9d14, "
    "Scorer ae11266e6278, StudentTrainer b207b9459225, "
    "TeacherTrainer 34509938f511",
}
NET = """import keras
def make():
    layers = keras.layers
    return keras.Sequential([keras.Input((6, 6, 1)), layers.Flatten(), layers.Dense(2)])
"""


def write_inputs(folder):
    for name, rows in (("table", np.arange(3000)), ("later", np.arange(3000, 3400))):
        columns = {"a": rows * 7919 % 10007, "b": rows % 13, "y": np.where(rows % 3, "a", "b")}
        pd.DataFrame(columns).to_csv(folder / f"{name}.csv", index=False, lineterminator="\n")
    for n in range(40):
        (folder / f"pictures/{n % 2}").mkdir(parents=True, exist_ok=True)
        Image.new("L", (8, 8), n).save(folder / f"pictures/{n % 2}/{n}.pgm", "PPM")
    (folder / "net.py").write_text(NET)


def stop(*_):
    raise KeyboardInterrupt


@pytest.mark.parametrize("case", COMMANDS)
def test_a_command_plans_its_released_keys(case, tmp_path, monkeypatch):
    planned, key_of = set(), keys.Step.key

    def noted(step, parameters, inputs):
        if parameters.get("edition") == example_gen.EDITION:
            parameters = {**parameters, "edition": 2.0}
        planned.add(f"{step.name} {(key := key_of(step, parameters, inputs))[:12]}")
        return stop() if step is keys.PUBLIC_SEARCH and "loss" in parameters else key

    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(cache.secrets, "token_hex", lambda size=32: "00" * size)
    monkeypatch.setattr(keys.Step, "key", noted)
    monkeypatch.setattr(checks, "perform", stop)
    assert main([*COMMANDS[case].split(), "--output_dir=out"]) == 130
    assert set(GOLDEN[case].split(", ")) - planned == set()
