"""Reasons to keep a graph break that show only in dynamo's graph. Each yields its failures."""

import operator
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from torchmask._compat import symbols
from torchmask._compat.dynamo import example_of
from torchmask._compile.graph import (
    counts_of,
    is_in_place_operator,
    is_one,
    name_of,
    same_value,
    squeezed_dims,
)
from torchmask._compile.notes import USE_PACK, USE_STATIC, Failure, entry_at


def _nodes_with(counts: set[Any], nodes: list[Node]) -> list[Node]:
    """The first of them is the selection that the count comes from."""
    return [node for node in nodes if counts & counts_of(node)]


def counts_that_leave(module: GraphModule, nodes: list[Node]) -> Iterator[Failure]:
    graph = module.graph
    for node in [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]:
        if counts := symbols.counts_in(example_of(node)):
            sources = _nodes_with(counts, nodes)
            what = "the shape of a result" if isinstance(example_of(node), Tensor) else "a number"
            reason = f"{what} that leaves the graph depends on data"
            yield Failure(entry_at(sources[0] if sources else node, reason, USE_PACK), sources)


def squeezed_counts(nodes: list[Node]) -> Iterator[Failure]:
    """Tracing takes a squeezed count not to be 1, and leaves no record of that."""
    for node in nodes:
        for source, _ in squeezed_dims(node)[:1]:
            reason = "the result of squeeze has another rank if one position is selected"
            advice = f"Name the other dimensions, as in squeeze(1). Or: {USE_STATIC}"
            yield Failure(entry_at(node, reason, advice), _nodes_with(counts_of(source), nodes))


def writes_to_expanded_selections(nodes: list[Node]) -> Iterator[Failure]:
    """Eager code refuses most of these, but tracing cannot tell while a size depends on data."""
    for node in nodes:
        is_write = is_in_place_operator(node) or (name_of(node) or "").endswith("_")
        written = example_of(node.args[0]) if is_write and node.args else None
        if isinstance(written, Tensor) and (counts := symbols.counts_in(written)):
            dims = zip(written.stride(), written.shape, strict=True)
            if any(symbols.expression(stride) == 0 and not is_one(size) for stride, size in dims):
                reason = "an expanded selection is written to in place"
                entry = entry_at(node, reason, "clone() it first.")
                yield Failure(entry, _nodes_with(counts, nodes))


def unpadded_selections(nodes: list[Node]) -> Iterator[Failure]:
    """For a backend that does not get the fixed-shape pass."""
    seen: set[Any] = set()
    for node in nodes:
        if new := symbols.counts_in(example_of(node)) - seen:
            seen |= new
            reason = "this backend does not get the fixed-shape pass"
            yield Failure(entry_at(node, reason, 'Use backend="inductor" or "aot_eager".'), [])


def unproved_equalities(nodes: list[Node], shape_env: Any) -> Iterator[Failure]:
    """For such a backend too. Tracing takes a count to equal the size that it meets in an operator,
    where in eager code a single selected row would broadcast."""
    for count, size in symbols.replacements(shape_env).items():
        for selection in _nodes_with({count}, nodes)[:1]:
            if not _must_have_size(selection, size, nodes):
                reason = "tracing took this count to equal another size"
                yield Failure(entry_at(selection, reason, USE_STATIC), [selection])


def _must_have_size(selection: Node, size: Any, nodes: list[Node]) -> bool:
    if selection.target is not operator.getitem:
        return False
    mask = selection.args[1]
    for other in _nodes_with(symbols.counts_in(size), nodes)[:1]:  # the size is a count too
        is_selection = other is not selection and other.target is operator.getitem
        return is_selection and same_value(mask, other.args[1], max(selection, other))
    # An assignment of that many rows fails on any other count too.
    assignments = (node for node in nodes if node.target is operator.setitem)
    return any(same_value(mask, each.args[1], each) for each in assignments)
