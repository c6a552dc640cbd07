"""Looks through a graph that dynamo captured for what later stages could no longer see."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node

from torchmask._compat import aot, dynamo, fake, joint, symbols
from torchmask._compat.dynamo import example_of
from torchmask._compile.graph import is_in_place_operator, is_one, name_of, same_value
from torchmask._compile.notes import USE_PACK, USE_STATIC, Entry, entry_at

Failure = tuple[Entry, list[Node]]
_DIVISIONS = (operator.truediv, operator.floordiv, operator.mod)


def counts_of(node: Any) -> set[Any]:
    return symbols.counts_in(example_of(node))


def _origins(nodes: list[Node], counts: set[Any]) -> list[Node]:
    """The nodes whose result has one of `counts`, or had before it was replaced."""
    return [node for node in nodes if counts & (counts_of(node) | first_counts(node))]


def first_counts(node: Node) -> set[Any]:
    """The counts in a result's shape, before any was taken to equal something else."""
    found = set()
    for value in joint.leaves(example_of(node)):
        for size in value.shape if isinstance(value, Tensor) else [value]:
            if isinstance(size, symbols.SYMBOLIC):
                found |= symbols.counts_in(symbols.original_expression(size))
    return found


def leaving_the_graph(module: GraphModule, nodes: list[Node]) -> Iterator[Failure]:
    graph = module.graph
    for node in [*graph.find_nodes(op="placeholder"), *graph.output_node().all_input_nodes]:
        if counts := counts_of(node):
            origins = _origins(nodes, counts)
            what = "the shape of a result" if isinstance(example_of(node), Tensor) else "a number"
            reason = f"{what} that leaves the graph depends on data"
            yield entry_at(origins[0] if origins else node, reason, USE_PACK), origins


def _squeezed_counts(node: Node) -> list[Any]:
    if name_of(node) not in ("squeeze", "squeeze_"):
        return []
    operands: Any = [*node.args, *node.kwargs.values()]
    shape = example_of(operands[0]).shape
    dims = joint.leaves([example_of(each) for each in operands[1:]]) or range(len(shape))
    return [shape[dim] for dim in dims if shape and symbols.counts_in(shape[dim])]


def squeezes(nodes: list[Node]) -> Iterator[Failure]:
    """Tracing takes a count not to be 1, and leaves no record of that."""
    for node in nodes:
        if counts := symbols.counts_in(_squeezed_counts(node)):
            reason = "the result of squeeze has another rank if one position is selected"
            advice = f"Name the other dimensions, as in squeeze(1). Or: {USE_STATIC}"
            yield entry_at(node, reason, advice), _origins(nodes, counts)


def assume_no_squeezed_count_is_one(nodes: list[Node]) -> None:
    for node in nodes:
        for size in _squeezed_counts(node):
            symbols.assume(size != 1)


def writes_to_expanded(nodes: list[Node]) -> Iterator[Failure]:
    """Eager code refuses most of these, but tracing cannot tell while a size depends on data."""
    for node in nodes:
        if not (node.args and (is_in_place_operator(node) or (name_of(node) or "").endswith("_"))):
            continue
        value = example_of(node.args[0])
        if isinstance(value, Tensor) and (counts := counts_of(node.args[0])):
            dims = zip(value.stride(), value.shape, strict=True)
            if any(is_one(stride + 1) and not is_one(size) for stride, size in dims):
                reason = "an expanded selection is written to in place"
                yield entry_at(node, reason, "clone() it first"), _origins(nodes, counts)


def unproved_equalities(nodes: list[Node], shape_env: Any) -> Iterator[Failure]:
    """For a graph that is not padded. In eager code, one selected row would broadcast."""
    for count, other in symbols.replacements(shape_env).items():
        own, others = (
            next(iter(_origins(nodes, each)), None) for each in ({count}, other.free_symbols)
        )
        if own is None:
            continue
        index = own.args[1] if own.target is operator.getitem else None
        assignments = (node for node in nodes if node.target is operator.setitem)
        if others is not None and symbols.counts_in(other):
            later = max(own, others)
            proved = others.target is own.target and same_value(index, others.args[1], later)
        else:  # an assignment of that many rows fails on any other count too
            proved = any(same_value(index, each.args[1], each) for each in assignments)
        if index is None or not proved:
            yield entry_at(own, "tracing took this count to equal another size", USE_STATIC), [own]


def _check_selection(selected: Any) -> None:
    """True by itself. It keeps the selection alive, for the fixed-shape pass to check its count."""
    first = joint.leaves(selected)[0].detach()
    dynamo.assert_on_device(first.flatten()[:0].sum() == 0, "unreachable")


def _check_item(tensor: Tensor, value: Any) -> None:
    dynamo.assert_on_device(tensor == value, f"torchmask: a number in a tensor is not {value}")


def _check_divisor(divisor: Any, device: torch.device) -> None:
    dynamo.assert_on_device(
        torch.scalar_tensor(divisor, dtype=torch.float64, device=device) != 0, "division by zero"
    )


def keep_checks(nodes: list[Node], shape_env: Any) -> None:
    """Makes operators of the checks on counts that would otherwise vanish with the count."""
    replaced = set(symbols.replacements(shape_env))
    devices: dict[Any, torch.device] = {}
    for node in nodes:
        operands = [example_of(each) for each in node.all_input_nodes]
        tensors = [each for each in operands if isinstance(each, Tensor)]
        new = first_counts(node) - set(devices)
        if new and tensors:
            devices |= dict.fromkeys(new, tensors[0].device)
        value, graph = example_of(node), node.graph
        with graph.inserting_after(node):
            if new & replaced and isinstance(value, symbols.SYMBOLIC):
                known = symbols.expression(value)
                if not tensors or known.free_symbols:
                    continue
                number = bool(known) if isinstance(value, torch.SymBool) else int(known)
                check = graph.call_function(_check_item, (node.args[0], number))
            elif new & replaced:
                check = graph.call_function(_check_selection, (node,))
            elif (
                node.target in _DIVISIONS
                and isinstance(value, symbols.SYMBOLIC)
                and (counts := counts_of(node.args[1]) & set(devices))
            ):
                check = graph.call_function(_check_divisor, (node.args[1], devices[counts.pop()]))
            else:
                continue
        check.meta["stack_trace"] = node.meta.get("stack_trace")


def masks_in(node: Node) -> list[Node]:
    """The masks that a call selects or writes with."""
    indexes = node.target in (operator.getitem, operator.setitem) and isinstance(
        example_of(node.args[0]), Tensor
    )
    if not (indexes or (name_of(node) or "").startswith(("masked_s", "index_put"))):
        return []
    given = joint.leaves(node.args[1] if len(node.args) > 1 else dict(node.kwargs))
    return [
        each
        for each in given
        if getattr(example_of(each), "dtype", None) in (torch.bool, torch.uint8)
    ]


def keep_copies_of_inputs(graph: Graph) -> None:
    """Autograd copies an input that is written to. Backward must not make that copy again."""
    for copy in graph.find_nodes(op="call_function", target=torch.ops.aten.clone.default):
        if copy.all_input_nodes[0].op == "placeholder":
            aot.forbid_recomputing(copy)


def keep_masks_for_backward(nodes: list[Node]) -> None:
    """Eager code saves a mask. Computed again, it would see later writes to what it came from."""
    pending = [mask for node in nodes for mask in masks_in(node)]
    while pending:
        mask = pending.pop()
        value = example_of(mask)
        bases = [
            each
            for each in mask.all_input_nodes
            if isinstance(example_of(each), Tensor) and fake.share_storage(value, example_of(each))
        ]
        pending += bases
        if mask.op != "placeholder" and not bases:
            aot.forbid_recomputing(mask)
