"""A program that uses what the manual shows keeps working."""

from tests.compatibility import surface
from tests.support import read

# Names without an underscore that the manual does not show. They may change.
UNDOCUMENTED = {"Privacy.of", "Forecast.family", "Forecast.engine", "Forecast.calibration_rows"}
# It shows these as a base class and as a type, and never their constructors.
NEVER_CALLED = {"components.Component", "components.ModelBlessing"}


def test_every_released_flag_keeps_its_type_and_default(each_release):
    """A flag's default is part of cache keys. One that may change is None, and set in its step."""
    now = surface.flags()
    for command, flags in read("surface.json")["flags"].items():
        assert {name: now[command].get(name) for name in flags} == flags, command


def test_every_released_python_name_takes_the_same_calls(each_release):
    now = surface.python_names()
    for name, then in read("surface.json")["python"].items():
        assert name in now or name in UNDOCUMENTED
        if name in UNDOCUMENTED | NEVER_CALLED:
            continue
        defaults = {p[0]: p[2] for p in now[name]}  # A required parameter may become optional.
        then = [[n, kind, defaults.get(n) if was == "required" else was] for n, kind, was in then]
        positional = [p for p in then if p[1] == "POSITIONAL_OR_KEYWORD"]
        assert now[name][: len(positional)] == positional, name
        assert [p for p in then if p not in now[name]] == [], name
        added = [p for p in now[name] if p not in then and not p[1].startswith("VAR_")]
        assert [p for p in added if p[2] == "required"] == [], name
