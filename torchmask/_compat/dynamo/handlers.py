"""Finds the `except` clauses and `with` blocks that could catch an error, by reading bytecode."""

import builtins
import contextlib
import dis
import inspect
import itertools
import os
import sys
import weakref
from pathlib import Path
from types import CodeType
from typing import Any

import torch

from torchmask._compat.dynamo.bytecode import constant_loaded_by
from torchmask._library import PACKAGE

_CATCHING = {
    "CHECK_EXC_MATCH",
    "CHECK_EG_MATCH",
    "JUMP_IF_NOT_EXC_MATCH",
    "POP_EXCEPT",
    "RAISE_VARARGS",
}
_BETWEEN_NAMES = {
    *("PUSH_EXC_INFO", "DUP_TOP", "BUILD_TUPLE", "CHECK_EXC_MATCH", "NOP", "EXTENDED_ARG"),
}
# Between the user's frames stand those of modules, decorators and the compiler itself.
_MACHINERY = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{PACKAGE}{os.sep}",
    contextlib.__file__,
)
_WHERE_COMPILED_CODE_BEGINS = "compile_wrapper"

_kinds: dict[tuple[int, int], set[str]] = {}


def _handlers_at(code: CodeType, offset: int) -> list[int]:
    """The offsets at which handling goes on after an error at `offset`."""
    if sys.version_info < (3, 11):
        blocks = ("SETUP_FINALLY", "SETUP_WITH")
        setups = (each for each in dis.get_instructions(code) if each.opname in blocks)
        return [each.argval for each in setups if each.offset < offset < each.argval]
    table = dis._parse_exception_table(code)  # type: ignore[attr-defined]
    found: list[int] = []
    while outer := [x.target for x in table if x.start <= offset < x.end and x.target not in found]:
        offset = outer[0]
        found.append(offset)
    return found


def _kind_of_handler(code: CodeType, start: int) -> str:
    names = [each.opname for each in dis.get_instructions(code) if each.offset >= start]
    if sys.version_info >= (3, 11) and names[0] != "PUSH_EXC_INFO":
        return "finally"  # the interpreter's own cleaning up
    for name in names:
        if name == "RERAISE":
            break
        if name == "WITH_EXCEPT_START":
            return "with"
        if name in _CATCHING:
            return "except"
    return "finally"


def _kinds_at(code: CodeType, offset: int) -> set[str]:
    key = id(code), offset  # the code that dynamo writes may not be hashable
    if key not in _kinds:
        _kinds[key] = {_kind_of_handler(code, each) for each in _handlers_at(code, offset)}
        weakref.finalize(code, _kinds.pop, key, None)
    return _kinds[key]


def _offsets_in(code: CodeType, line: int | None) -> list[int]:
    """All of them, since a `try` may begin inside the line."""
    return [
        x
        for start, end, at_line in code.co_lines()
        if at_line == line
        for x in range(start, end, 2)
    ]


def has_except_clause(code: CodeType, line: int | None) -> bool:
    """By line, since dynamo renumbers the instructions that it traces."""
    return any("except" in _kinds_at(code, each) for each in _offsets_in(code, line))


def _caught_by(code: CodeType, start: int, scope: dict[str, Any]) -> list[Any]:
    """The types that the clauses of one `try` name. BaseException stands for what does not show."""
    found, value = list[Any](), None
    for each in dis.get_instructions(code):
        if each.offset < start or each.opname in _BETWEEN_NAMES:
            continue
        if each.opname == "LOAD_GLOBAL":
            found.append(value := scope.get(each.argval, getattr(builtins, each.argval, None)))
        elif each.opname == "LOAD_ATTR" and value is not None:
            found[-1] = value = getattr(value, each.argval, None)
        elif "JUMP" in each.opname and value is not None:  # to the next clause
            start, value = each.argval, None
        elif each.opname == "RERAISE" and found:
            return [x if isinstance(x, (type, tuple)) else BaseException for x in found]
        else:
            break
    return [BaseException]


def would_catch(code: CodeType, line: int | None, scope: dict[str, Any], kind: type | None) -> bool:
    """Whether an `except` clause around a line takes `kind`, which is None if it is not known."""
    found = {each for offset in _offsets_in(code, line) for each in _handlers_at(code, offset)}
    clauses = (each for each in found if _kind_of_handler(code, each) == "except")
    return any(not kind or issubclass(kind, (*_caught_by(code, x, scope),)) for x in clauses)


def may_swallow(manager: type) -> bool:
    """Whether the `__exit__` of a context manager can return anything but None or False."""
    code = getattr(getattr(manager, "__exit__", None), "__code__", None)
    if code is None:
        return True
    listed = list(dis.get_instructions(code))
    returned = [a for a, b in itertools.pairwise(listed) if b.opname == "RETURN_VALUE"]
    returned += [each for each in listed if each.opname == "RETURN_CONST"]
    return any(constant_loaded_by(each) not in (None, False) for each in returned)


def begins_compiled_code(code: CodeType) -> bool:
    return code.co_name == _WHERE_COMPILED_CODE_BEGINS and code.co_filename.startswith(_MACHINERY)


def a_caller_may_catch() -> bool:
    """Whether a running frame of the compiled code, which dynamo did not trace, has a handler."""
    frame = inspect.currentframe()
    while frame is not None and not begins_compiled_code(code := frame.f_code):
        is_users = not code.co_filename.startswith(_MACHINERY)
        if is_users and _kinds_at(code, frame.f_lasti) - {"finally"}:
            return True
        frame = frame.f_back
    return False
