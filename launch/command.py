"""A command: its flags, which are the fields of settings classes, its help and its exit status."""

import contextlib
import dataclasses
import inspect
import logging
import re
import sys
import textwrap
import typing
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any

from absl import flags
from docstring_parser import google

from tfdpsc import runtime
from tfdpsc.components.settings import Settings
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError, naming_flags, require_choice, shortage_behind
from tfdpsc.launch.terminal import WIDTH, flag_text, say
from tfdpsc.training.devices import Distribution

# What `--help=TOPIC` shows: a line about it, and the names of its settings classes.
TOPICS = {
    "search": ("The values to try", "SearchSpace"),
    "teachers": ("The teachers and their vote", "Voting"),
    "study": ("The grid, and the side experiments", "Study"),
    "data": ("How the data is read and split", "Source", "Fractions", "HeldOut", "PublicData"),
    "model": ("Built-in, imported and pretrained models", "ModelChoice"),
    "privacy": ("The budget, the noise and the steps", "PrivacySettings", "Allowance"),
    "training": ("The optimizer, class weights and the loss", "TrainingSettings", "LossSettings"),
    "selection": ("The score by which inputs are rejected", "MethodChoice", "ScoreSettings"),
    "target": ("What to certify, to require and to report", "Target", "Limits", "Reporting"),
    "devices": ("Where to train", "Distribution"),
}


@dataclasses.dataclass(frozen=True)
class Group:
    """Flags made from a dataclass's fields, with help from its docstring's `Attributes`."""

    settings: Any
    only: Collection[str] | None = None
    without: Collection[str] = ()

    @property
    def title(self) -> str:
        return (inspect.getdoc(self.settings) or "").splitlines()[0]

    def fields(self) -> list[dataclasses.Field]:
        kept = (f for f in dataclasses.fields(self.settings) if f.name not in self.without)
        return [field for field in kept if self.only is None or field.name in self.only]

    def kind_of(self, name: str) -> Any:
        hint = self.settings.__dataclass_fields__[name].type
        return typing.get_args(hint)[0] if type(None) in typing.get_args(hint) else hint

    def meanings(self) -> dict[str, str]:
        """Returns each flag's help on one line, with its default."""
        entries = google.parse(inspect.getdoc(self.settings)).params
        texts = {entry.arg_name: " ".join((entry.description or "").split()) for entry in entries}
        for field in self.fields():
            if field.default is True:
                texts[field.name] += f" On by default; --no{field.name} turns it off."
            elif field.default not in (dataclasses.MISSING, None, False, ()):
                texts[field.name] += f" Default: {flag_text(field.default)}."
        return {field.name: texts[field.name] for field in self.fields()}


@dataclasses.dataclass(frozen=True)
class Output:
    """The run.

    Attributes:
        output_dir: The folder for the model, its reports and its ledger.
        dry_run: Show the noise, the steps, the time and any problem, and spend nothing.
    """

    output_dir: str
    dry_run: bool = False


FOLDER = Group(Output, only=("output_dir",))
DEVICE = Group(Distribution, only=("device",))  # For the commands that train on a single one.
ON_ONE_DEVICE = (Source, *(kind for kind in Settings.groups().values() if kind is not Distribution))

# The flags of a first run.
DATA_FLAGS = ("output_dir", "data", "label", "drop_columns", "group_column", "model", "epsilon")
TARGET_FLAGS = ("target_coverage", "target_risk", "target_class_risk")

Options = dict[str, Any]
_WITHOUT_KERAS = ("budget", "plan", "schema", "verify")
_HELP = re.compile(r"-h|--help(short|full)?|--help=(?P<topic>.*)")
_HELP_INDENT = 26
_DEFINERS: dict[Any, Callable[..., Any]] = {
    str: flags.DEFINE_string,
    int: flags.DEFINE_integer,
    float: flags.DEFINE_float,
    bool: flags.DEFINE_boolean,
}
# The exit status and the message for each failure that is no bug. The first that fits is taken.
_FAILURES = {
    KeyboardInterrupt: (130, "interrupted. The same command carries on from here."),
    InputError: (2, "error: {}"),
    UnmetError: (3, "not met: {}"),
    ConnectionAbortedError: (1, "error: {}"),
    PermissionError: (2, "error: {}. Check the path and its permissions."),
    OSError: (2, "error: {}. Check the path and its disk."),
}


@dataclasses.dataclass(frozen=True)
class Command:
    """A command.

    Attributes:
        name: What follows `tfdpsc`.
        about: Its script's docstring: what it does, and then an example.
        groups: Its flags. Those of the first group that have no default are required.
        act: Gets the first group's settings, and those of the other flags that were given.
        first_flags: What `--help` shows, if all would not fit on a screen.
    """

    name: str
    about: str
    groups: Sequence[Group]
    act: Callable[[Any, Options], None]
    first_flags: Sequence[str] = ()

    def main(self, arguments: Sequence[str] | None = None) -> int:
        """Returns the exit status: 0 done, 1 the machine failed, 2 bad input, 3 something unmet."""
        if hasattr(sys.stdout, "reconfigure"):
            sys.stdout.reconfigure(errors="replace")  # Not every terminal has an ε.
        runtime.collect_garbage_rarely()
        with runtime.tensorflow_silenced(), _log_shown():
            try:
                self._perform(sys.argv[1:] if arguments is None else arguments)
            except BrokenPipeError:
                return 141
            except (Exception, KeyboardInterrupt) as error:
                failures = [v for kind, v in _FAILURES.items() if isinstance(error, kind)]
                if shortage := shortage_behind(error):
                    failures.insert(0, (1, f"error: {shortage}"))
                if not failures:
                    raise
                (status, message), cause = failures[0], naming_flags(str(error), self._kinds())
                say(f"tfdpsc: {message.format(cause)}", sys.stderr)
                return status
        return 0

    def _kinds(self) -> dict[str, Any]:
        return {f.name: group.kind_of(f.name) for group in self.groups for f in group.fields()}

    def _perform(self, arguments: Sequence[str]) -> None:
        if request := next(filter(None, map(_HELP.fullmatch, arguments)), None):
            say(self.help("all" if request[0] == "--helpfull" else request["topic"]))
            return
        if self.name not in _WITHOUT_KERAS:
            runtime.require_tensorflow_backend()
        options, first = self._parse(arguments), self.groups[0]
        for field in first.fields():
            if field.name not in options and field.default is dataclasses.MISSING:
                example = self.about.splitlines()[-1].strip()
                raise InputError(f"--{field.name} is missing. Give it, as in `{example}`.")
        own = {f.name: options.pop(f.name) for f in first.fields() if f.name in options}
        self.act(first.settings(**own), options)

    def _parse(self, arguments: Sequence[str]) -> Options:
        values, kinds = flags.FlagValues(), self._kinds()
        for name, kind in kinds.items():
            _DEFINERS.get(kind, flags.DEFINE_list)(name, None, "", flag_values=values)
        try:
            for word in values([self.name, *arguments])[1:]:
                raise flags.Error(f"{word!r} is not a flag. Write flags as --name=value")
        except flags.Error as error:
            cure = f"`tfdpsc {self.name} --help=all` lists the flags."
            raise InputError(f"{str(error).rstrip('.')}. {cure}") from None
        return {n: _typed(n, values[n].value, kinds[n]) for n in kinds if values[n].present}

    def help(self, topic: str | None = None) -> str:
        """Returns the flags of a topic, or `all`, or with none those of a first run."""
        usage = f"usage: tfdpsc {self.name} [--flags] [--flagfile=FILE]\n\n{self.about.strip()}"
        topics = {
            name: groups
            for name, (_, *kinds) in TOPICS.items()
            if (groups := [group for group in self.groups if group.settings.__name__ in kinds])
        }
        if topic is None and self.first_flags:
            meanings = {k: v for group in self.groups for k, v in group.meanings().items()}
            first = _columns({name: meanings[name] for name in self.first_flags})
            more = {f"help={name}": TOPICS[name][0] for name in topics} | {"help=all": "Every flag"}
            return f"{usage}\n\n{first}\n\nMore flags:\n{_columns(more)}"
        require_choice("--help", topic or "all", [*topics, "all"])
        shown = topics.get(topic or "all", self.groups)
        return "\n\n".join([usage, *(f"{g.title}\n{_columns(g.meanings())}" for g in shown)])


def stage_command(name: str, about: str, first_flags: Sequence[str]) -> Command:
    """Returns `run`, `train`, `evaluate` or `export`, which take the same flags."""

    def act(output: Output, options: Options) -> None:
        from tfdpsc.launch import stages

        stages.perform(name, output, options)

    groups = [Group(kind) for kind in (Output, *ON_ONE_DEVICE, Distribution)]
    return Command(name, about, groups, act, first_flags)


def _columns(meanings: Mapping[str, str]) -> str:
    indent = " " * _HELP_INDENT
    return "\n".join(
        textwrap.fill(f"  --{name} ".ljust(_HELP_INDENT) + text, WIDTH, subsequent_indent=indent)
        for name, text in meanings.items()
    )


def _typed(name: str, value: Any, kind: Any) -> Any:
    if value == "":
        raise InputError(f"--{name} is empty. Give it a value, or leave it out.")
    try:
        return value if kind in _DEFINERS else tuple(map(typing.get_args(kind)[0], value))
    except ValueError:
        raise InputError(f"--{name} takes numbers with commas between, not {value}.") from None


class _TerminalHandler(logging.Handler):
    """A handler that shows the package's information too, and marks warnings as such."""

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING:
            say(f"warning: {self.format(record)}", sys.stderr)
        elif record.name.startswith("tfdpsc"):
            say(self.format(record))


@contextlib.contextmanager
def _log_shown() -> Iterator[None]:
    logger, handler = logging.getLogger("tfdpsc"), _TerminalHandler()
    level = logger.level
    logger.setLevel(logging.INFO)
    logging.root.addHandler(handler)  # With none there, absl would add a second.
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        logger.setLevel(level)
