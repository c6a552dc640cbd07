"""Warnings and log messages, at which dynamo would break the graph."""

import functools
import inspect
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


def constant_message(
    issue: Any, args: list[Variable], kwargs: Any, stack: list[FrameSummary]
) -> "functools.partial[None] | None":
    """What issues it, unless data decides an argument."""
    given = [variables.python_value_of(each) for each in args]
    options = {name: variables.python_value_of(each) for name, each in kwargs.items()}
    if any(each is UNKNOWN for each in (*given, *options.values())):
        return None
    return functools.partial(_warner(stack) if issue is warnings.warn else issue, *given, **options)


def may_come_later(issue: Any, args: list[Variable], kwargs: Any) -> bool:
    """Not if it could raise, or shows the error that is being handled. Nor if it is given a value
    of the caller's, for each of which the frame would be compiled again."""
    if issue.__name__ == "exception" or "exc_info" in kwargs:
        return False
    if issue is warnings.warn:
        given = [*args[1:2], *(x for name, x in kwargs.items() if name == "category")]
        category = (variables.python_value_of(given[0]) if given else None) or UserWarning
        raised = tuple(each[2] for each in warnings.filters if each[0] == "error")
        if not isinstance(category, type) or issubclass(category, raised):
            return False
    return not any(map(variables.may_differ_by_call, (*args, *kwargs.values())))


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
        message = constant_message(issue, args, kwargs, stack)
        if on_a_side or message is None:
            self.entries.append(entry_at(stack, "a message that depends on data is left out"))
            return
        self.entries.append(entry_at(stack, "a message is issued once, while tracing"))
        self._messages.setdefault(
            (stack[-1].filename, stack[-1].lineno, repr(message.args)), message
        )

    def issue(self) -> None:
        """Once the trace has succeeded, since a frame may be traced many times."""
        for message in self._messages.values():
            message()


def _warner(stack: list[FrameSummary]) -> Callable[..., None]:
    seen: dict[Any, Any] = {}  # as a module has, so that a filter can show a warning only once

    def warn(message: Any, category: Any = None, stacklevel: int = 1, **_: Any) -> None:
        place = stack[-min(max(stacklevel, 1), len(stack))]
        module = getattr(inspect.getmodule(None, place.filename), "__name__", place.filename)
        where = place.filename, place.lineno or 0, module
        warnings.warn_explicit(message, category or UserWarning, *where, seen)

    return warn
