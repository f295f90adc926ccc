"""The manual's commands and Python blocks, as they are written."""

import ast
import os
import re
import runpy
import shlex
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from sklearn.datasets import load_digits

import tfdpsc
from tests.support import read, spends
from tfdpsc.launch.main import main

ROOT = Path(__file__).parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text(), re.M | re.S)


def shell(script):
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    env = {**os.environ, "PATH": path, "no_proxy": "127.0.0.1"}
    with subprocess.Popen(["sh", "-ec", script], env=env, **options) as process:
        try:
            printed, _ = process.communicate(timeout=200)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            raise
    assert process.returncode == 0, printed
    return printed


def follow(block):
    """Runs plain tfdpsc commands in this process, which saves importing TensorFlow for each."""
    printed = ""
    for index, part in enumerate(re.split(r"^tfdpsc (.*[^&\n])\n", block, flags=re.M)):
        if index % 2:
            status = 3 if part.endswith("# Exits with status 3.") else 0
            assert main(shlex.split(part, comments=True)) == status, part
        elif part.strip():
            printed += shell(part)
    return printed


@pytest.mark.slow
def test_the_table_serving_and_reviewing_guides(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    names = ("guides/table", "serving", "monitoring", "guides/reviewing", "guides/epsilon")
    pages = (f"docs/{name}.md" for name in names)
    story = (block.replace("8501", port) for page in pages for block in blocks(page, "sh"))
    printed = "".join(map(follow, story))
    assert re.search(r'"label": ?"yes"', printed)
    shown = capsys.readouterr().out
    assert "VERIFIED" in shown and "unknown values in 'ward' is" in shown
    summary = read("out/patients/summary.json")
    assert (summary["warnings"], summary["pushed_version"]) == ([], 2)
    assert summary["per_class"]["yes"]["sensitivity"] > 0.4
    assert list(summary["subgroups"]) == ["sex", "age"]
    assert spends("out/patients") == ["schema discovery", "training", "calibration"]
    assert len(Path("answers.csv").read_text().splitlines()) == 40_001
    follow(*blocks("docs/guides/updating.md", "sh"))
    assert "Version 3 less version 1" in capsys.readouterr().out
    assert read("out/patients/privacy.json")["privacy"]["ledger_epsilon"] <= 2


@pytest.mark.slow
def test_the_commands_for_images(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    digits = load_digits()
    for number, (pixels, digit) in enumerate(zip(digits.images, digits.target, strict=True)):
        folder = Path("new" if number < 20 else f"pictures/{digit}")
        folder.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray((pixels * 15).astype("uint8"))
        picture.resize((16, 16)).save(folder / f"{number}.png")
    follow(*blocks("docs/data.md", "sh"))
    summary = read("out/pictures/summary.json")
    assert summary["test"]["selective_accuracy"] > 0.8 and summary["pushed_version"] == 1
    assert len(re.findall(",(True|False),", capsys.readouterr().out)) == 20


@pytest.mark.slow
def test_the_readme(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for target in re.findall(r"`make (\w+)`", (ROOT / "README.md").read_text()):
        assert ".venv/bin/" in shell(f"make -n -C {shlex.quote(str(ROOT))} {target}")
    (block,) = blocks("README.md", "sh")
    install, commands = block.split("\n", 1)
    assert install.startswith("pip install . ")  # .ci/packages tests the installation.
    follow(commands)
    assert read("out/digits/privacy.json")["privacy"]["epsilon"] <= 3
    exec(blocks("README.md", "python")[0], {})
    assert Path("serving/1/saved_model.pb").is_file()


@pytest.mark.slow
def test_the_python_page_runs_and_uses_every_public_name(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    story, names = ast.parse("\n".join(blocks("docs/python.md", "python"))), {}
    exec(compile(story, "docs/python.md", "exec"), names)
    printed = capsys.readouterr().out
    assert "no threshold yet" in printed and "cannot be certified" in printed
    assert Path("serving/1/saved_model.pb").is_file()

    used = {ast.unparse(node) for node in ast.walk(story) if isinstance(node, ast.Attribute)}
    public = {
        f"{owner}.{name}"
        for owner in ("tfdpsc", "classifier", "committee", "answers")
        for name in dir(names[owner])
        if not name.startswith("_")
    }
    assert {f"tfdpsc.{name}" for name in tfdpsc.__all__} < public <= used, public - used


def test_the_flag_reference_is_current():
    render = runpy.run_path(str(ROOT / "docs/flags.py"))["render"]
    assert (ROOT / "docs/flags.md").read_text() == render()


def prose(page):
    return re.sub(r"^ *```.*?^ *```", "", page.read_text(), flags=re.M | re.S)


def anchors(page):
    """The names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each local link's file, and its anchor or ""."""
    found = re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", prose(page))
    return [((page.parent / path).resolve() if path else page, anchor) for path, anchor in found]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    assert [path for path, _ in links(page) if not path.exists()] == []
    assert [(path, name) for path, name in links(page) if name and name not in anchors(path)] == []


def test_the_readme_lists_every_page():
    listed = {path for path, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in ROOT.glob("docs/**/*.md")} <= listed
