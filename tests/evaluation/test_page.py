"""What the model card shows. Users' text stays text in both pages."""

import re

import numpy as np

from tests.evaluation.samples import answering
from tfdpsc.evaluation import measurement, performance, plots, run_report
from tfdpsc.privacy.report import Privacy
from tfdpsc.selection.rules import Decision
from tfdpsc.study import report

NAME = '<script>"'
ESCAPED = "&lt;script&gt;&#34;"


def run_page(monkeypatch, classes, rows=60, **changes):
    monkeypatch.setattr(run_report, "render_text", lambda stored: NAME)
    labels = np.arange(rows) % len(classes)
    prediction = np.select([np.arange(rows) < 4, np.arange(rows) < 8], [-1, 0], labels)
    outcomes = answering(labels, prediction, classes=classes)
    everybody = np.ones(rows, bool)
    promise = {"kind": "risk", "bound": 0.1, "sentence": NAME}
    checks = measurement.check_certificates([promise], [everybody], outcomes, 0.01)
    summary = {
        "privacy": vars(Privacy(False, None, None, 1e-5, "rdp", 0.0, 0.1, 10, None, 10.0, 1)),
        "unit": "person",
        "classes": list(classes),
        "unmet": [NAME],
        "warnings": [f"First {NAME}"],
        "score": "sr",
        "threshold": 0.25,
        "selection": vars(Decision("sr", "sr", 0.25, None, 0.1, 0.95, 0.8, 0.9, 0.01, [promise])),
        "test": {**performance.overall(outcomes), "certificates": checks},
        "per_class": performance.per_class(outcomes),
        "subgroups": {NAME: performance.per_subgroup(outcomes, {NAME: everybody})},
    }
    scores = {"sr": (np.linspace(0.1, 1, rows), outcomes.is_right)} if rows else {}
    effect = {"name": NAME, "type": "category", "values": [NAME], "effects": [range(len(classes))]}
    points = performance.reliability(outcomes) if rows else []
    return run_report.render(summary | changes, scores, {}, points, [effect] if rows else [])


def test_the_model_card(monkeypatch):
    html = run_page(monkeypatch, ("items", NAME))
    assert "<script>" not in html and html.count("Model card (NOT PRIVATE)") == 2
    order = [f"First {ESCAPED}", "What is promised", "Against always", "Subgroups", "each column"]
    assert [html.index(text) for text in order] == sorted(html.index(text) for text in order)
    assert "3.6% (95% interval 0.4% to 12.3%), counting each person once" in html
    text = " ".join(re.sub("<[^>]+>", " ", html).split())
    assert f"Rejected items 28 0 2 {ESCAPED} 2 26 2" in text
    assert "answered so 86.7% (69.3–96.2) 0.0%" in text and "right 93.3% (77.9–99.2) 50.0%" in text
    assert " AUC " not in text and "Area under the accuracy–coverage curve" in text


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


def test_the_study_page(tmp_path):
    section = report.Section(NAME)
    section.add_paragraph(NAME)
    section.add_figure(plots.panels([""])[0], NAME)
    section.add_table([NAME], [[NAME]], NAME)
    report.write([section], tmp_path, NAME)
    html = (tmp_path / "study.html").read_text()
    assert "<script>" not in html and html.count(ESCAPED) == 7
