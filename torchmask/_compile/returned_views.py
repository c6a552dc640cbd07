"""Results that are views, where a copy must take their place."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchmask._compat import fake, symbols
from torchmask._compat.dynamo import example_of
from torchmask._compat.writes import memory_of


def is_a_view_at_a_count(value: Any) -> bool:
    """As `x[x.argmax()]` is."""
    has_counts = fake.is_plain_example(value) and symbols.counts_in(value)
    return bool(has_counts) and not symbols.counts_in(value.shape)


def copy_views_at_a_count(graph: Graph) -> None:
    """A graph cannot return one. A copy is as good, unless the caller has that memory too."""
    output = graph.output_node()
    ends = map(example_of, [*graph.find_nodes(op="placeholder"), *output.all_input_nodes])
    holders = Counter(map(memory_of, filter(fake.is_plain_example, ends)))
    for node in output.all_input_nodes:
        if is_a_view_at_a_count(value := example_of(node)) and holders[memory_of(value)] == 1:
            _return_a_copy(node)


def copy_views_of_inputs(graph: Graph) -> None:
    """AOT autograd would make them anew by the examples' strides, which no program checks."""
    inputs = filter(fake.is_plain_example, map(example_of, graph.find_nodes(op="placeholder")))
    memories = set(map(memory_of, inputs))
    for node in graph.output_node().all_input_nodes:
        value = example_of(node)
        if fake.is_plain_example(value) and memory_of(value) in memories:
            _return_a_copy(node)


def _return_a_copy(node: Node) -> None:
    output = node.graph.output_node()
    with node.graph.inserting_before(output):
        copy = node.graph.call_function(_copy_with_its_gradient, (node,))
    copy.meta = node.meta | {"example_value": example_of(node).clone()}
    copy.meta.pop("unbacked_bindings", None)
    output.replace_input_with(node, copy)


@torch.enable_grad()
def _copy_with_its_gradient(x: Tensor) -> Tensor:
    return x.clone()
