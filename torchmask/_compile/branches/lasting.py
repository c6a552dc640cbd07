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
from torchmask._compile.branches.observable import Aspect
from torchmask._compile.branches.outcomes import Merging
from torchmask._compile.branches.sides import Recorder
from torchmask._compile.notes import Entry, Refusal, entry_at
from torchmask._types import STANDS_FOR_A_NUMBER

_DTYPES_OF_NUMBERS = (torch.int64, torch.float64, torch.bool)


class Lasting:
    def __init__(self, interpreter: Interpreter, recorder: Recorder, merging: Merging) -> None:
        self._interpreter, self._recorder = interpreter, recorder
        self._aliases, self._differences = merging.aliases, merging.differences
        self._looked_at: dict[Memory, set[Aspect]] = defaultdict(set)  # of inputs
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
        self._interpreter.replace_input(source, self._read[node])
        return self._read[node]

    def screen_numbers(self) -> None:
        for user in (
            x for node in self._read for x in node.users if x.target is not ops.read_number
        ):
            reason = "a number that an earlier call has stored is read as a tensor here"
            raise Refusal(reason, "Store a tensor, such as mask.sum().", user)

    def as_result(self, variable: Variable) -> Variable:
        self._has_returned = True
        node = variables.number_node_of(variable)
        if node is None or not symbols.counts_in(example_of(node)):
            return variable
        tensor = self._recorder.as_tensor(node)
        self.numbers[tensor] = entry_at(node, "a number leaves the graph as a 0-dim tensor")
        return self._interpreter.variable_of(tensor)

    def note_look(self, tensor: Tensor, aspects: set[Aspect]) -> None:
        if (memory := self._aliases.memory(tensor)) in self._names:
            self._looked_at[memory] |= aspects

    def shown_by_a_later_call(self) -> set[tuple[Site, str]]:
        """What the merge of a stored tensor hides, if this code could see it when it runs again."""
        heap = self._interpreter.heap([]) if self._aliases.is_watching else None
        stored = _memories_of(heap.tensors()) if heap else set()
        merged = {x: found for x in stored if (found := self._aliases.merged(x))}
        if not (heap and merged):
            return set()
        written = self._note_writes()
        if not (self._looked_at or written.intersection(self._names)):
            return set()
        load = self._interpreter.activation.attribute_at_the_start
        places = (
            (_memories_of([old]), _memories_of([new])) for old, new in heap.changed_places(load)
        )
        replaced = {memory for old, new in places for memory in old - new}
        seen = {aspect for each in replaced for aspect in self._looked_at.get(each, ())}

        def lives_on(memory: Memory, beside: Memory) -> bool:
            others = (each.could_be for own, each in merged.items() if own != beside)
            has_a_name = len(self._names.get(memory, ())) > (memory in replaced)
            return has_a_name or memory in stored or any(memory in each for each in others)

        def shows(memory: Memory) -> bool:
            is_written = memory in written and memory in self._names
            return is_written or bool(written & replaced) or Aspect.IDENTITY in seen

        hidden = self._differences.of(
            [x.tensor for x in merged.values()], *seen - {Aspect.IDENTITY}
        )
        return {(site, aspect.value) for site, aspect in hidden} | {
            (site, "a tensor that has another name, which a later call would show")
            for own, each in merged.items()
            for memory in each.could_be
            if lives_on(memory, own) and shows(memory)
            for site in each.sites
        }

    def _note_writes(self) -> set[Memory]:
        """A write beside a `reshape` or the like shows whether that has copied."""
        nodes = list(self._interpreter.graph.nodes)
        tensors = (x for node in nodes for x in effects.effects_of(node).written)
        written = set(map(self._aliases.memory, filter(fake.is_plain_example, tensors)))
        for node in nodes if written else ():
            if source := effects.source_of_view_or_copy(node, example_of(node)):
                pair = example_of(source), example_of(node)
                if written.intersection(map(self._aliases.memory, pair)):
                    self.note_look(pair[0], {Aspect.LAYOUT})
        return written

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
