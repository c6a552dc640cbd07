"""Tells which aspects of which tensors an instruction or a call looks at."""

import operator
from collections.abc import Iterator
from types import CodeType
from typing import Any

import torch

from torchmask._compat.dynamo import variables
from torchmask._compat.dynamo.activation import Activation
from torchmask._compat.dynamo.variables import Variable
from torchmask._compile.capture.branches.observable import Aspect, aspects_shown_by

Look = tuple[Variable, set[Aspect]]

_IDENTITY = {Aspect.IDENTITY}
_BY_IDENTITY = (id, hash, set, frozenset, operator.is_, operator.is_not, operator.contains)
_SEARCHES = ("get", "pop", "setdefault", "fromkeys", "add", "discard", "remove", "index", "count")


def harmless_in(code: CodeType) -> set[Aspect]:
    """A module that is assigned a tensor asks it for marks that only a new buffer needs."""
    is_torchs = code.co_filename in (torch.nn.modules.module.__file__, torch.nn.parameter.__file__)
    assigns = code.co_name in ("__setattr__", "register_buffer", "__instancecheck__")
    return _IDENTITY if is_torchs and assigns else set()


def _with_their_items(given: list[Variable]) -> list[Variable]:
    inner = (variables.list_items(x) or variables.tuple_items(x) or () for x in given)
    return [*given, *(item for items in inner for item in items)]


def _keys_used_by(activation: Activation) -> list[Variable]:
    """What the next instruction hashes, or searches for."""
    name, stack = activation.instruction.opname, activation.stack
    if name in ("BUILD_SET", "BUILD_MAP"):
        step = 1 + (name == "BUILD_MAP")
        return stack[len(stack) - step * activation.instruction.arg :: step]
    if name == "CONTAINS_OP":
        return [] if variables.node_of(stack[-1]) else stack[-2:]
    if activation.is_at_a_subscript() or name in ("STORE_SUBSCR", "DELETE_SUBSCR"):
        is_tensor = any(map(variables.built_node_of, _with_their_items(stack[-1:])))
        return stack[-1:] if is_tensor and issubclass(variables.type_of(stack[-2]), dict) else []
    return {"SET_ADD": stack[-1:], "MAP_ADD": stack[-2:-1]}.get(name, [])


def looks_of_an_instruction(activation: Activation) -> Iterator[Look]:
    name = activation.instruction.opname
    if name in ("LOAD_ATTR", "LOAD_METHOD"):
        yield activation.stack[-1], aspects_shown_by(activation.instruction.argval)
    elif name in ("STORE_ATTR", "DELETE_ATTR"):
        yield activation.stack[-1], _IDENTITY
    elif name == "MATCH_CLASS":
        yield activation.stack[-3], {Aspect.TYPE}
    else:
        yield from ((each, _IDENTITY) for each in _with_their_items(_keys_used_by(activation)))


def looks_of_a_call(function: Variable, args: list[Variable]) -> Iterator[Look]:
    plain: Any = variables.function_of(function)
    owner, name = variables.method_of(function) or (None, getattr(plain, "__name__", ""))
    if plain in (getattr, hasattr) and len(args) > 1:
        yield args[0], aspects_shown_by(variables.text_of(args[1]) or "")
    elif plain is type or (plain is isinstance and not _is_tensor_class(args[-1])):
        yield args[0], {Aspect.TYPE}
    elif plain in (setattr, delattr, vars):
        yield args[0], _IDENTITY
    elif plain in _BY_IDENTITY or (name in _SEARCHES and _is_a_container(owner)):
        yield from ((each, _IDENTITY) for each in _with_their_items(args[: 1 if owner else 2]))
    elif isinstance(name, str) and getattr(torch.Tensor, name, None) is plain is not None:
        yield args[0], aspects_shown_by(name)


def _is_tensor_class(variable: Variable) -> bool:
    return variables.function_of(variable) is torch.Tensor


def _is_a_container(variable: Variable | None) -> bool:
    return variable is not None and issubclass(
        variables.type_of(variable), (dict, set, list, tuple)
    )
