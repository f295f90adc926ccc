"""A version from before the card and the reasons still gets its report, and gains both for free."""

from pathlib import Path

import pytest

from tests.support import spends, tfdpsc


@pytest.mark.slow
@pytest.mark.parametrize("name", ["table"])
def test_an_old_version_gains_reasons_by_an_export(frozen_run, name, capsys):
    before, flags = spends(name), {"output_dir": name}
    assert tfdpsc("evaluate", **flags, ledger="grant.json") == 0
    assert "href=" not in Path(name, "report.html").read_text()
    assert tfdpsc("predict", **flags, data=frozen_run.new_inputs, explain=True) == 2
    assert "`tfdpsc export` pushes the same model" in capsys.readouterr().err
    assert tfdpsc("export", **flags, ledger="grant.json") == 0
    assert "serving/2/assets.extra/card.html" in Path(name, "report.html").read_text()
    assert tfdpsc("predict", **flags, data=frozen_run.new_inputs, explain=True) == 0
    assert "(+" in capsys.readouterr().out and spends(name) == before
