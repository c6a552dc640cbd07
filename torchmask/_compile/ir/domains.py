"""The numbers for which Python defines its arithmetic. torch traces it as defined for all."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Node

from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.graphs import symbols


def _has_a_divisor(_: Any, divisor: Any) -> Any:
    return divisor != 0


def _is_real_power(base: Any, exponent: Any) -> Any:
    if isinstance(exponent, int):
        return exponent >= 0 or base != 0
    return (base > 0) | ((base == 0) & (exponent >= 0))


# For a function that Python defines only for some numbers: whether these are among them.
_DOMAINS: dict[str, Callable[..., Any]] = {
    **{f"{i}{name}": _has_a_divisor for name in ("truediv", "floordiv", "mod") for i in ("", "i")},
    "pow": _is_real_power,
    "ipow": _is_real_power,
    "sqrt": lambda a: a >= 0,
    "log": lambda a: a > 0,
    "log2": lambda a: a > 0,
}


def _fits_an_integer(number: Any) -> Any:
    return (number < 2.0**63) & (number >= -(2.0**63))  # which NaN does not


TO_INTEGERS = (torch.sym_int, int, math.floor, math.ceil, math.trunc, round, "__round__")


def domain_of(node: Node) -> Callable[..., Any] | None:
    if node.target in TO_INTEGERS and len(node.args) == 1:
        counts = symbols.counts_in(example_of(node.args[0]))
        return None if all(each.is_integer for each in counts) else _fits_an_integer
    return _DOMAINS.get(getattr(node.target, "__name__", "").rpartition("sym_")[2])
