"""Finds what the merge of a stored tensor hides, and the same code would see on its next call.

An input is *replaced* if the call stores something else in its place, or in that of what holds it.
The next call reads stored tensors where this one read those.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor

from torchmask._compat.dynamo import variables
from torchmask._compat.dynamo.frames import Site
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.dynamo.heap import Heap
from torchmask._compat.dynamo.interpreter import Interpreter
from torchmask._compat.dynamo.variables import Variable
from torchmask._compat.runtime import fake, trees
from torchmask._compat.runtime.writes import Memory, memory_of
from torchmask._compile.capture.branches.observable import Aspect
from torchmask._compile.capture.branches.outcomes import SideMerger
from torchmask._compile.ir import effects

_ANOTHER_NAME = "a tensor that has another name, which a later call would show"


def _value_of(variable: Variable) -> Any:
    return example_of(variables.built_node_of(variable))


class StoredTensors:
    def __init__(self, interpreter: Interpreter, merging: SideMerger) -> None:
        self._interpreter = interpreter
        self._aliases, self._differences = merging.aliases, merging.differences
        self._names: dict[Memory, set[Any]] = defaultdict(set)  # the sources of each input
        self._looks: list[tuple[Tensor, set[Aspect]]] = []

    def note_input(self, variable: Variable, source: Any) -> None:
        if fake.is_plain_example(value := _value_of(variable)):
            self._names[memory_of(value)].add(source)

    def note_look(self, tensor: Tensor, aspects: set[Aspect]) -> None:
        self._looks.append((tensor, aspects))

    def _memories(self, values: Iterable[Any]) -> set[Memory]:
        return set(map(self._aliases.memory, filter(fake.is_plain_example, values)))

    def shown_by_a_later_call(self) -> Iterator[tuple[Site, str]]:
        if not self._differences:
            return
        heap, nodes = self._interpreter.heap([]), list(self._interpreter.graph.nodes)
        stored = [_value_of(each) for each in heap.tensors()]
        if not self._differences.of(stored, *Aspect):
            return
        lost_names = self._lost_names(heap)
        replaced = {memory for memory, names in self._names.items() if names & lost_names}
        written = self._memories(x for node in nodes for x in effects.effects_of(node).written)
        seen = self._aspects_seen(nodes, replaced, written)
        hidden = self._differences.of(stored, *seen - {Aspect.IDENTITY})
        for record in map(effects.effects_of, nodes):
            hidden |= self._differences.hiding_an_error(record, replaced, self._memories(stored))
        yield from ((site, aspect.value) for site, aspect in hidden)
        shows_in_any = bool(written & replaced) or Aspect.IDENTITY in seen
        for memory, sites in self._shared_with_another_name(self._memories(stored), lost_names):
            if shows_in_any or (memory in written and memory in self._names):
                yield from ((site, _ANOTHER_NAME) for site in sites)

    def _lost_names(self, heap: Heap) -> set[Any]:
        places = heap.changed_places(self._interpreter.activation.attribute_at_the_start)
        changed = {
            variables.source_of(old)
            for old, new in places
            if variables.unwrapped(old) is not variables.unwrapped(new)
            and (_value_of(old) is None or _value_of(old) is not _value_of(new))
        }
        every = (name for names in self._names.values() for name in names)
        return {name for name in every if changed.intersection(variables.holders_of(name))}

    def _aspects_seen(self, nodes: Any, replaced: set[Memory], written: set[Memory]) -> set[Aspect]:
        """Of the replaced inputs, and of what is made from them."""
        reached, seen = set(replaced), set()
        for node in nodes:
            if not reached & self._memories(map(example_of, node.all_input_nodes)):
                continue
            value = example_of(node)
            reached |= self._memories(
                [*trees.tree_leaves(value), *effects.effects_of(node).written]
            )
            source = effects.source_of_view_or_copy(node, value)
            # A write beside a `reshape` or the like shows whether that has copied.
            if source and written & self._memories([example_of(source), value]):
                seen.add(Aspect.LAYOUT)
        for tensor, aspects in self._looks:
            memory = self._aliases.memory(tensor)
            inherited = aspects & {Aspect.LAYOUT, Aspect.GRADIENT} if memory in reached else set()
            seen |= aspects if memory in replaced else inherited
        return seen

    def _shared_with_another_name(
        self, stored: set[Memory], lost_names: set[Any]
    ) -> Iterator[tuple[Memory, frozenset[Site]]]:
        """Each memory that a stored merge could be, and that lives on beside it."""
        merged = {x: found for x in stored if (found := self._aliases.merged(x))}
        for of_merge, each in merged.items():
            others = {x for key, other in merged.items() if key != of_merge for x in other.could_be}
            for memory in each.could_be:
                if memory in stored | others or self._names.get(memory, set()) - lost_names:
                    yield memory, each.sites
