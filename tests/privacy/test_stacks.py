"""ε and its verification are the same with and without tensorflow-privacy."""

import numpy as np
import pytest
from dp_accounting.rdp import rdp_privacy_accountant

from tests.privacy.test_verification import forge, released, shipped  # noqa: F401
from tests.support import read, tfdpsc
from tfdpsc.privacy import accounting, report, tf_privacy
from tfdpsc.privacy.events import BestOf, Gaussian

pytestmark = pytest.mark.unchecked

# ruff: noqa: F811 (the fixtures)


@pytest.fixture
def uninstall(monkeypatch):
    def hide():
        monkeypatch.setattr(tf_privacy, "is_installed", lambda: False)
        monkeypatch.setattr(tf_privacy, "load", None)
        accounting._epsilon.cache_clear()

    yield hide
    accounting._epsilon.cache_clear()


# From tensorflow-privacy 0.9.0 and dp-accounting 0.4.3: rdp, pld, moments, and the best of ten.
@pytest.mark.parametrize(
    ("event", "expected"),
    [
        (Gaussian(0.6, 0.2, 100), [42.8775, 38.7929, 44.5307, 53.3504]),
        (Gaussian(0.7, 0.01, 120), [3.27152, 2.46126, 3.93279, 5.06679]),
        (Gaussian(8.0, 0.2, 150), [1.29052, 1.17988, 1.55113, 2.24157]),
        (Gaussian(1.0, 0.9, 10), [17.7188, 16.5262, 18.8404, 23.1843]),
        (Gaussian(0.4, 0.004, 3000), [25.896, 22.2933, 27.2167, 32.7427]),
    ],
)
def test_epsilon_is_the_same_without_it(uninstall, event, expected):
    uninstall()
    found = [accounting.epsilon_of([event], 1e-5, name) for name in ("rdp", "pld", "moments")]
    found.append(accounting.epsilon_of([BestOf((event,), 10)], 1e-5))
    assert found == pytest.approx(expected, rel=2e-5)


def test_the_integral_is_the_exact_sum_at_whole_orders():
    generator = np.random.default_rng(0)
    for _ in range(300):
        q, sigma = 10 ** generator.uniform(-5, -0.001), 10 ** generator.uniform(-3, 3)
        order = int(generator.integers(2, 12))
        exact = rdp_privacy_accountant._compute_log_a_int(q, sigma, order) / (order - 1)
        found = accounting.sampled_gaussian_divergence(q, sigma, order)
        assert found == pytest.approx(exact, rel=1e-9, abs=1e-14)


def test_the_integral_is_the_series_of_tensorflow_privacy():
    generator = np.random.default_rng(1)
    for _ in range(60):
        q, sigma = 10 ** generator.uniform(-4, -0.1), 10 ** generator.uniform(-1.5, 1)
        order = generator.uniform(1.1, 11)
        series = rdp_privacy_accountant._compute_log_a_frac(q, sigma, order) / (order - 1)
        found = accounting.sampled_gaussian_divergence(q, sigma, order)
        assert found == pytest.approx(series, rel=1e-7, abs=1e-10)


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("name", ["arrays", "people", "ensemble", "tuned"])
def test_a_report_verifies_without_it(shipped, uninstall, name, version):
    folder = shipped(name, version)
    uninstall()
    assert tfdpsc("verify", model_dir=folder) == 0
    forge(
        folder,
        lambda stored: stored["privacy"].update(epsilon=stored["privacy"]["epsilon"] * 0.999),
    )
    assert tfdpsc("verify", model_dir=folder) == 3


def test_a_statement_is_checked_as_far_as_it_can_be(shipped, uninstall, capsys):
    folder, key = shipped("arrays", 1), "tensorflow_privacy_statement"
    uninstall()
    assert tfdpsc("verify", model_dir=folder) == 0
    assert "the words of tensorflow-privacy's statement" in capsys.readouterr().out
    forge(folder, lambda stored: stored.update({key: stored[key].replace("  2.", "  1.")}))
    assert tfdpsc("verify", model_dir=folder) == 3
    assert "understates" in capsys.readouterr().err


def test_a_report_made_without_it_says_so_and_verifies_anywhere(shipped, uninstall, monkeypatch):
    is_installed, load = tf_privacy.is_installed, tf_privacy.load
    uninstall()
    folder = shipped("arrays")
    monkeypatch.setattr(tf_privacy, "is_installed", is_installed)
    monkeypatch.setattr(tf_privacy, "load", load)
    used = read(folder / report.REPORT_PATH)["libraries"]
    assert used == {"optimizer": "tensorflow-privacy", "accounting": "dp-accounting"}
    assert tfdpsc("verify", model_dir=folder) == 0
    forge(folder, lambda stored: stored.update(tensorflow_privacy_statement="ε is 0."))
    assert tfdpsc("verify", model_dir=folder) == 3
