"""What all commands share: flags from settings classes, `--help`, and exit statuses."""

import contextlib
import dataclasses
import functools
import inspect
import logging
import sys
import textwrap
import types
import typing
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from absl import flags
from docstring_parser import google

from tfdpsc import runtime
from tfdpsc.errors import InputError, UnmetError, naming_flags, shortage_behind

Options = dict[str, Any]
_WITHOUT_KERAS = ("budget", "plan", "schema", "verify")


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
        """Returns the exit status: 0 done, 1 the machine failed, 2 bad input, 3 something unmet."""
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="replace")  # Not every terminal has an ε.
        with runtime.tensorflow_silenced(), _log_shown():
            return self._status_of(sys.argv[1:] if arguments is None else arguments)

    def _status_of(self, arguments: Sequence[str]) -> int:
        try:
            if {"-h", "--help", "--helpshort", "--helpfull"} & set(arguments):
                print(self.help())
                return 0
            if self.name not in _WITHOUT_KERAS:
                runtime.require_tensorflow_backend()
            self.act(self.parse(arguments))
        except KeyboardInterrupt:
            return _fail("interrupted. The same command carries on from here.", 130)
        except BrokenPipeError:
            return 141
        except Exception as error:
            names = [field.name for group in self.groups for field in group.fields()]
            if (failure := _explained(error, names)) is None:
                raise
            return _fail(*failure)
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


def _explained(error: Exception, flag_names: Collection[str]) -> tuple[str, int] | None:
    """Returns the message and the exit status for any failure but a bug."""
    if shortage := shortage_behind(error):
        return f"error: {shortage}", 1
    match error:
        case InputError():
            return f"error: {naming_flags(str(error), flag_names)}", 2
        case UnmetError():
            return f"not met: {error}", 3
        case ConnectionAbortedError():
            return f"error: {error}", 1
        case PermissionError():
            return f"error: {error}. Check the path and its permissions.", 2
        case OSError():
            return f"error: {error}. Check the path and its disk.", 2
    return None


class _ToTerminal(logging.Handler):
    """Looks the streams up at each record, since a progress bar replaces them."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            print(f"warning: {self.format(record)}", file=sys.stderr)
        elif record.name.startswith("tfdpsc"):
            print(self.format(record))


@contextlib.contextmanager
def _log_shown() -> Iterator[None]:
    """Shows the package's information too, and marks its warnings as such."""
    logger, handler = logging.getLogger("tfdpsc"), _ToTerminal()
    level = logger.level
    logger.setLevel(logging.INFO)
    logging.root.addHandler(handler)  # With none there, absl would add a second.
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        logger.setLevel(level)


def _fail(message: str, status: int) -> int:
    print(f"tfdpsc: {message}", file=sys.stderr)
    return status
