"""What outlives a call: numbers that leave it as tensors, and merged tensors that it stores."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchmask._compat import fake, symbols, variables
from torchmask._compat.dynamo import example_of
from torchmask._compat.frames import Site
from torchmask._compat.interpreter import Interpreter
from torchmask._compat.variables import Variable
from torchmask._compat.writes import Memory, memory_of
from torchmask._compile import effects
from torchmask._compile.branches import ops
from torchmask._compile.branches.aliases import Aliases
from torchmask._compile.branches.sides import Recorder
from torchmask._compile.notes import Entry, entry_at
from torchmask._types import STANDS_FOR_A_NUMBER

_DTYPES_OF_NUMBERS = (torch.int64, torch.float64, torch.bool)


class Lasting:
    def __init__(self, interpreter: Interpreter, recorder: Recorder, aliases: Aliases) -> None:
        self._interpreter, self._recorder, self._aliases = interpreter, recorder, aliases
        self._names: dict[Memory, set[Any]] = defaultdict(set)  # by which an input was reached
        self._read: dict[Node, Variable] = {}
        self._has_returned = False
        self.numbers: dict[Node, Entry] = {}  # the results that stand for one

    def as_input(self, variable: Variable, value: Any, source: Any) -> Variable:
        """A number that an earlier call has left as a tensor is a number again."""
        node = variables.built_node_of(variable) if isinstance(value, Tensor) else None
        if node is None or self._has_returned or not fake.is_plain_example(example_of(node)):
            return variable
        self._names[memory_of(example_of(node))].add(source)
        if type(value) is not Tensor or value.dim() or value.dtype not in _DTYPES_OF_NUMBERS:
            return variable
        if not variables.has_attribute_from_now_on(value, source, STANDS_FOR_A_NUMBER):
            return variable
        if node not in self._read:
            recorder, outside = self._recorder, self._recorder.outside
            with recorder.working_for(outside, outside.extras, outside.graph):
                number = recorder.emit(ops.read_number, node)
            self._read[node] = self._interpreter.variable_of(number)
        return self._read[node]

    def as_result(self, variable: Variable) -> Variable:
        self._has_returned = True
        node = variables.number_node_of(variable)
        if node is None or not symbols.counts_in(example_of(node)):
            return variable
        tensor = self._recorder.as_tensor(node)
        self.numbers[tensor] = entry_at(node, "a number leaves the graph as a 0-dim tensor")
        return self._interpreter.variable_of(tensor)

    def sites_of_lost_aliases(self) -> set[Site]:
        """After `self.a = t if c else u`, eager code may go on with one tensor for `self.a` and
        `t`. If the graph writes to either, the next call would show that they are two."""
        if not self._aliases.is_watching:
            return set()
        graph, heap = self._interpreter.graph, self._interpreter.heap([])
        stored = _memories_of(heap.tensors())
        merged = {x: found for x in stored if (found := self._aliases.merged(x))}
        tensors = (x for node in graph.nodes for x in effects.effects_of(node).written)
        written = set(map(self._aliases.memory, filter(fake.is_plain_example, tensors)))
        if not (merged and written.intersection(self._names)):
            return set()
        load = self._interpreter.activation.attribute_at_the_start
        replaced = _memories_of(heap.tensors_at_the_start(load)) - stored

        def lives_on(memory: Memory, beside: Memory) -> bool:
            others = (each.could_be for own, each in merged.items() if own != beside)
            has_a_name = len(self._names.get(memory, ())) > (memory in replaced)
            return has_a_name or memory in stored or any(memory in each for each in others)

        return {
            site
            for own, each in merged.items()
            for memory in each.could_be
            if lives_on(memory, own) and written & ({memory} & self._names.keys() | replaced)
            for site in each.sites
        }

    def places_of_numbers(self, graph: Graph) -> list[int]:
        results: Any = graph.output_node().args[0]
        return [place for place, node in enumerate(results) if node in self.numbers]


def marking_numbers(compiled: Callable[..., Any], places: list[int]) -> Callable[..., Any]:
    """Has a compiled graph say which of its results stand for numbers."""

    @functools.wraps(compiled)
    def run(*inputs: Any) -> Any:
        results = list(compiled(*inputs))
        for place in places:
            results[place] = results[place].clone()  # a CUDA graph would use its memory again
            setattr(results[place], STANDS_FOR_A_NUMBER, True)
        return results

    return run


def _memories_of(tensors: Iterable[Variable]) -> set[Memory]:
    values = (example_of(variables.built_node_of(each)) for each in tensors)
    return set(map(memory_of, filter(fake.is_plain_example, values)))
