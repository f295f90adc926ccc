"""A row spelled as in the training file gets one answer from `predict`, from Python and by REST."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import tfdpsc as package
from tests.serving.client import MODEL
from tests.support import tfdpsc
from tfdpsc.serving.preview import Preview

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("same answers")]
INPUTS = ["dose", "seen", "smoker", "crp"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run's folder, and 40 rows of its training file as text."""
    generator, rows, folder = np.random.default_rng(0), 3000, tmp_path_factory.mktemp("skew")
    seen = pd.Timestamp("2023-01-01") + pd.to_timedelta(generator.integers(0, 700, rows), "D")
    crp = generator.uniform(0, 30, rows)
    table = pd.DataFrame(
        {
            "id": [f"={i}" for i in range(rows)],
            "dose": generator.choice(["none", "low", "2,5%", "10%"], rows),
            "seen": seen.strftime("%d/%m/%Y"),
            "smoker": generator.choice(["True", "False"], rows),
            "crp": [f"{value:.3f}".replace(".", ",") if value > 5 else "<5" for value in crp],
        }
    )
    risk = (
        (table["dose"] == "10%") * 2 + (seen.year > 2023) + (table["smoker"] == "True") + crp / 30
    )
    table["y"] = np.where(risk > 2, "high", "low")
    table.to_csv(folder / "train.csv", sep=";", index=False)
    flags = {"label": "y", "drop_columns": "id", "epsilon": 8, "steps": 20, "num_checkpoints": 2}
    assert (
        tfdpsc("run", data=folder / "train.csv", output_dir=folder, insecure_seed=1, **flags) == 0
    )
    return folder, table[:40]


@pytest.fixture
def predict(run, tmp_path, capsys, caplog):
    def predict(content, **flags):
        (tmp_path / "new.csv").write_text(content)
        capsys.readouterr()
        assert tfdpsc("predict", data=tmp_path / "new.csv", output_dir=run[0], **flags) == 0
        printed = capsys.readouterr()
        return pd.read_csv(io.StringIO(printed.out), keep_default_na=False), caplog.text

    return predict


@pytest.fixture(scope="module")
def post(run):
    client = Preview(run[0] / "serving", None, 1 << 20, lambda folder: None).app.test_client()

    def post(rows, **more):
        body = json.dumps({"instances": rows[INPUTS].to_dict("records"), **more})
        answer = client.post(f"{MODEL}:predict", data=body).get_json()
        return pd.DataFrame(answer.get("predictions") or pytest.fail(str(answer)))

    return post


def test_every_way_in_gives_the_same_answers(run, predict, post):
    folder, rows = run
    written, _ = predict(rows.to_csv(sep=";", index=False), probabilities=True)
    expected = written[["p_high", "p_low"]].to_numpy()
    classifier = package.load(folder)
    numbers = rows.assign(crp=rows["crp"].str.strip("<").str.replace(",", ".").astype(float))
    is_smoker = rows["smoker"] == "True"
    served = [
        post(numbers),
        post(rows, signature_name="strings"),
        post(numbers.assign(smoker=is_smoker), signature_name="booleans"),
        post(numbers.assign(smoker=is_smoker)),
    ]
    for found in (
        *(np.stack(answers["probabilities"]) for answers in served),
        np.concatenate([classifier.predict(rows[i : i + 1]).probabilities for i in range(40)]),
        classifier.predict(rows.assign(smoker=is_smoker.astype(int))).probabilities,
    ):
        np.testing.assert_allclose(found, expected, atol=1e-5)
    for name in INPUTS:  # Each column counts, so none can have passed as missing.
        assert (
            np.abs(classifier.predict(rows.assign(**{name: ""})).probabilities - expected).max()
            > 1e-3
        )


def test_a_value_that_cannot_be_read_rejects_its_row_alone(run, predict, post):
    folder, rows = run
    is_accepted = package.load(folder).predict(rows).accepted
    rows = rows[is_accepted][:4].reset_index(drop=True)
    rows.loc[0, "seen"], rows.loc[1, "seen"], rows.loc[2, "crp"] = "soon", "31/02/2024", "high"
    written, warnings = predict(rows.to_csv(sep=";", index=False))
    served, offline = post(rows, signature_name="strings"), package.load(folder).predict(rows)
    for accepted in (written["accepted"], served["accepted"], offline.accepted):
        assert accepted.tolist() == [False, False, False, True]
    assert "'soon' is not a date" in warnings
    assert "'high' is not a number" in warnings


def test_lines_stay_in_step_with_the_rows(run, predict):
    lines = ["id;dose;seen;smoker;crp;label", "u;;day;;mg/l;", "=1;low;01/02/2024;True;7;x", ""]
    lines += [";;;;;", "007;low;;False;9;z", "Total;;;;16;", ";;;;;"]
    written, warnings = predict("\n".join(lines), keep_columns="ID,label", probabilities=True)
    assert list(written)[5:] == ["id", "input_label", "p_high", "p_low"]
    assert written["id"].tolist() == ["u", "'=1", "", "007", "Total"]
    assert written["prediction"][[0, 2]].tolist() == [-1, -1]
    assert (written["p_high"] == 0.5).tolist() == [True, False, True, False, False]
    assert "row 5 has only empty cells" in warnings
    assert tfdpsc("predict", data=run[0] / "train.csv", output_dir=run[0], keep_columns="no") == 2
