import json

import numpy as np
import pytest

from tfdpsc.data import noisy_schema
from tfdpsc.data.reading import read
from tfdpsc.data.schema import Schema
from tfdpsc.data.source import InMemory
from tfdpsc.errors import InputError
from tfdpsc.privacy.events import Gaussian
from tfdpsc.privacy.histograms import GaussianBudget
from tfdpsc.privacy.randomness import Randomness

ROWS = 3000
RANDOM = np.random.default_rng(0)
TABLE = {
    "size": RANDOM.uniform(20, 60, ROWS).round(1).tolist(),
    "colour": RANDOM.choice(["Red", "green", "blue"], ROWS).tolist(),
    "day": (np.datetime64("2023-01-01") + RANDOM.integers(0, 365, ROWS)).astype(str).tolist(),
    "y": RANDOM.choice(["No", "Yes"], ROWS).tolist(),
}
ODD_ROW = {"size": 987654321.0, "colour": "ultraviolet", "day": "1961-05-05", "y": "Secret"}


def with_rows(*rows):
    return {name: [row[name] for row in rows] + values for name, values in TABLE.items()}


class Replay(GaussianBudget):
    """Notes what is about to be released, and answers as it did for the first data set."""

    def __init__(self, sigma, first=None):
        super().__init__(sigma, 5e-8, Randomness("replay"))
        self.exact, self.answers = [], []
        self.first = first

    def _answer(self, exact, answer):
        self.exact.append(exact)
        self.answers.append(self.first.answers[len(self.answers)] if self.first else answer)
        return self.answers[-1].copy()

    def noisy(self, values, share, sensitivity=1.0):
        return self._answer(dict(enumerate(values)), super().noisy(values, share, sensitivity))

    def frequent(self, counts, share):
        self.share_left -= share
        answer = GaussianBudget(3.0, 5e-8, Randomness("keys")).frequent(counts, share)
        return self._answer(dict(counts), answer)


def schema_with(budget, table, groups=None):
    dataset = read(InMemory(table, "y", groups=groups))
    return noisy_schema.discover_schema(
        dataset.records, dataset.declared, budget, ROWS, Randomness()
    )


@pytest.mark.parametrize("sigma", [3.0, 40.0], ids=["histograms", "bisection"])
@pytest.mark.parametrize("copies", [1, 400])
@pytest.mark.parametrize(
    "row",
    [
        ODD_ROW,
        {"size": 40.0, "colour": "RED", "day": "2023-06-01", "y": "YES"},
        {"size": "<5", "colour": "V57", "day": "007", "y": "No"},
        {"size": "tall", "colour": 3, "day": None, "y": "No"},
    ],
)
def test_one_person_moves_each_release_by_one_and_nothing_else_reaches_the_schema(
    row, copies, sigma
):
    people = list(range(ROWS))
    first = Replay(sigma)
    schema = schema_with(first, TABLE, people)
    second = Replay(sigma, first)
    assert schema_with(second, with_rows(*[row] * copies), [-1] * copies + people) == schema
    moves = [
        sum(abs(a.get(key, 0) - b.get(key, 0)) for key in {*a, *b})
        for a, b in zip(first.exact, second.exact, strict=True)
    ]
    assert max(moves) == 1
    assert any(len(release) == 1 for release in first.exact) == (sigma == 40)
    assert 0 <= second.share_left < 1e-6


def test_a_rare_category_label_or_value_is_not_shipped(discover):
    dataset = read(InMemory(with_rows(ODD_ROW), "y"))
    assert "ultraviolet" in json.dumps(discover(dataset, sigma=0.0).to_json())
    for seed in range(10):
        schema = discover(dataset, sigma=2.0, seed=str(seed))
        size, colour, day = schema.columns
        assert schema.classes == ("No", "Yes")
        assert colour.categories == ("blue", "green", "red")
        assert 10 < size.knots[0] < size.knots[-2] < 70
        assert (day.type, day.knots[0] > 18000) == ("date", True)
    assert schema.label_indices(["Secret", "YES ", "no.", ""]).tolist() == [-1, 1, 0, -1]
    assert Schema.from_json(json.loads(json.dumps(schema.to_json()))) == schema


@pytest.mark.parametrize(
    "values",
    [
        RANDOM.uniform(92.2, 94.7, ROWS),
        RANDOM.normal(-3e-7, 1e-7, ROWS),
        RANDOM.normal(0, 1, ROWS),
        RANDOM.lognormal(12, 2, ROWS),
        RANDOM.uniform(1.7e9, 1.71e9, ROWS),
    ],
    ids=["narrow", "tiny", "signed", "skewed", "timestamps"],
)
def test_knots_are_quantiles_at_any_scale(discover, values):
    (column,) = discover(read(InMemory({"x": values}, TABLE["y"])), sigma=4.0).columns
    levels = [(values < knot).mean() for knot in column.knots[:5]]
    np.testing.assert_allclose(levels, np.linspace(0, 1, 5), atol=0.09)


def test_a_mostly_zero_column_gets_knots_among_its_other_values(discover):
    values = np.where(np.arange(ROWS) % 10, 0, RANDOM.uniform(2000, 8000, ROWS))
    (column,) = discover(read(InMemory({"x": values}, TABLE["y"])), sigma=2.0).columns
    assert column.knots[0] == 0
    assert sum(1000 < knot < 10000 for knot in column.knots) >= 2


@pytest.mark.parametrize("sigma", [0.0, 0.01, 3.0, 1e4])
def test_odd_columns_always_give_a_valid_schema(discover, sigma):
    rows = np.arange(400)
    table = {
        "zero": rows * 0,
        "constant": rows * 0 + 7,
        "flag": rows % 2,
        "close": 1e9 + rows % 3,
        "vast": 1e300 * rows,
        "empty": [None] * 400,
        "identifier": [f"p{row}" for row in rows],
    }
    schema = discover(read(InMemory(table, rows % 2, classes=[0, 1])), sigma)
    assert [column.name for column in schema.columns] == list(table)
    if sigma == 3:
        assert schema.columns[2].knots[:2] == (0, 1)
        assert (schema.columns[-1].categories, schema.columns[-1].buckets) == ((), 16)


def test_integer_labels_fill_gaps_below_the_largest_common_one(discover):
    y = np.array([0] * 100 + [10] * 100 + [2, 57])
    schema = discover(read(InMemory(np.zeros((202, 2)), y)), sigma=2.0)
    assert schema.classes == tuple(map(str, range(11)))


def test_too_few_common_classes_name_the_cure(discover):
    with pytest.raises(InputError, match="--classes"):
        discover(read(InMemory(np.zeros((101, 2)), ["a"] * 100 + ["b"])), sigma=2.0)


def test_declarations_cost_nothing():
    declared = {
        "size": {"type": "number", "range": [0, 100]},
        "colour": {"type": "category", "categories": ["Red", "Pink"]},
        "day": {"type": "ignore"},
    }
    dataset = read(InMemory(TABLE, "y", classes=["Yes", "No"], schema={"columns": declared}))
    budget = GaussianBudget(1.0, 5e-8, Randomness())
    schema = noisy_schema.discover_schema(
        dataset.records, dataset.declared, budget, ROWS, Randomness()
    )
    assert budget.share_left == 1
    assert schema.classes == ("Yes", "No")
    assert [c.knots or c.categories for c in schema.columns] == [
        tuple(range(0, 101, 10)),
        ("Red", "Pink"),
    ]


def test_the_wanted_noise_finds_a_category_of_three_percent(discover):
    table = {**TABLE, "colour": ["pink"] * 90 + TABLE["colour"][90:]}
    dataset = read(InMemory(table, "y"))
    sigma = noisy_schema.wanted_noise_multiplier(dataset.declared, ROWS)
    assert "pink" in discover(dataset, sigma).columns[1].categories
    assert "pink" not in discover(dataset, 20 * sigma).columns[1].categories


def test_a_class_is_found_from_about_the_stated_number_of_records(discover):
    declared = read(InMemory(TABLE, "y")).declared
    needed = noisy_schema.records_to_find_a_class(declared, Gaussian(5.0, delta=5e-8))
    for factor, is_found in ((0.5, False), (1.5, True)):
        count = round(factor * needed)
        dataset = read(InMemory({**TABLE, "y": ["Rare"] * count + TABLE["y"][count:]}, "y"))
        assert ("Rare" in discover(dataset, sigma=5.0).classes) == is_found


@pytest.mark.parametrize("seed", "abc")
def test_a_small_table_gets_one_ramp_on_each_columns_bulk(discover, seed):
    random = np.random.default_rng(1)
    table = {f"x{i}": random.lognormal(i - 6, 0.4, 400) for i in range(20)}
    table |= {"signed": random.normal(0, 50, 400), "flag": np.arange(400) % 2}
    columns = discover(read(InMemory(table, np.arange(400) % 2)), 7.0, seed).columns
    assert {column.type for column in columns} == {"number"}
    assert max(len(column.knots) for column in columns) <= 3  # One ramp, and the tail's.
    ramps = [np.interp(table[c.name], c.knots[:2], (0, 1)) for c in columns]
    assert np.mean([ramp.std() > 0.1 for ramp in ramps]) > 0.9
    errors = [abs(ramp.mean() - c.means[0]) for ramp, c in zip(ramps, columns, strict=True)]
    assert np.median(errors) < 0.08


@pytest.mark.parametrize("sigma", [8.0, 30.0, 100.0])
def test_noise_gives_no_column_a_type_that_would_refuse_its_values(discover, sigma):
    table = {name: TABLE[name][:300] for name in ("size", "colour", "day")}
    dataset = read(InMemory(table, TABLE["y"][:300], classes=["No", "Yes"]))
    found = [discover(dataset, sigma, str(seed)).columns for seed in range(15)]
    size, colour, day = ({column.type for column in own} for own in zip(*found, strict=True))
    assert size <= {"number", "category"}
    assert colour == {"category"}
    assert day <= {"date", "category"}
    if sigma == 8:
        assert (size, day) == ({"number"}, {"date"})


@pytest.mark.parametrize("sigma", [2.0, 6.0])
def test_a_long_tail_is_not_flattened(discover, sigma):
    counts = np.random.default_rng(1).negative_binomial(0.5, 0.5, ROWS)
    (column,) = discover(read(InMemory({"x": counts}, TABLE["y"])), sigma).columns
    assert column.knots[-1] >= 7


def test_the_means_are_those_of_the_features(discover):
    sizes = np.where(np.arange(ROWS) % 5, TABLE["size"], np.nan)
    size, colour, _ = discover(read(InMemory({**TABLE, "size": sizes}, "y")), 2.0).columns
    ramps = np.clip((sizes[:, None] - size.knots[:-1]) / np.diff(size.knots), 0, 1)
    np.testing.assert_allclose(size.means, [*np.nanmean(ramps, axis=0), 0.2], atol=0.04)
    np.testing.assert_allclose(colour.means, [1 / 3] * 3 + [0], atol=0.03)
