"""`--help`, and what a command says of a missing flag."""

import importlib
import re
import shlex
import subprocess
import sys

import pytest

from tests.support import ROOT
from tfdpsc.launch.main import COMMANDS, main


def flags_in(shown):
    return set(re.findall(r"^  --(\w+) ", shown, re.M))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_fits_a_screen_and_leads_to_every_flag(name, capsys):
    def shown(argument):
        assert main([name, argument]) == 0
        return capsys.readouterr().out

    command, first = importlib.import_module(f"tfdpsc.launch.{name}").COMMAND, shown("--help")
    lines = first.splitlines()
    assert len(lines) <= 40 and max(map(len, lines)) <= 100
    every = {field.name for group in command.groups for field in group.fields()}
    topics = set(re.findall(r"^  (--help=\w+)", first, re.M)) - {"--help=all"}
    reached = flags_in(first).union(*(flags_in(shown(topic)) for topic in topics))
    assert every - {"dry_run"} <= reached and flags_in(shown("--help=all")) == every
    meanings = [text for group in command.groups for text in group.meanings().values()]
    assert [text for text in meanings if text.strip()[:8] in ("", "Default:")] == []
    program, verb, *example = shlex.split(lines[lines.index("Example:") + 1])
    assert (program, verb) == ("tfdpsc", name)
    assert {flag[2:].split("=")[0] for flag in example} <= flags_in(first)
    assert (ROOT / "launch" / f"{name}.py").exists()


def test_a_wrong_topic_and_a_missing_flag_name_the_cure(capsys):
    assert main(["run", "--help=privcy"]) == 2
    assert "one of data, model, privacy" in capsys.readouterr().err
    assert main(["predict", "--output_dir=out"]) == 2
    assert "--data is missing. Give it, as in `tfdpsc predict" in capsys.readouterr().err


def test_help_imports_no_tensorflow():
    script = (
        "import sys; from tfdpsc.launch.main import COMMANDS, main\n"
        "assert not any(main([name, '--help']) for name in COMMANDS)\n"
        "assert not {'tensorflow', 'keras'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", script], check=True, stdout=subprocess.DEVNULL)
