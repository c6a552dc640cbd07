"""Tells an error of torchmask's own from one of torch's or of the traced program.

Code that torch calls while it traces runs under `errors_as_faults`, and calls the function that it
wraps through `call_wrapped`. Whatever else goes wrong in there is a `Fault`.
"""

import contextlib
import textwrap
import traceback
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

_LONGEST_SUMMARY = 140


class FallbackWarning(RuntimeWarning):
    """torchmask has left some of its work to PyTorch. Results are the same, but may come slower."""

    __module__ = "torchmask"


class RaisedFallbackWarning(FallbackWarning, AssertionError):
    """Under a filter that makes it an error. Dynamo would wrap any other type in one of its own."""


class StaticRefusal(RuntimeError):
    """`static=True` or `export` cannot keep its promise for some code."""


class Signal(Exception):
    """An exception that torchmask raises on purpose, and catches further out."""


class Fault(BaseException):
    """Not an Exception, which torch would log, or hand to the traced program's `except`."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def call_wrapped(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def is_fault(error: Exception) -> bool:
    """For an error that has been caught in torchmask's code."""
    no_count = torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode
    if isinstance(
        error, (Signal, FallbackWarning, no_count, torch._dynamo.exc.TorchDynamoException)
    ):
        return False
    calls = traceback.walk_tb(error.__traceback__)
    return all(frame.f_code is not call_wrapped.__code__ for frame, _ in calls)


@contextlib.contextmanager
def errors_as_faults() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if is_fault(error):
            raise Fault(error) from error
        raise


def summary_of(error: BaseException) -> str:
    first_line = f"{type(error).__name__}: {error}".partition("\n")[0]
    return textwrap.shorten(first_line, _LONGEST_SUMMARY, placeholder=" [...]")


def warn_while_tracing(message: str, file: str, line: int) -> None:
    try:
        warnings.warn_explicit(message, FallbackWarning, file, line)
    except FallbackWarning:
        raise RaisedFallbackWarning(message) from None
