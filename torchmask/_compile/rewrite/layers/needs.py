"""Works back from the results to the rows that each value needs."""

import functools
import operator
from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from typing import Any, NamedTuple

from torch.fx import Node

from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compile.rewrite import row_calls
from torchmask._compile.rewrite.layers.attention import Attention, Mask, by_sequence, mask_of
from torchmask._compile.rewrite.layers.flow import Batch, Flow, Rows
from torchmask._compile.rewrite.layers.prelude import Prelude, Term, Unavailable
from torchmask._compile.rewrite.layers.readers import Reader
from torchmask._compile.rewrite.layers.row_shape import Axis, RowShape
from torchmask._ops import read_rows


class Need(IntEnum):
    """Each has the rows of those before it."""

    NONE = 0
    READ = 1  # those that any reader of the batch reads
    SEEN = 2  # and the keys that they see, and that those see in turn
    ALL = 3


class Tier(NamedTuple):
    """One set of packed rows."""

    batch: Batch
    need: Need


class Needs:
    def __init__(self, flow: Flow, prelude: Prelude, has_a_capacity: bool) -> None:
        self._has_a_capacity = has_a_capacity
        self._flow, self._prelude, self._timeline = flow, prelude, flow.timeline
        self.of: dict[Node, Need] = defaultdict(lambda: Need.NONE)
        self.blamed: dict[
            Node, Node
        ] = {}  # for a value that needs all rows, a call that reads them
        self._reads: dict[Batch, list[Callable[[], Term]]] = defaultdict(list)
        self._masks: dict[Batch, dict[Mask | None, None]] = defaultdict(dict)  # None is causal
        self._token_axes: dict[Batch, Axis] = {}
        for node in reversed(self._timeline.nodes):
            if node in self._timeline.live:
                self._visit(node)

    def _visit(self, node: Node) -> None:
        flow, need = self._flow, self.of[node] if node in self._flow.rows else Need.ALL
        operands = [each for each in row_calls.values_read_by(node) if flow.rows_of(each)]
        if attention := flow.attentions.get(node):
            return self._visit_attention(attention, node, need, operands)
        is_packed = node in flow.steps and need < Need.ALL
        for each in operands:
            if node in flow.items or (is_packed and each in flow.steps[node].carried):
                self._demand(each, need, node)
            elif is_packed:
                self._demand(each, Need.ALL, node)
            else:
                self._try(each, node, functools.partial(self._read, each, node, need))
        return None

    def _demand(self, operand: Node, need: Need, user: Node) -> None:
        source = self._timeline.source(operand)
        self.of[source] = max(self.of[source], need)
        if need is Need.ALL:
            self.blamed.setdefault(source, self.blamed.get(user, user))

    def _try(self, operand: Node, user: Node, find: Callable[[Rows], Need]) -> None:
        try:
            need = find(self._flow.rows[self._timeline.source(operand)])
        except Unavailable:
            need = Need.ALL
        self._demand(operand, need, user)

    def _read(self, operand: Node, user: Node, need: Need, rows: Rows) -> Need:
        reader, prelude = Reader(user, operand, rows, self._prelude), self._prelude
        term, reads = reader.rows_read(), self._reads[rows.batch.root]
        if user in self._flow.slices and need < Need.ALL:
            shape = self._flow.rows[user].shape
            prelude.sizes(shape.sizes)  # while it may still raise
            reads.append(
                lambda: reader.sliced(
                    prelude.call(RowShape.spread, shape, self.rows(self._tier_of(user)))
                )
            )
        else:
            reads.append(lambda: term)
        return Need.READ

    def _visit_attention(self, attention: Attention, node: Node, need: Need, operands: Any) -> None:
        given = attention.query, attention.key, attention.value
        mask = attention.fused.mask if attention.fused else None
        is_outer = node in (attention.nodes[0], attention.result)
        for each in operands:  # of the rest, such as a bias, all rows are read
            if each not in given or each is mask or not is_outer:
                self._demand(each, Need.ALL, node)
        if node is not attention.result:
            return
        if self._flow.rows_of(attention.query):
            self._demand(attention.query, need, node)
        for each, dim in ((attention.key, attention.key_dim), (attention.value, -2)):
            if self._flow.rows_of(each):
                self._try(each, node, functools.partial(self._see, attention, need, each, dim))

    def _see(self, attention: Attention, need: Need, keys: Node, dim: int, rows: Rows) -> Need:
        batch, shape, prelude = rows.batch.root, rows.shape, self._prelude
        axis, lead = _token_axis(shape, dim), example_of(attention.result).shape[:-2]
        if axis is None or not row_calls.same(example_of(keys).shape[:1], lead[:1]):
            raise Unavailable
        sizes, fused = prelude.sizes(shape.sizes), attention.fused
        queries = self._flow.rows.get(attention.result)
        is_within = queries is not None and queries.batch.root is batch
        if is_within and (need is Need.ALL or _token_axis(queries.shape, -2) != axis):  # type: ignore[union-attr]
            raise Unavailable
        if is_within and self._token_axes.setdefault(batch, axis) != axis:
            raise Unavailable
        if is_within and fused and fused.is_causal is True and fused.mask is None:
            self._masks[batch][None] = None
            return Need.SEEN
        term, lowest = mask_of(attention, prelude)
        sequences = sizes[1 - axis.number] if len(sizes) == 2 else 1
        scores = example_of(attention.on_scores[-1] if attention.on_scores else attention.result)
        term = prelude.call(by_sequence, term, sequences, prelude.sizes(scores.shape[:-2]))
        if is_within:
            self._masks[batch][Mask(term, lowest)] = None
            return Need.SEEN
        seen = prelude.call(_keys_seen, term, lowest, sizes, axis.number)
        self._reads[batch].append(lambda: seen)
        return Need.READ

    def tiers(self) -> dict[Node, Tier]:
        """Of the calls that run packed."""
        flow = self._flow
        calls = (each for each in flow.rows if each in flow.steps or each in flow.slices)
        packed = (each for each in calls if Need.NONE < self.of[each] < Need.ALL)
        return {each: self._tier_of(each) for each in packed}

    def _tier_of(self, node: Node) -> Tier:
        """With a capacity, fewer rows would take as many slots."""
        batch = self._flow.rows[node].batch.root
        return Tier(
            batch, Need.SEEN if self._has_a_capacity and self._masks[batch] else self.of[node]
        )

    def rows(self, tier: Tier) -> Term:
        """A mask with the sizes of the batch."""
        (batch, need), call = tier, self._prelude.call
        terms = dict.fromkeys(each() for each in self._reads[batch])
        read = call(
            read_rows.at_least_two, functools.reduce(functools.partial(call, operator.or_), terms)
        )
        if need is Need.READ:
            return read
        masks = [each for each in self._masks[batch] if each]
        given = [x.term for x in masks], [x.lowest for x in masks], None in self._masks[batch]
        return call(_with_keys, read, *given, self._token_axes[batch].number)


def _token_axis(shape: RowShape, dim: int) -> Axis | None:
    """If it lies at `dim`, and any other axis is outermost."""
    axis, others = shape.axis_at(dim), set(map(Axis, range(len(shape.sizes))))
    return axis if axis and others - {axis} <= {shape.dims[0][0]} else None


def _with_keys(read: Any, masks: Any, lowest: Any, is_causal: bool, token_axis: int) -> Any:
    by_sequence = read.movedim(token_axis, -1)
    seen = read_rows.with_keys(
        by_sequence.reshape(-1, by_sequence.shape[-1]), masks, lowest, is_causal
    )
    return seen.reshape(by_sequence.shape).movedim(-1, token_axis)


def _keys_seen(mask: Any, lowest: float, sizes: Any, token_axis: int) -> Any:
    """By any query."""
    seen = read_rows.keys_of_all_queries(mask, lowest)
    return (seen[0] if len(sizes) == 1 else seen.movedim(-1, token_axis)).expand(sizes)
