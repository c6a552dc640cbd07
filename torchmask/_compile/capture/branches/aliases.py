"""Finds the merges that lose an alias which the program goes on to rely on.

After `y = x if c else 2 * x`, eager code may have one tensor where the graph has two. That shows
only if one is written in place, and the other is used afterwards.
"""

import itertools
from collections.abc import Iterable
from typing import Any, NamedTuple

from torch import Tensor
from torch.fx import Graph, Node

from torchmask._compat.dynamo.frames import Site
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.runtime import fake
from torchmask._compat.runtime.writes import Memory, memory_of


class Merged(NamedTuple):
    tensor: Tensor  # kept, so that its memory is not given to another
    could_be: frozenset[Memory]
    sites: frozenset[Site]
    time: int


class _Copy(NamedTuple):
    local: Tensor
    outer: Tensor
    memory: Memory  # outside all sides


class Aliases:
    def __init__(self) -> None:
        self._clock = itertools.count(1)
        self._outer: dict[Memory, _Copy] = {}  # by the memory of each side's copy
        self._merged: dict[Memory, Merged] = {}
        self._uses: list[tuple[int, Node, Memory]] = []
        self._writes: list[tuple[int, Node, Memory]] = []

    @property
    def is_watching(self) -> bool:
        return bool(self._merged)

    def memory(self, tensor: Tensor) -> Memory:
        """A side's copy is written back, so it counts as the outer tensor."""
        memory = memory_of(tensor)
        return self._outer[memory].memory if memory in self._outer else memory

    def _could_be(self, memory: Memory) -> frozenset[Memory]:
        return self._merged[memory].could_be if memory in self._merged else frozenset([memory])

    def _sites(self, *memories: Memory) -> frozenset[Site]:
        return frozenset(
            x for each in memories if each in self._merged for x in self._merged[each].sites
        )

    def is_merged(self, tensor: Tensor) -> bool:
        return self.memory(tensor) in self._merged

    def merged(self, memory: Memory) -> Merged | None:
        return self._merged.get(memory)

    def original(self, tensor: Tensor) -> Tensor:
        """The outer tensor that a side's copy stands for. Any other is itself."""
        copy = self._outer.get(memory_of(tensor))
        return self.original(copy.outer) if copy and copy.local is tensor else tensor

    def is_in_a_copy(self, tensor: Tensor) -> bool:
        return memory_of(tensor) in self._outer

    def note_copy(self, copy: Tensor, outer: Tensor) -> None:
        self._outer[memory_of(copy)] = _Copy(copy, outer, self.memory(outer))

    def note_merge(self, node: Node, sources: Iterable[Tensor], site: Site) -> None:
        memories, time = [self.memory(each) for each in sources], next(self._clock)
        could_be = frozenset(x for each in memories for x in self._could_be(each))
        merged = Merged(example_of(node), could_be, self._sites(*memories) | {site}, time)
        self._merged[memory_of(merged.tensor)] = merged
        self._uses += [(time, node, each) for each in memories]

    def note_call(self, node: Node, operands: list[Any], written: Iterable[Tensor]) -> None:
        time = next(self._clock)
        for notes, tensors in ((self._uses, operands), (self._writes, written)):
            notes += [(time, node, self.memory(x)) for x in tensors if fake.is_plain_example(x)]

    def sites_between(self, a: Tensor, b: Tensor) -> frozenset[Site]:
        """The branches after which eager code may have one tensor for these two."""
        first, second = self.memory(a), self.memory(b)
        may_meet = first != second and self._could_be(first) & self._could_be(second)
        return self._sites(first, second) if may_meet else frozenset()

    def sites_to_blame(self, graph: Graph) -> set[Site]:
        last_use = {memory: time for time, node, memory in self._uses if not fake.is_erased(node)}
        ends = (*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes)
        for value in filter(fake.is_plain_example, map(example_of, ends)):
            last_use[self.memory(value)] = next(self._clock)
        blamed: set[Site] = set()
        for time, node, written in self._writes:
            could_be = self._could_be(written)
            others = [
                x
                for x, merged in self._merged.items()
                if merged.time < time and merged.could_be & could_be
            ]
            for other in {*others, *could_be} - {written}:
                if last_use.get(other, 0) >= time and not fake.is_erased(node):
                    blamed |= self._sites(written, other)
        return blamed
