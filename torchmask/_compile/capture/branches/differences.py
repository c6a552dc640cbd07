"""Follows the aspects in which a merged tensor, and what is made of it, is not eager code's."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import sympy
import torch
from torch import Tensor, nn
from torch.fx import Node

from torchmask._compat.dynamo.frames import Site
from torchmask._compat.graphs import symbols
from torchmask._compat.runtime import fake, trees
from torchmask._compat.runtime.writes import Memory
from torchmask._compile.capture.branches.aliases import Aliases
from torchmask._compile.capture.branches.observable import Aspect
from torchmask._compile.ir import effects
from torchmask._compile.operators.table import facts_of
from torchmask._strides import dense_strides

Difference = tuple[Site, Aspect]
_VIEWS = torch.ops.aten.view, torch.ops.aten.view_as_complex
_LARGE = sympy.Integer(1021)


def _as_number(size: Any) -> Any:
    """Each side has its own symbols for the counts, so all of those stand for one number."""
    return symbols.expression(size).xreplace(dict.fromkeys(symbols.counts_in(size), _LARGE))


def _layout_of(tensor: Tensor) -> Any:
    steps = [_as_number(each) for each in (*tensor.stride(), tensor.storage_offset())]
    return steps, tensor.is_conj(), tensor.is_neg()


def aspects_that_differ(tensors: list[Tensor]) -> set[Aspect]:
    """Of those that show in a traced value."""
    readers = {Aspect.LAYOUT: _layout_of, Aspect.GRADIENT: lambda x: x.requires_grad}
    return {x for x, read in readers.items() if any(read(tensors[0]) != read(y) for y in tensors)}


def aspects_lost_by_a_copy(tensor: Tensor, aliases: Aliases) -> set[Aspect]:
    """For one that may be a side's copy of an outer tensor, or a view of that."""
    original = aliases.original(tensor)
    found = {Aspect.ORIGIN} if aliases.is_in_a_copy(tensor) else set()
    if original is not tensor:
        found |= {Aspect.IDENTITY, *[Aspect.TYPE] * isinstance(original, nn.Parameter)}
    return found


def _has_an_order(tensor: Tensor) -> bool:
    return sum(symbols.expression(size) != 1 for size in tensor.shape) > 1


def _is_row_major(tensor: Tensor) -> bool:
    dense = dense_strides(tensor.shape, range(tensor.dim()))
    pairs = zip(tensor.stride(), dense, tensor.shape, strict=True)
    return all(_as_number(n) == 1 or _as_number(a) == _as_number(b) for a, b, n in pairs)


class Differences:
    def __init__(self, aliases: Aliases) -> None:
        self._aliases = aliases
        self._by_memory: dict[Memory, set[Difference]] = defaultdict(set)
        self._view_or_copy: dict[Memory, set[Difference]] = defaultdict(set)  # as a layout decides
        self._may_fail: dict[tuple[Memory, str], set[Difference]] = {}  # a view, or a write
        self._alive: list[Tensor] = []  # so that their memory is not given to another
        self.relied_on: set[Difference] = set()  # by a node

    def __bool__(self) -> bool:
        return bool(self._by_memory)

    def note(self, tensor: Tensor, found: Iterable[Difference]) -> None:
        if found := set(found):
            self._by_memory[self._aliases.memory(tensor)] |= found
            self._alive.append(tensor)

    def note_strides(self, merged: Tensor, sources: list[Tensor], site: Site) -> None:
        """Eager code may raise for one side's strides, where the merged ones do."""
        memory, layout = self._aliases.memory(merged), {(site, Aspect.LAYOUT)}
        if any(not _is_row_major(x) for x in sources):
            self._may_fail[memory, "view"] = layout
        if any(0 in map(symbols.expression, x.stride()) for x in sources):
            self._may_fail[memory, "write"] = layout

    def of(self, values: Iterable[Any], *aspects: Aspect) -> set[Difference]:
        tensors = filter(fake.is_plain_example, values if self._by_memory else ())
        found = (self._by_memory.get(self._aliases.memory(each), ()) for each in tensors)
        return {x for each in found for x in each if x[1] in aspects}

    def hiding_an_error(
        self, record: effects.Effects, operands: set[Memory], merged: set[Memory]
    ) -> set[Difference]:
        """Those of `merged`, if a call that views or writes `operands` were given them instead."""
        viewed = [x.arguments["self"] for x in record.calls if x.op.overloadpacket in _VIEWS]
        found: set[Difference] = set()
        for use, tensors in (("view", viewed), ("write", record.written)):
            if any(
                self._aliases.memory(x) in operands for x in filter(fake.is_plain_example, tensors)
            ):
                found = found.union(*(self._may_fail.get((each, use), ()) for each in merged))
        return found

    def follow(self, node: Node, operands: list[Any], result: Any) -> None:
        if not self._by_memory:
            return
        record = effects.effects_of(node)
        written = list(filter(fake.is_plain_example, record.written))
        layouts, gradients = (self.of(operands, x) for x in (Aspect.LAYOUT, Aspect.GRADIENT))
        for each in written:
            self.relied_on |= self._view_or_copy.get(self._aliases.memory(each), set())
            self.note(each, gradients if each.requires_grad else ())
        for memory in map(self._aliases.memory, filter(fake.is_plain_example, operands)):
            self.relied_on |= self.hiding_an_error(record, {memory}, {memory})
        if any(facts_of(each.op).reads_storage for each in record.calls):
            self.relied_on |= layouts
        for each in filter(fake.is_plain_example, () if written else trees.tree_leaves(result)):
            self.note(each, gradients if each.requires_grad else ())
            self.note(each, layouts if _has_an_order(each) else ())
        if layouts and effects.source_of_view_or_copy(node, result):
            self._alive.append(result)
            for each in filter(fake.is_plain_example, (result, *operands[:1])):
                self._view_or_copy[self._aliases.memory(each)] |= layouts
