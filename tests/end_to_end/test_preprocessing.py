"""Statistics and vocabularies in a user's model are public, or paid for."""

from unittest.mock import Mock

import keras
import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from keras import layers

import tfdpsc
from tests.support import blobs, read, spends
from tfdpsc.components import checks
from tfdpsc.privacy import moments
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness

pytestmark = pytest.mark.unchecked

QUICK = {"steps": 2, "num_checkpoints": 1}
SCALES, OFFSETS = np.array([1, 1e3, 1e-3, 5, 1, 40]), np.array([0, 0, 0, 2000, -3, 100])


def measurements(rows, seed=0):
    x, y = blobs(rows, seed)
    return (x * SCALES + OFFSETS).astype(np.float32), y


def behind(*first, width=6):
    return keras.Sequential([keras.Input((width,)), *first, layers.Dense(3)])


def adapted(layer, data):
    layer.adapt(data)
    return layer


def towns(layer):
    inputs = {"town": keras.Input((1,), dtype="string", name="town")}
    return keras.Model(inputs, layers.Dense(3)(keras.ops.cast(layer(inputs["town"]), "float32")))


def town_table(rows=300):
    names = np.random.default_rng(0).zipf(1.5, rows)
    return pd.DataFrame({"town": [f"t{n}" for n in names], "y": blobs(rows)[1]})


@pytest.mark.parametrize(
    "make",
    [
        lambda x: behind(adapted(layers.Normalization(name="leak"), x)),
        lambda x: behind(adapted(layers.Normalization(None, name="leak"), x)),
        lambda x: behind(adapted(layers.Normalization(name="leak"), np.r_[x, x[:1] * 1.001])),
        lambda x: behind(layers.Normalization(-1, x.mean(0), x.var(0, ddof=1), name="leak")),
        lambda x: behind(
            layers.Rescaling(2),
            keras.Sequential([adapted(layers.Normalization(name="leak"), 2 * x)]),
        ),
        lambda x: behind(
            adapted(layers.Discretization(num_bins=5, output_mode="count", name="leak"), x)
        ),
    ],
    ids=["adapt", "one mean", "a superset", "by hand", "nested", "bins"],
)
def test_the_datas_own_statistics_are_refused(make, tmp_path):
    x, y = measurements(600)
    options = {"weights": "public", "calibration_fraction": 0.2, "output_dir": tmp_path}
    with pytest.raises(tfdpsc.InputError, match="leak holds this data's"):
        tfdpsc.fit(make(x), x, y, **QUICK, **options)
    assert spends(tmp_path) == []


@pytest.mark.parametrize("by_adapt", [True, False])
def test_the_datas_own_vocabulary_is_refused(by_adapt):
    table, options = town_table(), {"output_mode": "one_hot", "name": "leak"}
    if by_adapt:
        table = table[table["town"].isin(["t1", "t2", "t3"])]
        layer = adapted(layers.StringLookup(**options), table["town"].tolist())
    else:
        layer = layers.StringLookup(vocabulary=sorted(set(table["town"])), **options)
    with pytest.raises(tfdpsc.InputError, match="leak holds this data's own vocabulary"):
        tfdpsc.fit(towns(layer), table, "y", **QUICK)


def test_a_teacher_with_the_datas_statistics_is_refused():
    x, y = measurements(3000)
    teacher = behind(adapted(layers.Normalization(name="leak"), x))
    with pytest.raises(tfdpsc.InputError, match="leak holds this data's"):
        tfdpsc.fit_teachers(teacher, x, y, teachers=150)


@pytest.mark.slow
def test_a_listed_vocabulary_passes():
    table = town_table().query("town in ['t1', 't2']")
    layer = layers.StringLookup(vocabulary=["t1", "t2"], output_mode="one_hot")
    assert tfdpsc.fit(towns(layer), table, "y", **QUICK, classes=[0, 1, 2]).privacy.private


def test_a_listed_value_of_a_few_records_is_refused():
    table = town_table()
    rarest = table["town"].value_counts().index[-1]
    layer = layers.StringLookup(vocabulary=["t1", "t2", rarest], output_mode="one_hot")
    with pytest.raises(tfdpsc.InputError, match=f"lists '{rarest}'"):
        tfdpsc.fit(towns(layer), table, "y", **QUICK)


def test_other_statistics_are_refused_unless_declared_public():
    model = behind(adapted(layers.Normalization(name="scaler"), measurements(5000, seed=1)[0]))
    with pytest.raises(tfdpsc.InputError, match="scaler has statistics"):
        tfdpsc.fit(model, *measurements(600), **QUICK)
    assert tfdpsc.fit(model, *measurements(600), **QUICK, weights="public").privacy.private


@pytest.mark.slow
def test_a_blank_layer_is_adapted_within_the_budget(tmp_path):
    x, y = measurements(6000)
    model = behind(layers.Normalization(name="scaler"))
    classifier = tfdpsc.fit(model, x, y, epsilon=3, output_dir=tmp_path)
    assert spends(tmp_path) == ["schema discovery", "training"]
    assert 2.99 < read(tmp_path / "privacy.json")["privacy"]["epsilon"] <= 3
    shipped = keras.saving.load_model(tmp_path / "model.keras").get_layer("scaler")
    gaps = np.abs(np.ravel(shipped.mean) - x.mean(0, dtype=float)) / x.std(0)
    assert 1e-4 < gaps.max() < 0.3
    assert np.sqrt(np.ravel(shipped.variance)) == pytest.approx(x.std(0), rel=0.5)
    new_x, new_y = measurements(1000, seed=1)
    assert np.mean(np.argmax(classifier.model(new_x), axis=1) == new_y) > 0.8
    assert not np.any(model.get_layer("scaler").mean)


@pytest.mark.parametrize("value", [3e38, -7.0, 0.0, np.nan])
def test_one_unit_moves_each_release_of_moments_by_its_stated_sensitivity(value, monkeypatch):
    """Both data sets get the same noisy answers, so they choose the same ranges."""
    x, answers, asked, noisy = measurements(5000)[0].astype(float), [], [], GaussianBudget.noisy

    def replayed(budget, values, share, sensitivity):
        asked.append((values, share, sensitivity))
        answers.append(noisy(budget, values, share, sensitivity))
        return answers[(len(answers) - 1) % 4]

    monkeypatch.setattr(GaussianBudget, "noisy", replayed)
    for rows in (x, np.r_[x, [[value] * 6]]):
        budget = GaussianBudget(1.0, 0.0, Randomness("0"))
        moments.noisy_moments(lambda rows=rows: [rows], 6, 5000, budget)
        assert budget.share_left == pytest.approx(0)
    for (before, _, sensitivity), (after, *_) in zip(asked[:4], asked[4:], strict=True):
        assert np.linalg.norm(after - before) <= sensitivity + 1e-9


@pytest.mark.parametrize("rarest", [100, 3])
def test_a_vocabulary_that_is_declared_public_passes_if_its_values_are_common(rarest, monkeypatch):
    table = pd.DataFrame({"pain": np.repeat(["none", "mild", "strong"], [600, 300, rarest])})
    space = keras.utils.FeatureSpace({"pain": "string_categorical"})
    space.adapt(tf.data.Dataset.from_tensors({"pain": ["none"] * 3 + ["mild"] * 2 + ["strong"]}))
    model = keras.Model(space.get_inputs(), layers.Dense(2)(space.get_encoded_features()))
    monkeypatch.setattr(checks, "reserve", Mock(side_effect=tfdpsc.InputError("passed")))
    with pytest.raises(tfdpsc.InputError, match="passed" if rarest == 100 else "own vocabulary"):
        tfdpsc.fit(model, table, table.index % 2, weights="public", groups="none", **QUICK)
