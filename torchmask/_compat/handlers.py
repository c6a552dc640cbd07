"""Finds the `except` clauses and `with` blocks that could catch an error, by reading bytecode."""

import contextlib
import dis
import inspect
import os
import sys
import weakref
from pathlib import Path
from types import CodeType

import torch

_CATCHING = {
    "CHECK_EXC_MATCH",
    "CHECK_EG_MATCH",
    "JUMP_IF_NOT_EXC_MATCH",
    "POP_EXCEPT",
    "RAISE_VARARGS",
}
# Between the user's frames stand those of modules, decorators and the compiler itself.
_MACHINERY = (
    f"{Path(torch.__file__).parent}{os.sep}",
    f"{Path(__file__).parents[1]}{os.sep}",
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
    table = dis.Bytecode(code).exception_entries  # type: ignore[attr-defined]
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


def has_except_clause(code: CodeType, line: int | None) -> bool:
    """By line, since dynamo renumbers the instructions that it traces."""
    starts = (start for start, _, own in code.co_lines() if own == line)
    return any("except" in _kinds_at(code, start) for start in starts)


def a_caller_may_catch() -> bool:
    """Whether a running frame of the compiled code, which dynamo did not trace, has a handler."""
    frame = inspect.currentframe()
    while frame is not None:
        code = frame.f_code
        if code.co_filename.startswith(_MACHINERY):
            if code.co_name == _WHERE_COMPILED_CODE_BEGINS:
                return False
        elif _kinds_at(code, frame.f_lasti) - {"finally"}:
            return True
        frame = frame.f_back
    return False
