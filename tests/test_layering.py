"""Imports go one way."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "tfdpsc"
TIERS = [
    {"errors", "files", "fingerprints", "runtime"},
    {"privacy"},
    {"data"},
    {"models", "evaluation"},
    {"training"},
    {"selection"},
    {"serving", "pate", "study"},
    {"components"},
    {"launch", "classifier"},
    {"teacher_ensemble"},
]
RANK = {name: rank for rank, tier in enumerate(TIERS) for name in tier}


def imports(part):
    paths = [*(PACKAGE / part).rglob("*.py"), *PACKAGE.glob(f"{part}.py")]
    for node in (node for path in paths for node in ast.walk(ast.parse(path.read_text()))):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}".split(".") for alias in node.names)


def test_every_part_has_a_tier():
    parts = {path.stem for path in PACKAGE.iterdir() if path.is_dir() or path.suffix == ".py"}
    assert {part for part in parts if not part.startswith("__")} <= RANK.keys()


@pytest.mark.parametrize("part", sorted(RANK))
def test_a_part_imports_only_lower_tiers(part):
    used = {name[1] for name in imports(part) if name[0] == "tfdpsc" and len(name) > 1}
    allowed = {other for other in RANK if RANK[other] < max(RANK[part], 1)} | {part}
    assert used <= allowed


@pytest.mark.parametrize("part", ["privacy", "evaluation"])
def test_no_tensorflow(part):
    assert not {name[0] for name in imports(part)} & {"tensorflow", "keras"}


def test_only_launch_knows_flags():
    assert [part for part in RANK if any(name[0] == "absl" for name in imports(part))] == ["launch"]
