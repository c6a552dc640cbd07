"""`a[i]`, where torch or Python would read `i` on the host."""

from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.dynamo import variables
from torchmask._compat.dynamo.activation import Activation
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.dynamo.interpreter import Interpreter
from torchmask._compat.dynamo.variables import Variable
from torchmask._compile.capture.branches.known import KnownValues
from torchmask._compile.capture.branches.paths import Paths
from torchmask._compile.capture.branches.retrying import MOST_PATHS
from torchmask._compile.capture.branches.sides import Recorder
from torchmask._compile.report.findings import Refusal

_DIMS_TAKEN: dict[Any, int] = {slice: 1, int: 1, range: 1, bool: 0, type(None): 0}


def _is_inside(index: Any, length: int) -> Any:
    return (index >= -length) & (index < length)


def _picks(index: Any, item: int, length: int) -> Any:
    return (index == item) | (index == item - length)


def _is_scalar(value: Any, *dtypes: torch.dtype) -> bool:
    return isinstance(value, Tensor) and value.dim() == 0 and value.dtype in dtypes


def _first_number_among(indices: list[Variable]) -> int | None:
    """Any symbol will do, since that of a tensor which is an input looks like a size."""
    values = [type(example_of(variables.number_node_of(each))) for each in indices]
    return values.index(torch.SymInt) if torch.SymInt in values else None


def _dims_taken_by(index: Variable) -> int:
    value = example_of(variables.node_of(index))
    if isinstance(value, Tensor):
        return value.dim() if value.dtype in (torch.bool, torch.uint8) else 1
    kind = variables.type_of(index)
    is_flat = kind is list and not any(
        map(variables.is_sequence, variables.list_items(index) or ())
    )
    if not (is_flat or kind in _DIMS_TAKEN):
        reason = f"a number from data is an index beside this {kind.__name__}"
        raise Refusal(reason, "Make that a tensor.")
    return _DIMS_TAKEN.get(kind, 1)


def _dim_at(indices: list[Variable], place: int) -> int:
    if any(variables.python_value_of(each) is ... for each in indices[:place]):
        return -sum(map(_dims_taken_by, indices[place:]))
    return sum(map(_dims_taken_by, indices[:place]))


def _stacked(like: Tensor, *numbers: Any) -> Tensor:
    each = (torch.scalar_tensor(x, dtype=torch.int64, device=like.device) for x in numbers)
    return torch.stack(list(each))


def _listed_numbers(variable: Variable) -> list[Any] | None:
    """The nodes and constants in a list of integers, if not all are constants."""
    items = variables.list_items(variable) or []
    numbers = [variables.number_node_of(x) or variables.constant_if_built(x) for x in items]
    kinds = {type(example_of(each)) for each in numbers}
    return numbers if kinds - {int} == {torch.SymInt} else None


class Subscripts:
    """Each method puts operands that dynamo can take on the stack of the running call."""

    def __init__(
        self, interpreter: Interpreter, recorder: Recorder, paths: Paths, known: KnownValues
    ) -> None:
        self._interpreter, self._recorder = interpreter, recorder
        self._paths, self._known = paths, known

    def index_a_tensor(self, activation: Activation) -> None:
        """For reading and for writing."""
        x, given = activation.stack[-2:]
        items = variables.tuple_items(given)
        lone = example_of(variables.node_of(given))
        if _is_scalar(lone, torch.bool):  # torch would read it as a bool
            activation.arrive()
            activation.stack[-2:] = (self._call(torch.unsqueeze, each, 0) for each in (x, given))
            return
        if items is None:
            activation.stack[-1] = self._traceable(activation, x, given)
            return
        indices = [self._traceable(activation, x, each) for each in items]
        # torch takes no symbol in a tuple. It applies numbers before the other indices, too.
        while (place := _first_number_among(indices)) is not None:
            activation.arrive()
            dim = _dim_at(indices, place)
            x = self._call(torch.select, x, dim, variables.node_of(indices.pop(place)))
        activation.stack[-2:] = x, variables.tuple_of(indices)

    def _call(self, function: Any, first: Variable, *rest: Any) -> Variable:
        node = self._recorder.emit(function, variables.node_of(first), *rest)
        return self._interpreter.variable_of(node)

    def _traceable(self, activation: Activation, x: Variable, index: Variable) -> Variable:
        """torch takes a list only of constants. It reads a tensor of no dimensions as a number, and
        then loses track of that."""
        if numbers := _listed_numbers(index):
            activation.arrive()
            return self._call(_stacked, x, *numbers)
        if not _is_scalar(example_of(node := variables.node_of(index)), torch.int32, torch.int64):
            return index
        if (known := self._known.number(node)) is not None:
            return variables.constant(known)
        activation.arrive()
        return self._call(Tensor.item, index)

    def index_a_list(self, activation: Activation, index: Node) -> None:
        if (known := self._known.number(index)) is not None:
            is_number = not isinstance(example_of(index), Tensor)
            if is_number or variables.is_sequence(activation.stack[-2]):
                activation.stack[-1] = variables.constant(known)
            return
        value = example_of(index)
        is_real = isinstance(value, torch.SymFloat) or (
            isinstance(value, Tensor) and value.is_floating_point()
        )
        if is_real or not variables.is_sequence(activation.stack[-2]):
            return
        self._paths.save_start()
        emit, length = self._recorder.emit, len(activation.items_of(activation.stack[-2]))
        if length > MOST_PATHS:
            reason = (
                f"a number from a tensor picks one of {length} items, and the limit is {MOST_PATHS}"
            )
            raise Refusal(reason, "Stack the items, and index that tensor.")
        if isinstance(value, torch.SymBool):
            index = emit(torch.sym_ite, index, 1, 0)
        message = self._paths.message_for(IndexError, ["list index out of range"])
        self._paths.require(emit(_is_inside, index, length), True, message)
        picked = (
            x for x in range(length - 1) if self._paths.decide(emit(_picks, index, x, length))
        )
        activation.stack[-1] = variables.constant(next(picked, length - 1))
