"""The two kinds of failure that a user can act on. Each message names the cause and the cure."""

import contextlib
import errno
import math
import numbers
import os
import re
from collections.abc import Collection, Iterator, Mapping

_NO_MEMORY = "Memory ran out. Free some, or use a smaller model or less data, and run this again."
_NO_SPACE = "The disk is full. Free some space and run this again."
_NO_HANDLES = "Too many files are open. Raise the limit with `ulimit -n` and run this again."
_SHORTAGES = {
    errno.ENOMEM: _NO_MEMORY,
    **dict.fromkeys((errno.ENOSPC, errno.EDQUOT, errno.EFBIG), _NO_SPACE),
    **dict.fromkeys((errno.EMFILE, errno.ENFILE), _NO_HANDLES),
}
_QUOTED = r"""(?<!\w)(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|`[^`]*`)"""
_FLAG = re.compile(_QUOTED + r"|(?<![^\s(])--(?P<flag>\w+)(?![-/\w]|\.\w)(?:=(?P<value>\S*\w))?")
_SUBJECT = re.compile(
    r"(?P<each>Each of )?(?P<first>\w+)(?: and (?P<second>\w+))?(?= (must|takes|names|each) )"
)
# The stack with which TensorFlow opens an error in a graph: all that is indented or blank.
_STACK = re.compile(r"Graph execution error:.*?\(most recent call last\):(\n( .*?)?(?=\n))*", re.S)
# Control characters but the newline, and those that turn the direction of writing.
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spells out what a terminal would obey. Whatever is printed, raised or logged goes through."""
    return _CONTROLS.sub(lambda control: repr(control[0])[1:-1], text)


def shortage_behind(error: BaseException | None) -> str | None:
    """Says what the machine ran out of, if that caused this error, however deep in its chain."""
    while error is not None:
        if isinstance(error, OSError) and error.errno in _SHORTAGES:
            return _SHORTAGES[error.errno]
        if type(error).__module__.startswith("tensorflow."):  # Its errors have no errno.
            for code, shortage in _SHORTAGES.items():
                if os.strerror(code) in str(error):
                    return shortage
        if isinstance(error, MemoryError) or type(error).__name__ == "ResourceExhaustedError":
            return _NO_MEMORY
        error = error.__cause__ if error.__suppress_context__ else error.__context__
    return None


def reraise_shortage(error: BaseException) -> None:
    """For a handler that carries on after any error: a shortage says nothing about the input."""
    if shortage_behind(error):
        raise error


class InputError(ValueError):
    """A setting or a file is wrong. Commands exit with status 2.

    One that was raised `from` a lack of memory or disk space names that instead, and commands exit
    with status 1. So no handler that catches broadly can blame a sound file.
    """

    def __str__(self) -> str:
        return shortage_behind(self.__cause__) or printable(super().__str__())


class UnmetError(RuntimeError):
    """A target, a blessing or a budget cannot be met. Commands exit with status 3."""

    def __str__(self) -> str:
        return printable(super().__str__())


def naming_arguments(message: str, arguments: Mapping[str, str]) -> str:
    """Rewords a message for Python: `--batch_norm=freeze` becomes `batch_norm="freeze"`.

    Args:
        message: With flags. What it quotes, which is the user's own text or a command, stays.
        arguments: The argument for each flag. Any other flag stays.
    """

    def reworded(found: re.Match[str]) -> str:
        name, value = arguments.get(found["flag"]), found["value"]
        if name is None:
            return found[0]
        if value is None:
            return f"`{name}`"
        items = [
            item if re.fullmatch(r"-?[\d.]+(e-?\d+)?", item) else f'"{item}"'
            for item in value.split(",")
        ]
        return f"{name}={items[0]}" if len(items) == 1 else f"{name}=[{', '.join(items)}]"

    return _FLAG.sub(reworded, message)


def naming_flags(message: str, flags: Collection[str]) -> str:
    """Rewords a message for a command. One that opens by naming settings then names their flags."""
    found = _SUBJECT.match(message)
    if not found or not {found["first"], found["second"] or found["first"]} <= set(flags):
        return message
    subject = " and ".join(f"--{name}" for name in found.group("first", "second") if name)
    return f"{found['each'] or ''}{subject}{message[found.end() :]}"


def require_positive(name: str, value: float) -> None:
    """Refuses anything but a finite number above zero."""
    if not (isinstance(value, numbers.Real) and 0 < value < math.inf):
        raise InputError(f"{name} must be a finite number above 0, but is {value!r}.")


def require_count(name: str, value: int, most: int = 10**12) -> None:
    """Refuses anything but a whole number from 1 to `most`."""
    if not (isinstance(value, numbers.Integral) and 1 <= value <= most):
        raise InputError(f"{name} must be a whole number from 1 to {most:,}, but is {value!r}.")


def require_fraction(name: str, value: float, *, zero: bool = False, one: bool = False) -> None:
    """Refuses anything outside (0, 1); `zero` and `one` admit those ends."""
    is_number = isinstance(value, numbers.Real)
    if not (is_number and (0 < value < 1 or (zero and value == 0) or (one and value == 1))):
        low, high = "at least 0" if zero else "above 0", "at most 1" if one else "below 1"
        raise InputError(f"{name} must be {low} and {high}, but is {value!r}.")


def require_choice(name: str, value: str, choices: Collection[str]) -> None:
    """Refuses anything but one of `choices`."""
    if value not in choices:
        raise InputError(f"{name} must be one of {', '.join(choices)}, but is {value!r}.")


def cause_of(error: BaseException) -> str:
    """Gives the error's first cause as one sentence, without Keras's colours and arguments."""
    while error.__cause__ or (error.__context__ and not error.__suppress_context__):
        error = error.__cause__ or error.__context__ or error
    text = _STACK.sub("", str(error)).replace("\x1b[1m", "").replace("\x1b[0m", "")
    for tail in ("Arguments received by", "Full object config", "config="):
        text = text.split(tail)[0]
    return f"{type(error).__name__}: {' '.join(text.split())[:300].rstrip('.')}."


@contextlib.contextmanager
def refusing(problem: str, cure: str) -> Iterator[None]:
    """Turns any failure of a user's code or file into an InputError: problem, cause and cure."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{problem} {cause_of(error)} {cure}") from error


@contextlib.contextmanager
def tolerating_errors() -> Iterator[None]:
    """Leaves a block at any error but a shortage, for a trial that a user's code may well fail."""
    try:
        yield
    except Exception as error:
        reraise_shortage(error)
