"""The filter by which each unit pays once."""

import numpy as np
import pytest

from tfdpsc.data import cohorts
from tfdpsc.data.reading import read
from tfdpsc.data.records import Records
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError

KEY = bytes(range(32))
GOLDEN = [11865093498041495831, 6822331154993781982, 15219421130861594127]


def table(values, labels=None, people=None):
    def texts(items):
        return np.array(items, object)

    labels = texts(labels or ["a"] * len(values))
    return Records({"x": texts(values)}, labels, people and texts(people))


def new_rows(earlier, later):
    return np.flatnonzero(cohorts.is_new(later, KEY, cohorts.unit_hashes(earlier, KEY))).tolist()


def test_a_record_is_known_however_it_is_written():
    earlier = table(["1", "2.50", "North", "2024-01-02"])
    assert new_rows(earlier, table(["north", "3", "1.0", "2.5", "2024-01-02"])) == [1]


def test_a_record_is_known_whether_or_not_its_cells_were_made_plain():
    assert new_rows(table(["0.01", "5"]), table(["1%", "$5", "2%"])) == [2]


def test_a_corrected_label_makes_no_new_record():
    assert new_rows(table(["1", "2"]), table(["1", "2", "3"], ["a", "b", "b"])) == [2]


def test_equal_records_are_counted_and_matched_by_label_first():
    later = table(["1"] * 4, ["a", "b", "b", "b"])
    left = later.take(new_rows(table(["1", "1"], ["b", "b"]), later))
    assert sorted(left.labels) == ["a", "b"]


def test_a_person_is_left_out_with_all_their_rows():
    earlier = table(["1", "2"], people=["007", "Ann"])
    later = table(["5", "6", "7", "1"], people=["7", "ann", "ann", "Bob"])
    assert new_rows(earlier, later) == [3]


@pytest.mark.parametrize("seed", range(20))
def test_a_unit_changes_nothing_outside_the_first_file_that_holds_it(seed):
    generator = np.random.default_rng(seed)

    def draw(count):
        return [(str(x), "ab"[y]) for x, y in generator.integers(0, [4, 2], (count, 2))]

    def learned(earlier, later):
        later = [later[row] for row in generator.permutation(len(later))]
        rows = new_rows(*(table(*map(list, zip(*one, strict=True))) for one in (earlier, later)))
        return sorted(later[row] for row in rows)

    old, new = draw(10), draw(10)
    assert learned(old, old + new) == sorted(new) == learned(old[1:], old[1:] + new)


def test_where_equal_rows_are_common_only_whole_files_are_left_out():
    first, second, fresh = np.random.default_rng(0).integers(0, 500, (3, 1000)).astype(str).tolist()
    earlier = [cohorts.unit_hashes(table(one), KEY) for one in (first, second)]

    def held(rows):
        return cohorts.files_to_filter(table(rows), KEY, earlier)

    assert (held(fresh), held(second + fresh[:50]), held(fresh + second + first)) == (
        [],
        [1],
        [0, 1],
    )
    assert held(first[20:]) is None


def test_the_hashes_are_keyed_and_a_stored_format():
    hashes = cohorts.unit_hashes(table(["1", "x"]), KEY)
    assert not np.isin(hashes, cohorts.unit_hashes(table(["1", "x"]), bytes(32))).any()
    pictures = Records(np.arange(8, dtype=np.uint8).reshape(2, 4), np.array(["a", "b"], object))
    assert [*hashes[:, 1], cohorts.unit_hashes(pictures, KEY)[0, 1]] == GOLDEN


def test_one_row_of_a_test_file_cannot_change_how_its_others_are_read(tmp_path):
    def saved(name, dates):
        rows = (f"{date},{n},{'ab'[n % 2]}\n" for n, date in enumerate(dates))
        (tmp_path / name).write_text("".join(["day,dose,y\n", *rows]))
        return str(tmp_path / name)

    data = saved("train.csv", [f"03/{13 + n % 15}/2021" for n in range(60)])
    unclear = [f"03/{1 + n % 9:02}/2021" for n in range(20)]
    assert len(read(Source(data, saved("test.csv", unclear), "y")).test) == 20
    with pytest.raises(InputError, match="date_order"):
        read(Source(data, saved("test.csv", [*unclear, "25/03/2021"]), "y"))
