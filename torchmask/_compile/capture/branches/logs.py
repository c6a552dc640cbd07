"""Warnings and log messages, at which dynamo would break the graph."""

import functools
import logging
import warnings
from collections.abc import Callable
from traceback import FrameSummary
from typing import Any

from torchmask._compat.dynamo import variables
from torchmask._compat.dynamo.variables import UNKNOWN, Variable
from torchmask._compile.report.findings import Entry, entry_at

_LEVELS = ("debug", "info", "warning", "warn", "error", "exception", "critical", "fatal", "log")
_FUNCTIONS = [warnings.warn, *(getattr(logging, each, None) for each in _LEVELS)]


def issuer_of(function: Variable) -> Callable[..., None] | None:
    """Libraries add methods such as `warning_once` to their loggers."""
    method = variables.logger_method_of(function)
    if method is not None and method.__name__.partition("_")[0] in _LEVELS:
        return method
    found = variables.function_of(function)
    return found if any(found is each for each in _FUNCTIONS) and found else None


class Logs:
    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._messages: dict[Any, Callable[[], None]] = {}

    def note(
        self,
        issue: Any,
        args: list[Variable],
        kwargs: Any,
        stack: list[FrameSummary],
        on_a_side: bool,
    ) -> None:
        given = [variables.python_value_of(each) for each in args]
        options = {name: variables.python_value_of(each) for name, each in kwargs.items()}
        if on_a_side or any(each is UNKNOWN for each in (*given, *options.values())):
            self.entries.append(entry_at(stack, "a message that depends on data is left out"))
            return
        self.entries.append(entry_at(stack, "a message is issued once, while tracing"))
        if issue is warnings.warn:
            issue = functools.partial(_warn_from, stack)
        key = stack[-1].filename, stack[-1].lineno, repr(given)
        self._messages.setdefault(key, functools.partial(issue, *given, **options))

    def issue(self) -> None:
        """Once the trace has succeeded, since a frame may be traced many times."""
        for message in self._messages.values():
            message()


def _warn_from(
    stack: list[FrameSummary], message: Any, category: Any = None, stacklevel: int = 1, **_: Any
) -> None:
    place = stack[-min(max(stacklevel, 1), len(stack))]
    warnings.warn_explicit(message, category or UserWarning, place.filename, place.lineno or 0)
