"""Keeps a result that backward is not called on out of the gradients.

Eager code skips its part of backward, as torch.compile does where a graph break lies between the
results. One graph runs that part with a gradient of zeros, and 0 times infinity is NaN.
"""

import functools
import operator

import torch
from torch import Tensor
from torch.fx import Graph, Node

from torchmask._compat import joint, symbols


def _is_gradient(node: Node) -> bool:
    value = node.meta.get("val")
    is_real = isinstance(value, Tensor) and value.is_floating_point()
    return is_real and not symbols.counts_in(value)


def gate_gradients(graph: Graph) -> None:
    """On the joint graph. Where gradients of different results meet, or leave the graph, each is
    zero if all of the incoming gradients that it comes from are."""
    tangents = joint.tangents_of(graph)
    if len(tangents) < 2 or not all(map(_is_gradient, tangents)):
        return
    tracer = joint.Tracer(graph)
    sources = {each: frozenset([each]) for each in tangents}

    @functools.cache
    def is_used(tangent: Node) -> Tensor:
        return (tracer.adopt(tangent) != 0).any()

    for node in list(graph.nodes):
        gradients = [each for each in node.all_input_nodes if each in sources]
        if not gradients or isinstance(node.meta.get("val"), symbols.SYMBOLIC):
            continue
        met = tangents if node.op == "output" else (x for each in gradients for x in sources[each])
        sources[node] = frozenset(met)
        for each in filter(_is_gradient, gradients):
            if sources[each] == sources[node] or each in tangents:
                continue
            with tracer.in_place_of(node, like=each):
                value = tracer.adopt(each)
                flags = [is_used(x).to(value.device) for x in sorted(sources[each])]
                gated = torch.where(functools.reduce(operator.or_, flags), value, 0)
            node.replace_input_with(each, tracer.node_of(gated))
