"""Users' text stays text in both pages."""

import numpy as np

from tfdpsc.evaluation import metrics, run_report
from tfdpsc.privacy.reporting.report import Privacy
from tfdpsc.study import report

NAME = '<script>"'
ESCAPED = "&lt;script&gt;&#34;"


def run_page(monkeypatch, results):
    monkeypatch.setattr(run_report, "render_text", lambda stored: NAME)
    accepted, is_right = np.array([True, True, False]), np.array([True, False, False])
    summary = {
        "privacy": vars(Privacy(False, None, None, 1e-5, "rdp", 0.0, 0.1, 10, None, 10.0, 1)),
        "unmet": [NAME],
        "score": "sr",
        "threshold": 0.25,
        "test": metrics.at_threshold(accepted, is_right),
        "per_class": metrics.by_class([NAME, "items"], np.zeros(3, int), accepted, is_right),
    }
    scores = {name: (np.array([0.1, 0.2, 0.3]), is_right) for name in results}
    return run_report.render(summary, scores, {})


def test_the_run_report(monkeypatch):
    html = run_page(monkeypatch, ["sr"])
    assert "<script>" not in html and html.count(ESCAPED) == 3
    assert "<td>sr</td><td>0.25</td><td>0.3333</td><td>0.6667</td><td>0.5000</td>" in html
    assert "<td>items</td><td>0</td><td>–</td>" in html
    assert html.count("tfdpsc report (NOT PRIVATE)") == 2


def test_a_run_without_test_rows(monkeypatch):
    html = run_page(monkeypatch, [])
    assert "The test split is empty." in html and "<table>" not in html


def test_the_study_page(tmp_path):
    section = report.Section(NAME)
    section.add_paragraph(NAME)
    section.add_figure(report.panels([""])[0], NAME)
    section.add_table([NAME], [[NAME]], NAME)
    report.write([section], tmp_path, NAME)
    html = (tmp_path / "study.html").read_text()
    assert "<script>" not in html and html.count(ESCAPED) == 7
