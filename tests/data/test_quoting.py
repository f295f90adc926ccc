import pytest

from tfdpsc.errors import InputError

NOTES = [f"{20 + i % 50},ok,{'ab'[i % 2]}" for i in range(300)]


@pytest.mark.parametrize(("first", "last"), [(10, 290), (10, 11), (0, 299)])
@pytest.mark.parametrize("separator", ",;\t")
def test_stray_quotes_swallow_no_record(files, first, last, separator):
    lines = list(NOTES)
    lines[first], lines[last] = '51,"see chart,b', '44,scar 2",a'
    text = "\n".join(["age,note,y", *lines, "1,ok,b"]).replace(",", separator)
    with pytest.raises(InputError, match=f"rows {first + 2} to {last + 2}: a quote opens"):
        files.read(files.write(text), label="y")


@pytest.mark.parametrize(
    "note", ["two\nlines", "Dear Sir, hello\nwell, I, too\nbye, you", "\nfirst", 'a "b"\n\nc']
)
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2), (2, 1)])
def test_a_cell_may_hold_line_breaks(files, note, order):
    rows = [["age", "note", "y"], *([str(i), f"note {i}", "ab"[i % 2]] for i in range(40))]
    rows[7][1] = note
    train = files.read(files.write([[row[i] for i in order] for row in rows]), label="y").records
    assert len(train) == 40
    assert train.x["note"][6] == " ".join(note.split())


def test_tab_separated_text_need_not_quote(files):
    texts = ['"Hi" she said', "plain", '"never closed', "plain too", '"Bye" he said', 'a 5" nail']
    lines = [f"{'ab'[i % 2]}\t{text}" for i, text in enumerate(texts)]
    train = files.read(files.write("\n".join(["y\ttext", *lines])), label="y").records
    assert train.x["text"].tolist() == texts
