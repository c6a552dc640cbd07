"""Lets the code in a checkpoint set attributes, if it puts them back. It imports dynamo.

Dynamo breaks the graph there, since eager code would set them again in backward.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

from torch._dynamo.side_effects import SideEffects
from torch._dynamo.variables import ConstantVariable, UserDefinedObjectVariable
from torch._dynamo.variables.base import VariableTracker, is_side_effect_safe
from torch._dynamo.variables.higher_order_ops import CheckpointHigherOrderVariable

from torchmask._compat.faults import Signal, call_wrapped, errors_as_faults


class NotPutBack(Signal):
    pass


def _is_the_same(a: Any, b: Any) -> bool:
    a, b = a.realize(), b.realize()
    are_constants = isinstance(a, ConstantVariable) and isinstance(b, ConstantVariable)
    return a is b or (are_constants and repr(a.value) == repr(b.value))


@contextlib.contextmanager
def allowing_restored_attributes(may_set: Callable[[], bool]) -> Iterator[None]:
    """`may_set` is asked for each assignment. The trace ends with NotPutBack if one lasts."""
    call, store = CheckpointHigherOrderVariable.call_function, SideEffects.store_attr
    running: list[tuple[Any, dict[Any, Any]]] = []  # a translator, and the first values

    def value_of(owner: Any, name: str) -> Any:
        arguments = [owner, ConstantVariable.create(name)]
        translator = running[-1][0]
        function = VariableTracker.build(translator, getattr)
        return call_wrapped(function.call_function, translator, arguments, {})

    def call_and_compare(checkpoint: Any, translator: Any, *args: Any, **kwargs: Any) -> Any:
        first_values: dict[Any, Any] = {}
        running.append((translator, first_values))
        try:
            result = call(checkpoint, translator, *args, **kwargs)
            with errors_as_faults():
                if not all(_is_the_same(value_of(*key), x) for key, x in first_values.items()):
                    raise NotPutBack
            return result
        finally:
            running.pop()

    def store_anyway(effects: Any, owner: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        with errors_as_faults():
            is_allowed = (
                bool(running) and _is_outer_attribute(running[-1][0], owner, name) and may_set()
            )
            if is_allowed and (owner, name) not in running[-1][1]:
                running[-1][1][owner, name] = value_of(owner, name)
        unchecked = mock.patch.object(effects, "check_allowed_side_effect")
        with unchecked if is_allowed else contextlib.nullcontext():
            return store(effects, owner, name, *args, **kwargs)

    with (
        mock.patch.object(CheckpointHigherOrderVariable, "call_function", call_and_compare),
        mock.patch.object(SideEffects, "store_attr", store_anyway),
    ):
        yield


def _is_outer_attribute(translator: Any, owner: Any, name: str) -> bool:
    """Of a plain object that the checkpoint did not make, with no other subgraph in between."""
    tracer = translator.output.current_tracer
    is_direct = "checkpoint" in str(tracer.source_target) and tracer.parent.parent is None
    is_plain = type(owner) is UserDefinedObjectVariable and name in getattr(
        owner.value, "__dict__", ()
    )
    return is_direct and is_plain and not is_side_effect_safe(owner.mutation_type)
