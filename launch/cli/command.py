"""What all commands share: flags from settings classes, `--help`, and exit statuses."""

import dataclasses
import errno
import functools
import inspect
import sys
import textwrap
import types
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Any

from absl import flags
from docstring_parser import google

from tfdpsc import runtime
from tfdpsc.errors import InputError, UnmetError

Options = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Group:
    """Flags made from a dataclass's fields, with help from its docstring's `Attributes`."""

    settings: Any
    only: Collection[str] | None = None
    without: Collection[str] = ()

    def fields(self) -> list[dataclasses.Field]:
        return [
            field
            for field in dataclasses.fields(self.settings)
            if (self.only is None or field.name in self.only) and field.name not in self.without
        ]

    def help_for(self, name: str) -> str:
        """Returns the field's entry under `Attributes`, on one line."""
        return _attributes_of(self.settings).get(name, "")

    def kind_of(self, name: str) -> Any:
        hint = typing.get_type_hints(self.settings)[name]
        is_optional = typing.get_origin(hint) in (typing.Union, types.UnionType)
        return typing.get_args(hint)[0] if is_optional else hint


@dataclasses.dataclass(frozen=True)
class Command:
    """A command. `act` gets the flags that were given, and no defaults."""

    name: str
    summary: str
    groups: Sequence[Group]
    act: Callable[[Options], None]

    def main(self, arguments: Sequence[str] | None = None) -> int:
        """Returns the exit status: 0 done, 2 bad input, 3 an unmet target or budget."""
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="replace")  # Not every terminal has an ε.
        with runtime.tensorflow_silenced():
            return self._status_of(sys.argv[1:] if arguments is None else arguments)

    def _status_of(self, arguments: Sequence[str]) -> int:
        try:
            if {"-h", "--help", "--helpshort", "--helpfull"} & set(arguments):
                print(self.help())
            else:
                self.act(self.parse(arguments))
        except InputError as error:
            return _fail(f"error: {error}", 2)
        except UnmetError as error:
            return _fail(f"not met: {error}", 3)
        except KeyboardInterrupt:
            return _fail("interrupted. The same command carries on from here.", 130)
        except ConnectionAbortedError as error:
            return _fail(f"error: {error}", 1)
        except BrokenPipeError:
            return 141
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                return _fail("error: The disk is full. Free some space and run this again.", 1)
            return _fail(f"error: {error}. Check the path and its permissions.", 2)
        return 0

    def parse(self, arguments: Sequence[str]) -> Options:
        values, kinds = flags.FlagValues(), {}
        for group in self.groups:
            for field in group.fields():
                kinds[field.name] = kind = group.kind_of(field.name)
                define = _DEFINERS.get(kind, flags.DEFINE_list)
                define(field.name, None, group.help_for(field.name), flag_values=values)
        try:
            _, *rest = values([self.name, *arguments])
        except flags.Error as error:
            raise InputError(
                f"{str(error).rstrip('.')}. `tfdpsc {self.name} --help` lists the flags."
            ) from None
        if rest:
            raise InputError(f"{rest[0]!r} is not a flag. Write flags as --name=value.")
        given = {name: values[name].value for name in kinds if values[name].present}
        return {name: _typed(name, value, kinds[name]) for name, value in given.items()}

    def help(self) -> str:
        lines = [f"usage: tfdpsc {self.name} [--flags] [--flagfile=FILE]", "", self.summary]
        for group in self.groups:
            lines += ["", (inspect.getdoc(group.settings) or "").splitlines()[0]]
            for field in group.fields():
                text = group.help_for(field.name) + default_note(field)
                lines.append(f"  --{field.name}")
                lines += textwrap.wrap(text, 92, initial_indent=" " * 6, subsequent_indent=" " * 6)
        return "\n".join(lines)


_DEFINERS: dict[Any, Callable[..., Any]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
}


@functools.cache
def _attributes_of(settings: type) -> dict[str, str]:
    entries = google.parse(inspect.getdoc(settings)).params
    return {entry.arg_name: " ".join((entry.description or "").split()) for entry in entries}


def default_note(field: dataclasses.Field) -> str:
    """Returns the sentence about a flag's default that ends its help, if it has one."""
    if field.default is True:
        return f" On by default; --no{field.name} turns it off."
    has_none = field.default in (dataclasses.MISSING, None, False, ())
    shown = ",".join(map(str, field.default)) if type(field.default) is tuple else field.default
    return "" if has_none else f" Default: {shown}."


def _typed(name: str, value: Any, kind: Any) -> Any:
    if kind in _DEFINERS:
        if value == "":
            raise InputError(f"--{name} is empty. Give it a value, or leave it out.")
        return value
    try:
        return tuple(map(typing.get_args(kind)[0], value))
    except ValueError:
        raise InputError(f"--{name} takes numbers with commas between, not {value}.") from None


def require(options: Options, name: str, meaning: str) -> Any:
    if name not in options:
        raise InputError(f"--{name} is missing. Give {meaning}.")
    return options[name]


def _fail(message: str, status: int) -> int:
    print(f"tfdpsc: {message}", file=sys.stderr)
    return status
