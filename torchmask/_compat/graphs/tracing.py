"""Traces tensor code into the joint graph. It imports inductor."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Graph, Node, Proxy
from torch.fx.experimental import proxy_tensor

from torchmask._compat.graphs import compilers, symbols
from torchmask._strides import dense_in_order

# What the partitioner and error messages read from a node.
_INHERITED = ("partitioner_tag", "recompute", "ac_graph_id", "stack_trace", "seq_nr", "custom")


def _plain(size: Any) -> Any:
    return (
        int(size.node.expr)
        if isinstance(size, torch.SymInt) and size.node.expr.is_Integer
        else size
    )


class Tracer:
    """Appends what ordinary tensor code does to a graph."""

    def __init__(self, graph: Graph) -> None:
        values = (node.meta.get("val") for node in graph.nodes)
        self._fake_mode = next(each.fake_mode for each in values if hasattr(each, "fake_mode"))
        self.graph, self.shape_env = graph, self._fake_mode.shape_env
        self._tracer = proxy_tensor._GraphAppendingTracerEx(graph)
        self._tracer.symnode_tracker = proxy_tensor._SymNodeDict()  # that of 2.11 takes no SymInt
        self._mode = proxy_tensor.ProxyTorchDispatchMode(self._tracer, "real")
        self._decompositions = compilers.decompositions()

    def value_of(self, node: Node) -> Any:
        """A value that stands for an existing node."""
        value = original = node.meta["val"]
        if isinstance(value, Tensor):  # nodes may share one
            with proxy_tensor.disable_proxy_modes_tracing(), self._fake_mode:
                # A count that was taken to equal a constant is still a SymInt, which has no node.
                sizes, strides = (
                    [_plain(each) for each in x] for x in (value.shape, value.stride())
                )
                value = value.detach().as_strided(sizes, strides, _plain(value.storage_offset()))
        if isinstance(value, (Tensor, torch.SymInt, torch.SymFloat, torch.SymBool)):
            meta = dict(node.meta)
            proxy = Proxy(node, self._tracer)
            proxy_tensor.track_tensor_tree(value, proxy, constant=None, tracer=self._tracer)
            node.meta = meta | {"val": original}
        return value

    def node_of(self, value: Tensor) -> Node:
        return proxy_tensor.get_proxy_slot(value, self._tracer).proxy.node

    @contextlib.contextmanager
    def inserting_before(self, node: Node, like: Node) -> Iterator[None]:
        """New nodes go before `node`, and into the same half of the graph as `like`."""
        last = node.prev
        with (
            self.graph.inserting_before(node),
            self._fake_mode,
            self._mode,
            proxy_tensor.decompose(self._decompositions),
            torch.no_grad(),
            torch._C._DisableAutocast(),
            enable_python_dispatcher(),
        ):
            yield
        inherited = {key: like.meta[key] for key in _INHERITED if key in like.meta}
        while (last := last.next) is not node:
            last.meta |= inherited


def remove_copy(node: Node) -> None:
    """Its readers get its first argument, or a clone if that is laid out otherwise."""
    source: Any = node.args[0]
    wanted, given = node.meta["val"], source.meta["val"]
    if _placement(wanted) != _placement(given):
        tracer = Tracer(node.graph)
        with tracer.inserting_before(node, like=node):
            source = tracer.node_of(with_strides_of(wanted, tracer.value_of(source).clone()))
    node.replace_all_uses_with(source)
    node.graph.erase_node(node)


def _placement(tensor: Tensor) -> list[Any]:
    sizes = zip(tensor.shape, tensor.stride(), strict=True)
    return [symbols.expression(step) for size, step in sizes if symbols.expression(size) != 1]


def with_strides_of(traced: Tensor, tensor: Tensor) -> Tensor:
    """Later views were traced for these strides."""
    wanted = [symbols.expression(each) for each in traced.stride()]
    if (
        symbols.counts_in(wanted)
        or 0 in wanted
        or wanted == list(map(symbols.expression, tensor.stride()))
    ):
        return tensor
    order = sorted(range(traced.dim()), key=lambda dim: -symbols.hint(traced.stride(dim)))
    return dense_in_order(tensor, order)
