"""Shortens an error from Keras or from a user's code, to quote it in a message of ours."""

import re

# The stack with which TensorFlow opens an error in a graph: all that is indented or blank.
_STACK = re.compile(r"Graph execution error:.*?\(most recent call last\):(\n( .*?)?(?=\n))*", re.S)


def cause_of(error: BaseException) -> str:
    """Gives the error's first cause as one sentence, without Keras's colours and arguments."""
    while error.__cause__ or (error.__context__ and not error.__suppress_context__):
        error = error.__cause__ or error.__context__ or error
    text = _STACK.sub("", str(error)).replace("\x1b[1m", "").replace("\x1b[0m", "")
    for tail in ("Arguments received by", "Full object config", "config="):
        text = text.split(tail)[0]
    return f"{type(error).__name__}: {' '.join(text.split())[:300].rstrip('.')}."
