"""Work on a chunk of logits that treats each row on its own, as text that an operator can take.

Every value is a matrix with a row for each row of the chunk, but for the operands that all rows
share. They are numbered: the logits, the operands by row, the shared ones, and then the steps.
"""

import functools
import json
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

_HALVES = torch.float16, torch.bfloat16


class Value(NamedTuple):
    number: int


class Step(NamedTuple):
    space: str  # where `name` is found: a key of SPACES
    name: str
    args: Sequence[Any]
    options: dict[str, Any]
    dtype: torch.dtype | None  # of the result, or None for a tuple
    needs_gradient: bool


class Result(NamedTuple):
    value: int
    width: int
    dtype: torch.dtype
    is_summed: bool  # over the rows
    needs_gradient: bool


class Program(NamedTuple):
    steps: list[Step]
    results: list[Result]


class _Own:
    """The steps that stand for several spellings."""

    @staticmethod
    def same(x: Tensor) -> Tensor:
        return x

    @staticmethod
    def columns(x: Tensor, *bounds: int | None) -> Tensor:
        return x[:, slice(*bounds)]

    @staticmethod
    def gated(x: Tensor, is_read: Tensor) -> Tensor:
        """No gradient comes back from the other rows, not even a NaN."""
        return torch.where(is_read, x, x.detach())

    @staticmethod
    def linear(x: Tensor, weight: Tensor, bias: Any, is_transposed: bool, dtype: Any) -> Tensor:
        """A shared operand comes flat."""
        width = x.shape[1]
        weight = weight.view(width, -1).t() if is_transposed else weight.view(-1, width)
        return functional.linear(
            x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
        )

    @staticmethod
    def loss(x: Tensor, target: Tensor, weight: Any, name: str, **options: Any) -> Tensor:
        weight = None if weight is None else weight.to(x.dtype)
        return getattr(functional, name)(x, target[:, 0], weight, reduction="none", **options)


SPACES: dict[str, Any] = {
    "own": _Own,
    "operator": operator,
    "method": Tensor,
    "functional": functional,
    "torch": torch,
    "special": torch.special,
    "linalg": torch.linalg,
}


def _plain(item: Any) -> Any:
    if isinstance(item, Value):
        return {"#value": item.number}
    if isinstance(item, torch.dtype):
        return {"#dtype": str(item).removeprefix("torch.")}
    if isinstance(item, dict):
        return {key: _plain(each) for key, each in item.items()}
    return [_plain(each) for each in item] if isinstance(item, (list, tuple)) else item


def _restored(item: dict[str, Any]) -> Any:
    if "#value" in item:
        return Value(item["#value"])
    return getattr(torch, item["#dtype"]) if "#dtype" in item else item


def as_text(program: Program) -> str:
    return json.dumps(_plain(program))


@functools.cache
def from_text(text: str) -> Program:
    steps, results = json.loads(text, object_hook=_restored)
    return Program([Step(*each) for each in steps], [Result(*each) for each in results])


def differentiated_by(program: Program, results: Iterable[Result], inputs: int) -> set[int]:
    """The values that a gradient of these results reaches. `inputs` come before the first step."""
    reached = {each.value for each in results}
    for number, step in reversed(list(enumerate(program.steps, inputs))):
        if number in reached and step.needs_gradient:
            given = *step.args, *step.options.values()
            reached.update(each.number for each in given if isinstance(each, Value))
    return reached


def _run_step(step: Step, values: list[Any], rows: int) -> Any:
    def load(given: Any) -> Any:
        value = values[given.number] if isinstance(given, Value) else given
        # Autocast converts before it computes.
        widens = step.dtype == torch.float32 and getattr(value, "dtype", None) in _HALVES
        return value.float() if widens else value

    function: Callable[..., Any] = getattr(SPACES[step.space], step.name)
    with torch.set_grad_enabled(step.needs_gradient and torch.is_grad_enabled()):
        result = function(*map(load, step.args), **{k: load(x) for k, x in step.options.items()})
    if step.dtype is None:
        return result
    result = result.reshape(rows, -1).to(step.dtype)
    return result if step.needs_gradient else result.detach()


def run(program: Program, values: list[Any]) -> list[Tensor]:
    """Takes the values over, and lets go of each after its last use."""
    rows, returned = len(values[0]), {each.value for each in program.results}
    last_use = {
        each.number: index
        for index, step in enumerate(program.steps)
        for each in (*step.args, *step.options.values())
        if isinstance(each, Value) and each.number not in returned
    }
    for index, step in enumerate(program.steps):
        values.append(_run_step(step, values, rows))
        for number in (number for number, last in last_use.items() if last == index):
            values[number] = None
    return [values[each.value] for each in program.results]
