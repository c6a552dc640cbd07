"""Python's own operators on numbers and bools from data, where torch's differ from them."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.dynamo import variables
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.dynamo.interpreter import Interpreter
from torchmask._compat.dynamo.variables import Variable
from torchmask._compat.graphs import symbols
from torchmask._compat.graphs.shapes import statically_known_true
from torchmask._compile.capture.assumptions import counts_compared_by_identity
from torchmask._compile.capture.branches.sides import Recorder
from torchmask._compile.ir import marks
from torchmask._compile.report.findings import Refusal
from torchmask._compile.report.wording import USE_EQUALITY

_IDENTITIES = {operator.is_: operator.eq, operator.is_not: operator.ne}
# To torch, a symbol is a real number: `v == v` holds, and `v * 0` is 0. So tensors do these.
_ON_TENSORS: dict[Any, Callable[[Tensor, Tensor], Tensor]] = {
    **{getattr(operator, x): getattr(torch, x) for x in ("eq", "ne", "lt", "le", "gt", "ge")},
    **{operator.add: torch.add, operator.sub: torch.sub, operator.mul: torch.mul},
    max: lambda a, b: torch.where(b > a, b, a),
    min: lambda a, b: torch.where(b < a, b, a),
}
_BINARY = (
    *_IDENTITIES,
    *_ON_TENSORS,
    operator.truediv,
    operator.floordiv,
    operator.mod,
    operator.pow,
)


def data_in(variable: Variable) -> Node | None:
    """The node of a number that depends on data, or of a tensor that could be read as one."""
    node = variables.node_of(variable)
    value = example_of(node)
    if isinstance(value, Tensor):
        return (
            node
            if symbols.expression(value.numel()) == 1 or symbols.counts_in(value.shape)
            else None
        )
    return node if symbols.counts_in(value) else None


def _number_in(variable: Variable) -> Any:
    return example_of(variables.number_node_of(variable))


def _may_be_nan(variable: Variable) -> bool:
    value = _number_in(variable)
    counts = symbols.counts_in(value)
    return isinstance(value, torch.SymFloat) and not all(each.is_integer for each in counts)


def _is_a_bool(variable: Variable) -> bool:
    value = example_of(data_in(variable))
    return isinstance(value, torch.SymBool) or getattr(value, "dtype", None) == torch.bool


def _dtype_of_a_signed_power(a: Variable, b: Variable) -> torch.dtype | None:
    """torch takes the base not to be negative, unless it is an int and the exponent a constant."""
    base, exponent = (
        variables.constant_of(x) if _number_in(x) is None else _number_in(x) for x in (a, b)
    )
    if not any(map(data_in, (a, b))) or statically_known_true(base >= 0):
        return None
    if isinstance(exponent, torch.SymInt) and statically_known_true(exponent >= 0):
        return torch.int64 if isinstance(base, (int, torch.SymInt)) else torch.float64
    is_whole = type(exponent) in (int, float) and exponent >= 0 and float(exponent).is_integer()
    is_real = isinstance(base, torch.SymFloat) or type(exponent) is float
    return torch.float64 if is_whole and is_real else None


def _is_zero(tensor: Tensor) -> Any:
    return (tensor == 0).item()


class NumberOperators:
    def __init__(self, interpreter: Interpreter, recorder: Recorder) -> None:
        self._interpreter, self._recorder = interpreter, recorder

    def result_of(self, function: Any, operands: list[Variable]) -> Variable | None:
        """None where dynamo's own is right."""
        activation = self._interpreter.activation
        if (function is int or function is float) and len(operands) == 1:
            is_a_bool = _is_a_bool(operands[0])
            return (
                activation.call(function, self._as_an_integer(operands[0])) if is_a_bool else None
            )
        if len(operands) != 2 or all(function is not each for each in _BINARY):
            return None
        if not symbols.original_counts_in(list(map(_number_in, operands))):
            return None
        kinds = set(map(variables.type_of, operands))
        if not kinds <= {bool, int, float}:
            return None
        if function in _IDENTITIES and not counts_compared_by_identity(operands):
            return None
        activation.arrive()
        if function in _IDENTITIES and kinds != {bool}:
            raise Refusal("`is` compares a number that depends on data", USE_EQUALITY)
        a, b = map(self._as_an_integer, operands)
        is_whole_power = function is operator.pow and variables.constant_of(b) in range(9)
        if (function in _ON_TENSORS or is_whole_power) and any(map(_may_be_nan, (a, b))):
            return self._on_tensors(_ON_TENSORS.get(function, torch.pow), a, b)
        if function is operator.pow and (dtype := _dtype_of_a_signed_power(a, b)):
            return self._on_tensors(torch.pow, a, b, dtype=dtype)
        return activation.call(_IDENTITIES.get(function, function), a, b) if bool in kinds else None

    def extreme_of_many(
        self, function: Any, args: list[Variable], default: Variable | None
    ) -> Variable | None:
        """`min` or `max`, from the left as in Python, where the place of a NaN matters."""
        activation = self._interpreter.activation
        if len(args) == 2 or (len(args) == 1 and variables.node_of(args[0])):
            return None
        items = activation.items_of(args[0]) if len(args) == 1 else args
        if not items:
            return default or activation.call(function, variables.tuple_of([]))

        def of_two(a: Variable, b: Variable) -> Variable:
            return self.result_of(function, [a, b]) or activation.call(function, a, b)

        if not any(map(_may_be_nan, items)):
            return activation.call(function, variables.tuple_of(items))
        return functools.reduce(of_two, items)

    def negation(self, variable: Variable) -> Variable:
        if isinstance(example_of(node := data_in(variable)), Tensor):
            return self._interpreter.variable_of(self._recorder.emit(_is_zero, node))
        operands = [variable, variables.constant(0)]
        found = self.result_of(operator.eq, operands)
        return found or self._interpreter.activation.call(operator.eq, *operands)

    def _as_an_integer(self, variable: Variable) -> Variable:
        """In place of a bool, whose value torch would ask for."""
        if not _is_a_bool(variable):
            is_constant = type(constant := variables.constant_of(variable)) is bool
            return variables.constant(int(constant)) if is_constant else variable
        node: Any = data_in(variable)
        emit = self._recorder.emit
        if isinstance(example_of(node), Tensor):
            number = emit(Tensor.item, emit(Tensor.long, node))
        else:
            number = emit(marks.new_number, node, self._recorder.device_of(node), torch.int64)
        symbols.limit_to_range_of(self._recorder.shape_env, example_of(number), [0, 1])
        return self._interpreter.variable_of(number)

    def _on_tensors(
        self, function: Any, *operands: Variable, dtype: torch.dtype = torch.float64
    ) -> Variable:
        emit, source = self._recorder.emit, next(filter(None, map(data_in, operands)))
        device = self._recorder.device_of(source)
        numbers = (variables.node_of(x.realize()) or variables.constant_of(x) for x in operands)
        tensors = [emit(marks.as_tensor, each, device, dtype) for each in numbers]
        return self._interpreter.variable_of(emit(Tensor.item, emit(function, *tensors)))
