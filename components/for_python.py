"""Words errors and warnings for a Python caller, and hides TensorFlow's chatter meanwhile."""

import contextvars
import dataclasses
import functools
import logging
from collections.abc import Callable, Mapping
from typing import ParamSpec, TypeVar

from tfdpsc.components.settings import Settings
from tfdpsc.data.source import Source
from tfdpsc.errors import InputError, UnmetError, naming_arguments, printable
from tfdpsc.privacy.settings import SearchSpace, Voting

_P = ParamSpec("_P")
_T = TypeVar("_T")
_GROUPS = (*Settings.groups().values(), Source, Voting, SearchSpace)
# The argument for each flag that has one: in a launch script, and in `fit` and its like.
SAME_NAMES = {field.name: field.name for group in _GROUPS for field in dataclasses.fields(group)}
SAME_NAMES |= {"output_dir": "output_dir", "dry_run": "dry_run"}
ARGUMENTS = SAME_NAMES | {"data": "x", "label": "y", "group_column": "groups"}
_NAMES = contextvars.ContextVar[Mapping[str, str] | None]("names", default=None)


def for_python(
    function: Callable[_P, _T], names: Mapping[str, str] = ARGUMENTS
) -> Callable[_P, _T]:
    """Marks a public function. What it raises or logs then has these `names`, and not flags."""

    @functools.wraps(function)
    def called(*arguments: _P.args, **options: _P.kwargs) -> _T:
        token = _NAMES.set(names)
        try:
            return function(*arguments, **options)
        except (InputError, UnmetError) as error:
            error.args = tuple(naming_arguments(str(text), names) for text in error.args)
            raise
        finally:
            _NAMES.reset(token)

    return called


class _Rewording(logging.Handler):
    """Changes a record on its way to the caller's handlers. A filter would miss child loggers."""

    def emit(self, record: logging.LogRecord) -> None:
        record.msg = printable(naming_arguments(record.getMessage(), _NAMES.get() or {}))
        record.args = None
        # Being a handler, this one keeps `logging` from falling back on standard error.
        is_alone = _PACKAGE.handlers == [self] and not logging.root.handlers
        if is_alone and logging.lastResort and record.levelno >= logging.lastResort.level:
            logging.lastResort.handle(record)


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """Each model gets functions of its own, which TensorFlow mistakes for one that retraces."""
    is_chatter = record.levelno < logging.WARNING or "tf.function retracing" in record.getMessage()
    return not (_NAMES.get() and is_chatter)


_PACKAGE = logging.getLogger("tfdpsc")
_PACKAGE.addHandler(_Rewording())
logging.getLogger("tensorflow").addFilter(_is_worth_showing)
