"""Adds calls to dynamo's graph. AOT autograd traces through the functions that they name."""

from typing import Any

from torch.fx import Node

from torchmask._compile.ir import effects

_INHERITED = ("stack_trace", "nn_module_stack", "source_fn_stack")


def call_before(node: Node, target: Any, *args: Any) -> Node:
    """Of a function, or of a method by its name, that writes nothing."""
    with node.graph.inserting_before(node):
        add = node.graph.call_method if isinstance(target, str) else node.graph.call_function
        made = add(target, args)
    made.meta = {key: each for key, each in node.meta.items() if key in _INHERITED}
    effects.declare_pure(made, like=node)
    return made


def replace_call(node: Node, target: Any, *args: Any) -> None:
    node.op = "call_method" if isinstance(target, str) else "call_function"
    node.target, node.args, node.kwargs = target, args, {}
