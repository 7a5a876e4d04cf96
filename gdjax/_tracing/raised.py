"""Errors that a run's own code raises inside compiled code, such as a solver that gives up."""

import contextlib
import re
from collections.abc import Iterator

import jax

_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception)\w*: .*", re.MULTILINE)


class RunError(RuntimeError):
    """One of a tile's runs raised an error, and XLA dropped the results of all."""


@contextlib.contextmanager
def catching_run_errors() -> Iterator[None]:
    try:
        yield
    except (jax.errors.JaxRuntimeError, ValueError) as error:
        # Compiled code can raise only through a callback. XLA passes on its traceback as text.
        if "callback" not in (text := str(error)).lower():
            raise
        unindented = [line for line in text.splitlines()[1:] if line[:1].strip()]
        raise RunError([text, *unindented[:1], *_EXCEPTION.findall(text)][-1][:400]) from error
