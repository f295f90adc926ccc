"""What the owner's report and the card show. Users' text stays text in every page."""

import base64
import re
from xml.etree import ElementTree

import numpy as np
import pytest

from tests.evaluation.samples import answering
from tfdpsc.data.schema import Column, Schema
from tfdpsc.evaluation import measurement, pages, performance, plots
from tfdpsc.evaluation.tables import TextTable
from tfdpsc.privacy.report import Privacy
from tfdpsc.selection.rules import Decision
from tfdpsc.study import report

NAME = '<script>"'
ESCAPED = "&lt;script&gt;&#34;"


def run_page(monkeypatch, classes, rows=60, **changes):
    monkeypatch.setattr(pages.report_text, "render_text", lambda stored: NAME)
    labels = np.arange(rows) % len(classes)
    prediction = np.select([np.arange(rows) < 4, np.arange(rows) < 8], [-1, 0], labels)
    outcomes = answering(labels, prediction, classes=classes)
    everybody = np.ones(rows, bool)
    promise = {"kind": "risk", "bound": 0.1, "sentence": NAME}
    checks = [promise | measurement.check_certificate(promise, outcomes, everybody, 0.01)]
    summary = {
        "privacy": vars(Privacy(False, None, None, 1e-5, "rdp", 0.0, 0.1, 10, None, 10.0, 1)),
        "unit": "person",
        "pushed_version": 3,
        "options": [],
        "training": {"learning_rate": 0.1, "schedule": "constant", "optimizer": "adam"},
        "classes": list(classes),
        "unmet": [NAME],
        "warnings": [f"First {NAME}"],
        "score": "sr",
        "threshold": 0.25,
        "selection": vars(Decision("sr", "sr", 0.25, None, 0.1, 0.95, 0.8, 0.9, 0.01, [promise])),
        "test": {**performance.overall(outcomes), "certificates": checks},
        "per_class": performance.per_class(outcomes),
        "subgroups": {NAME: {NAME: performance.of_rows(outcomes, everybody, 1)}},
    }
    summary["test"] |= changes.pop("test", {})
    scores = {"sr": (np.linspace(0.1, 1, rows), outcomes.is_right)} if rows else {}
    effect = {"name": NAME, "type": "category", "values": [NAME], "effects": [range(len(classes))]}
    effect |= {"strength": 0.0, "freedom": 1}
    sealed = {"files": {pages.CARD_PATH: ""}}
    points = performance.reliability(outcomes) if rows else []
    return pages.owners_report(summary | changes, scores, sealed, points, [effect] if rows else [])


def test_the_owners_report(monkeypatch):
    html = run_page(monkeypatch, ("items", NAME))
    assert "<script>" not in html and html.count("(the model is NOT PRIVATE)") == 2
    order = ["Private: do not", 'href="serving/3/assets.extra/card.html"', f"First {ESCAPED}"]
    order += ["What is promised", "Against always", "Subgroups", "each column", "told from noise"]
    assert [html.index(text) for text in order] == sorted(html.index(text) for text in order)
    assert "3.6% (95% interval 0.4% to 12.3%), counting each person once" in html
    text = " ".join(re.sub("<[^>]+>", " ", html).split())
    assert f"Rejected items 28 0 2 {ESCAPED} 2 26 2" in text
    assert "answered so 86.7% (69.3–96.2) 0.0%" in text and "right 93.3% (77.9–99.2) 50.0%" in text
    assert len(pictures_in(html)) == 3
    assert " AUC " not in text and "Area under the accuracy–coverage curve" in text


def test_options_costs_and_candidates_are_shown(monkeypatch):
    option = {"flags": "--target_risk=0.1", "coverage": 0.7, "referrals_per_1000": 300}
    option |= {"risk": 0.08, "class_errors": {"a": 0.02, NAME: 0.3}}
    stakes = {"costs": {"errors": [1, 10], "reject": 0.5}, "class_shares": {NAME: 0.03}}
    selection = vars(Decision("sr", "sr", 0.25, None, None, 0.95, 0.8, 0.9, 0.01, [], **stakes))
    costs = {"rule": 0.31, "answer_all": 0.62, "refer_all": 0.5, "one_answer": 0.9}
    test = {"costs": costs, "set_size": 1.25}
    html = run_page(monkeypatch, ("a", NAME), options=[option], selection=selection, test=test)
    text = " ".join(re.sub("<[^>]+>", " ", html).split())
    assert "<script>" not in html and "--target_risk=0.1 70.0% 300 8.0% 2.0% 30.0%" in text
    assert f"“a” 1, “{ESCAPED}” 10." in text and "declared class shares" in text
    assert "rule 0.31 Answer all 0.62" in text and "hold 1.25 classes" in text


def test_a_card_with_no_warning_says_so(monkeypatch):
    assert "No warnings" not in run_page(monkeypatch, ("a", "b"), unmet=[])
    assert "No warnings" in run_page(monkeypatch, ("a", "b"), unmet=[], warnings=[])


def test_many_classes_get_a_picture_and_their_commonest_mistakes(monkeypatch):
    html = run_page(monkeypatch, (NAME, *(f"c{n}" for n in range(1, 77))), rows=200)
    assert "<script>" not in html and "The confusion matrix, with a column for rejected" in html
    assert f"<td>c5</td><td>{ESCAPED}</td><td>1</td>" in html


def test_a_run_without_test_rows(monkeypatch):
    html = run_page(monkeypatch, ("a", "b"), rows=0)
    assert "The test split is empty." in html and "AUROC" not in html


def test_the_card_that_may_be_shared(tmp_path):
    promise = {"kind": "class_risk", "class": NAME, "subgroup": None, "bound": 0.1}
    figures = {"coverage": [0.8, 0.78, 0.82], "risk": [0.09, 0.07, 0.11]}
    stored = {
        "privacy": vars(Privacy(True, 1.0, 1.0, 1e-5, "rdp", 4.0, 0.1, 10, 1.0, 10.0, 1)),
        "unit": "record",
        "sampler": "poisson",
        "num_examples": 1200,
        "public": [NAME],
        "not_covered": [NAME],
        "selection": vars(Decision("sr", "sr", 0.25, None, None, 0.95, 0.8, 0.9, 0.01, [promise])),
    }
    gate = {"source": "test", "problems": [f"Poor {NAME}"], "pushed_anyway": True}
    gate |= {"figures": figures, "by_class": {NAME: [0.2, 0.1, 0.3]}}
    first = {"version": 1, "kind": "run", "num_units": 1200, "comparison": None}
    gain = {"against": 1, "gain": [0.02, -0.01, 0.05]}
    history = [first, {"version": None, "kind": "update", "num_units": 300, "comparison": gain}]
    age = Column(NAME, "age", "number", (20, 60, 140), None, 1, (0.5, 0.0, 0.0), ("missing",))
    ward = Column("ward", "ward", "category", categories=(NAME,), unfilled=("other",))
    (tmp_path / "assets.extra").mkdir()

    def text_of(**more):
        pages.write_card(stored | more, Schema("table", ("a", NAME), columns=(age, ward)), tmp_path)
        html = (tmp_path / pages.CARD_PATH).read_text()
        assert not re.search("<script|src=|href=|url\\(", html)
        return " ".join(re.sub("<[^>]+>", " ", html).split())

    text = text_of(gate=gate, history=history)
    for passage in (
        f"chose to serve it anyway. Poor {ESCAPED}",
        "gives a wrong answer at most 10% of the time",
        "Answers that are wrong 9.0% 7.0% to 11.0%",
        f"{ESCAPED} 20.0% 10.0% to 30.0%",
        f"From about 20 to 60 Ignored Used ward {ESCAPED} Used Rejected",
        "This one An update 300 +0.02 (-0.01 to +0.05) on version 1",
        "at most a factor of about 2.7",
    ):
        assert passage in text
    assert "anyway" not in text_of(gate=gate | {"problems": [], "pushed_anyway": False})
    assert "None were measured" in text_of() and "history" not in text_of()


def pictures_in(html):
    sources = re.findall(r'src="data:image/svg\+xml;base64,([^"]*)"', html)
    return [ElementTree.fromstring(base64.b64decode(source)) for source in sources]


def test_the_study_page(tmp_path):
    plot = plots.Plot(NAME, plots.Axis(NAME), plots.Axis(ticks={0: "\x1b<"})).add(0, 0, NAME)
    parts = [NAME, plot, TextTable([NAME], [[NAME]]), [{"epsilon": 3.0, "variant": f"={NAME}"}]]
    report.write([report.Section(NAME, parts, parts[-1])], tmp_path, NAME)
    html = (tmp_path / "study.html").read_text()
    assert "<script>" not in html and html.count(ESCAPED) == 7
    (picture,) = pictures_in(html)
    assert [*picture.itertext()].count(NAME) == 3
    assert ",3.0,\"'=<script>" in (tmp_path / "results.csv").read_text()


@pytest.mark.parametrize("odd", ["\uffff", "\udce9"], ids=["not_in_xml", "not_in_utf8"])
def test_no_name_breaks_a_plot(odd, tmp_path):
    plot = plots.Plot("", plots.Axis(), plots.Axis(ticks={0: f"caf{odd}"})).add(0, 0)
    report.write([report.Section(odd, [plot], [{"variant": odd}])], tmp_path, "")
    (picture,) = pictures_in((tmp_path / "study.html").read_text())
    assert "caf?" in picture.itertext()


def test_a_plot_places_its_points_and_leaves_gaps():
    plot = plots.Plot("", plots.Axis(), plots.Axis(limits=(0, 1)))
    plot.add([0, 5, 7, 10], [0, 0.5, None, 1]).add(5, [-np.inf, np.inf])
    x, y, (line, rule) = plot.layout(106, 212)
    assert line == "M3.0,206.0 53.0,106.0M103.0,6.0" and rule.count("53.0,") == 2
    assert [*x.ticks.values()] == ["0", "2", "4", "6", "8", "10"] and y.ticks[1] == "1"
