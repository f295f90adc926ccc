"""Habits that would make ε false are found, and honest data that looks like them is not."""

import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from sklearn import datasets, decomposition, preprocessing

from tests.habits import augmented, patients, visits
from tfdpsc.data.findings import of_dataset
from tfdpsc.data.reading import read
from tfdpsc.data.source import InMemory

CANCER, CANCER_Y = datasets.load_breast_cancer(return_X_y=True)
DIGITS = datasets.load_digits()


def findings(x, y="y", declarations=(), **options):
    return " ".join(of_dataset(read(InMemory(x, y, **options)), declarations))


def random():
    return np.random.default_rng(0)


def numbered(table):
    return table.assign(patient=7 * table["patient"].factorize()[0])


def one_repeat():
    return patients(60_000).assign(PatientID=np.r_[0, np.arange(59_999)])


@pytest.mark.parametrize(
    ("make", "column"),
    [
        (visits, "patient"),
        (lambda: numbered(visits()).rename(columns={"patient": "Kunden-Nr"}), "Kunden-Nr"),
        (lambda: visits().rename(columns={"patient": "a", "age": "b"}), "a"),
        (lambda: numbered(visits(rows=2, people=500)).rename(columns={"patient": "a"}), "a"),
        (lambda: visits().drop(columns="age").rename(columns={"patient": "user_id"}), "user_id"),
        (one_repeat, "PatientID"),
    ],
    ids=["names", "numbers", "no telling name", "two rows each", "the name alone", "one repeat"],
)
def test_people_who_repeat_are_found_until_they_are_named_or_denied(make, column):
    table = make()
    assert f"{column!r} seems to name people" in findings(table)
    assert f"{column!r} seems to name people" in findings(
        table, schema={"columns": {column: {"type": "ignore"}}}
    )
    assert findings(table, groups=column) == ""
    assert findings(table, declarations=["separate"]) == ""


def test_people_are_found_in_an_array():
    table = numbered(visits(people=400))
    assert "'x[:, 0]' seems" in findings(
        table.drop(columns=["y", "ward"]).to_numpy(), table["y"].to_numpy()
    )


def test_columns_that_repeat_for_other_reasons_pass():
    generator, table = random(), patients(4000)
    place, product = generator.integers(0, 200, (2, len(table)))
    honest = table.assign(
        id=np.arange(len(table)),
        area=place + 1000,
        town=place // 4,
        state=place // 40,
        product_id=product,
        price=product % 31,
        aisle=product % 7,
        customer=generator.choice(["new", "old"], len(table)),
        people=generator.geometric(0.2, len(table)),
        birth_year=2020 - table["age"],
        patient_age=table["age"],
    )
    assert findings(honest) == ""


def survey(rows, questions):
    table = pd.DataFrame(random().integers(0, 2, (rows, questions))).add_prefix("q")
    return table.assign(y=table["q0"] & table["q1"])


def oversampled(table):
    rare = table[table["y"] == table["y"].value_counts().index[-1]]
    return pd.concat([table, rare.sample(len(rare), replace=True, random_state=0)])


def messages():
    words = random().choice(["pay", "my", "card", "now", "late", "fee", "why"], (400, 12))
    return pd.DataFrame({"text": map(" ".join, words), "y": np.arange(400) % 5 == 0})


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.concat([patients(300)] * 3),
        lambda: pd.concat([survey(5000, 6)] * 2),
        lambda: oversampled(pd.DataFrame(CANCER).assign(y=CANCER_Y)),
        lambda: oversampled(messages()),
    ],
    ids=["repeated", "repeated answers", "oversampled", "oversampled texts"],
)
def test_copies_are_found(make):
    assert "are copies of" in findings(make())
    assert findings(make(), declarations=["separate"]) == ""


@pytest.mark.parametrize(
    "make",
    [
        lambda: survey(5000, 3),
        lambda: survey(5000, 9),
        lambda: survey(5000, 13),
        lambda: patients(5000),
        lambda: patients(5000)[["age", "y"]],
        pytest.param(
            lambda: pd.get_dummies(patients(9000).astype(str), columns=["age", "ward"]),
            marks=pytest.mark.slow,
        ),
        messages,
    ],
    ids=["3 answers", "9 answers", "13 answers", "patients", "one column", "one-hot", "texts"],
)
def test_rows_that_are_equal_by_chance_pass(make):
    assert findings(make()) == ""


def test_interpolated_rows_are_found():
    generator, rare = random(), CANCER[CANCER_Y == 0]
    nearest = np.square(rare[:, None] - rare).sum(axis=2).argsort(axis=1)[:, 1:6]
    first = generator.integers(0, len(rare), 150)
    second = nearest[first, generator.integers(0, 5, 150)]
    made = rare[first] + generator.random((150, 1)) * (rare[second] - rare[first])
    assert "SMOTE" in findings(np.r_[CANCER, made], np.r_[CANCER_Y, [0] * 150])


def test_augmented_pictures_are_found_until_their_source_is_the_unit():
    x, y, sources = augmented()
    assert "near copy" in findings(x, y)
    assert findings(x, y, groups=sources) == ""
    assert findings(*augmented(sources=400, copies=1)[:2]) == ""
    assert findings(DIGITS.images / 16, DIGITS.target) == ""


def test_flipped_turned_and_shifted_pictures_are_found():
    generator = random()
    sources = ndimage.gaussian_filter(generator.normal(size=(100, 32, 32)), (0, 3, 3))

    def changed(picture):
        turned = ndimage.rotate(picture, generator.uniform(-12, 12), reshape=False, mode="nearest")
        shifted = ndimage.shift(turned, generator.uniform(-1.5, 1.5, 2), mode="nearest")
        return shifted[:, :: generator.choice([1, -1])]

    x = np.array([changed(picture) for picture in sources for _ in range(4)])
    assert "near copy" in findings(x, np.arange(400) // 200)
    assert findings(x[::4], np.arange(100) // 50) == ""


@pytest.mark.parametrize("rows", [slice(None), slice(0, None, 2)], ids=["all", "after a split"])
@pytest.mark.parametrize(
    "scaler",
    [
        preprocessing.StandardScaler(),
        preprocessing.MinMaxScaler(),
        preprocessing.RobustScaler(),
        decomposition.PCA(5, whiten=True),
    ],
    ids=lambda scaler: type(scaler).__name__,
)
def test_fitted_scalers_are_found(scaler, rows):
    x, y = scaler.fit_transform(CANCER)[rows], CANCER_Y[rows]
    assert "--public=scaling" in findings(x, y)
    assert findings(x, y, ["scaling"]) == ""


@pytest.mark.parametrize(
    "fitted",
    [
        lambda age: (age - age.mean()) / age.std(),
        lambda age: (age - age.min()) / (age.max() - age.min()),
        lambda age: age.mask(age % 9 == 0).pipe(lambda age: age.fillna(age.mean())),
    ],
    ids=["standardised", "min-max", "filled in"],
)
def test_one_fitted_column_is_found(fitted):
    table = patients(3000)
    assert "'age' seem to be" in findings(table.assign(age=fitted(table["age"])))


def test_pictures_that_were_standardised_together_are_found():
    x = DIGITS.images
    assert "standardised" in findings((x - x.mean()) / x.std(), DIGITS.target)
    each = (x - x.mean((1, 2), keepdims=True)) / x.std((1, 2), keepdims=True)
    assert findings(each, DIGITS.target) == ""


@pytest.mark.parametrize("shape", [(100, 6), (600, 1), (3000, 40)])
def test_values_that_only_look_scaled_pass(shape):
    generator = random()
    y = generator.integers(0, 2, shape[0])
    for x in (
        generator.normal(size=shape),
        generator.normal(size=(shape[0], 1)) + 0.1 * generator.normal(size=shape),
        generator.random(shape),
        np.linspace(-np.ones(shape[1]), 1, shape[0]) * 3,
        30 * generator.standard_cauchy(shape),
        generator.random(shape).round(2),
        generator.normal(0.5, 0.25, shape).clip(0, 1),
        generator.integers(0, 256, shape) / 255,
    ):
        assert findings(x, y) == ""
    assert findings(CANCER, CANCER_Y) == findings(preprocessing.normalize(CANCER), CANCER_Y) == ""


@pytest.mark.parametrize("options", [{}, {"prefix": "", "prefix_sep": ""}, {"dtype": int}])
def test_a_column_named_after_a_rare_value_is_found(options):
    table = patients(500).assign(job=["bishop", *random().choice(["nurse", "clerk"], 499)])
    dummies = pd.get_dummies(table, columns=["job"], **options)
    (name,) = (name for name in dummies if "bishop" in name)
    assert name in findings(dummies)
    assert name in findings(dummies, schema={"columns": {name: {"type": "ignore"}}})
    assert findings(dummies, schema={"columns": {name: {"type": "category"}}}) == ""


def test_a_rare_flag_of_its_own_passes():
    generator = random()
    flags = {f"has_{n}": generator.random(500) < p for n, p in enumerate([0.3, 0.4, 0.006])}
    assert findings(patients(500).assign(**flags)) == ""


def test_a_row_number_hides_no_copies():
    table = pd.concat([patients(300)] * 3, ignore_index=True)
    assert "are copies of" in findings(table.reset_index())
    assert findings(patients(5000).reset_index()) == ""


def test_groups_that_are_smaller_than_people_are_found():
    table = visits().assign(visit_id=range(1500)).rename(columns={"patient": "patient_id"})
    assert "Give 'patient_id' as" in findings(table, groups="visit_id")
    assert findings(table, groups="patient_id") == ""


@pytest.mark.parametrize("channels", [(), (3,)])
def test_windows_that_overlap_are_found(channels):
    signal, y = random().normal(5, 2, (16_000, *channels)), np.arange(400) % 2
    for stride in (1, 20, 40):
        x = np.array([signal[start * stride :][:40] for start in range(400)])
        assert ("windows that overlap" in findings(x, y)) == (stride < 40)


def test_target_and_frequency_encoding_are_found():
    table = patients(3000)
    by_age = (table["y"] == "flu").groupby(table["age"] // 10)
    for encoded in (by_age.transform("mean"), by_age.transform("size") / len(table)):
        assert "'band' seem to be encoded" in findings(table.assign(band=encoded))


def test_numbered_columns_that_are_blank_pass_but_counted_words_do_not():
    table, marks = patients(300), random().random((300, 40)) < 0.004
    assert findings(table.join(pd.DataFrame(marks * 1).add_prefix("pixel"))) == ""
    words = ["".join(letters) for letters in random().choice(list("aeklmn"), (40, 7))]
    assert "named after a value" in findings(table.join(pd.DataFrame(marks * 1, columns=words)))
