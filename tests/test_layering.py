"""Imports go one way, and the code that a wrong ε could come from is a closed list."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "tfdpsc"
TIERS = [
    {"errors", "files", "fingerprints", "runtime", "upgrade"},
    {"privacy"},
    {"data"},
    {"models"},
    {"training"},
    {"selection"},
    {"evaluation"},
    {"serving", "pate", "study"},
    {"components"},
    {"api"},
    {"launch", "sklearn", "tfx"},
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


def named(**folders):
    return [
        f"{folder.replace('__', '/')}/{name}"
        for folder, names in folders.items()
        for name in names.split()
    ]


# The accounting, and the mechanisms of every run.
CORE = named(
    privacy="events accounting ledger charge randomness sampling histograms",
    data="splits",
    training="loop batches optimizer features extraction isolation",
    training__clipping="gradients unit_loss chunks",
    selection="noisy_counts",
)
# What hands private records to those mechanisms, in every run.
CALLERS = named(
    components="example_gen budget_splitter trainer scorer calibrator artifacts cache run",
    data="noisy_schema quantiles",
    models="row_wise",
    selection="release",
)
# Trusted only by a run that uses the feature.
OPTIONAL = named(
    privacy="moments pate",
    training="adaptation trials strategy",
    pate="teachers",
    components="tuner pate public_data workers update",
    data="cohorts",
    selection="population",
)
TRUSTED = {*CORE, *CALLERS, *OPTIONAL}
# What trusted code may import besides, by prefix, and why no ε rests on it.
SUPPORT = {
    "plumbing": "errors files fingerprints upgrade privacy/tf_privacy models/keras_internals "
    "training/checkpoints models/stored "
    "training/devices runtime "
    "components/keys components/component components/inputs",
    "public values only": "privacy/settings privacy/budget "
    "training/settings training/task "
    "selection/settings "
    "data/schema components/settings "
    "models/settings models/build",
    "reads or encodes one record at a time": "data/source data/records data/cell data/storage "
    "data/read selection/selector selection/scores "
    "data/spelling models/input_spec models/layers/",
    "sees one unit at a time, and is clipped after": "models/network "
    "models/graph models/tf_internals "
    "training/clipping/engines selection/losses",
    "made from noisy releases alone": "pate/student selection/rules "
    "selection/choice selection/claims selection/recalibration "
    "components/gate components/publishing privacy/report",
    "sees released values alone": "training/released_means training/user_objects",
    "speaks to the owner only": "data/repeats "
    "data/overlap data/findings components/model_check "
    "components/rehearsal",
    "calls the others in their order": "components/workflow",
}
# Whoever calls one of these adds noise, or decides what it is added to.
SENSITIVE = {"laplace", "noisy", "frequent", "noisy_prefix_sums", "clip_and_sum", "begin"}
SENSITIVE |= {"noised", "snapped", "GaussianBudget", "Aggregator", "Charge"}
SOURCES = {
    path.relative_to(PACKAGE).with_suffix("").as_posix(): ast.parse(path.read_text())
    for folder in (PACKAGE, PACKAGE / "components", PACKAGE / "launch")
    for path in folder.rglob("*.py")
}


def modules_imported_by(name):
    for node in ast.walk(SOURCES[name]):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tfdpsc"):
            package = node.module.replace(".", "/").removeprefix("tfdpsc").lstrip("/")
            for alias in node.names:
                inner = f"{package}/{alias.name}".lstrip("/")
                yield inner if inner in SOURCES else package


def test_trusted_code_imports_only_what_is_listed():
    allowed = tuple(" ".join(SUPPORT.values()).split())
    strays = {
        (name, module)
        for name in TRUSTED
        for module in modules_imported_by(name)
        if module not in TRUSTED and not module.startswith(allowed)
    }
    assert strays == set()


def test_only_trusted_code_touches_noise_or_charges():
    def is_sensitive(call):
        name = getattr(call.func, "attr", getattr(call.func, "id", ""))
        return name in SENSITIVE or (
            name == "normal" and "randomness" in ast.unparse(call.func).lower()
        )

    touching = {
        name
        for name, tree in SOURCES.items()
        if any(is_sensitive(node) for node in ast.walk(tree) if isinstance(node, ast.Call))
    }
    assert "privacy/charge" in touching
    assert touching - TRUSTED == set()


def test_the_core_stays_small():
    assert sum(len((PACKAGE / f"{name}.py").read_text().splitlines()) for name in CORE) <= 3400


def test_the_manual_names_every_trusted_file():
    page = (PACKAGE.parent / "docs/privacy.md").read_text().split("## The code to read")[1]
    rows = [re.findall(r"`([^`]+)`", line) for line in page.splitlines() if line.startswith("|")]
    listed = {
        folder + name
        for row in rows
        for folder in [cell for cell in row if cell.endswith("/")] or [""]
        for name in row
    }
    assert listed & SOURCES.keys() == TRUSTED
