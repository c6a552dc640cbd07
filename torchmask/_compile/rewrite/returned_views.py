"""Results that are views, where a copy must take their place."""

from collections import Counter

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat.dynamo import fx_nodes
from torchmask._compat.dynamo.fx_nodes import example_of
from torchmask._compat.runtime import fake
from torchmask._compat.runtime.writes import memory_of
from torchmask._compile.ir.calls import is_a_view_at_a_count
from torchmask._compile.ir.program import Program


def copy_views_at_a_count(program: Program) -> None:
    """A graph cannot return one. A copy is as good, unless the caller has that memory too."""
    if not program.options.static:
        return
    graph, output = program.module.graph, program.module.graph.output_node()
    ends = map(example_of, [*graph.find_nodes(op="placeholder"), *output.all_input_nodes])
    holders = Counter(map(memory_of, filter(fake.is_plain_example, ends)))
    for node in output.all_input_nodes:
        if is_a_view_at_a_count(value := example_of(node)) and holders[memory_of(value)] == 1:
            _return_a_copy(node)


def copy_views_of_inputs(program: Program) -> None:
    """AOT autograd would make them anew by the examples' strides, which no program checks."""
    if not program.options.exports:
        return
    graph = program.module.graph
    inputs = filter(fake.is_plain_example, map(example_of, graph.find_nodes(op="placeholder")))
    memories = set(map(memory_of, inputs))
    for node in graph.output_node().all_input_nodes:
        value = example_of(node)
        if fake.is_plain_example(value) and memory_of(value) in memories:
            _return_a_copy(node)
    program.module.recompile()


def _return_a_copy(node: Node) -> None:
    output = node.graph.output_node()
    with node.graph.inserting_before(output):
        copy = node.graph.call_function(_copy_with_its_gradient, (node,))
    fx_nodes.describe_as_a_copy(copy, node)
    output.replace_input_with(node, copy)


@torch.enable_grad()
def _copy_with_its_gradient(x: Tensor) -> Tensor:
    return x.clone()
