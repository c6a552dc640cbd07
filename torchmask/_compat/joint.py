"""AOT autograd's joint graph of forward and backward: getting at it, and tracing code into it.

Only there are backward formulas ordinary operators. It imports inductor.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch._inductor.lowering  # its decomposition of max pooling takes this to be loaded
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.backends.debugging import boxed_nop
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput, PlainAOTInput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch._inductor.decomposition import select_decomp_table
from torch.fx import Graph, GraphModule, Node, Proxy
from torch.fx.experimental import proxy_tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves

from torchmask._compat import symbols
from torchmask._compat.faults import own_code
from torchmask._compat.features import Feature, is_on

leaves = tree_leaves
aten = torch.ops.aten
Transform = Callable[[Graph], None]

# Operators with private names that the rules have to know.
COPY_INTO = aten.copy_.default
ASSERT = aten._assert_async.msg
ITEM = aten._local_scalar_dense.default
SIZE_ASSERTS = (
    aten._assert_scalar.default,
    aten.sym_constrain_range_for_size.default,
    aten.sym_constrain_range.default,
)
UNCHECKED_VIEW, UNCHECKED_INDEX = aten._unsafe_view, aten._unsafe_index
UNCHECKED_PUT, MASKED_PUT = aten._unsafe_index_put, aten._unsafe_masked_index_put_accumulate
MASKED_INDEX, CONVERT, CHECK_METADATA = (
    aten._unsafe_masked_index,
    aten._to_copy,
    aten._assert_tensor_metadata,
)

_AROUND_TRACED_FLOATS = (
    aten.scalar_tensor.default,
    aten.reshape.default,
    torch.ops.prims.convert_element_type.default,
)
# What the partitioner and error messages read from a node.
_INHERITED = ("partitioner_tag", "recompute", "ac_graph_id", "stack_trace", "seq_nr", "custom")


class _Pass(CustomGraphPass):
    def __init__(self, earlier: list[Any], transform: Transform, key: Any) -> None:
        self.earlier, self.transform, self.key = earlier, transform, key

    def __call__(self, graph: Graph) -> None:
        for each in self.earlier:
            each(graph)
        with own_code():
            self.transform(graph)

    def uuid(self) -> Any:
        """None, which turns caching off, if a pass of the user's has none."""
        keys = [each.uuid() if isinstance(each, CustomGraphPass) else None for each in self.earlier]
        return None if None in keys else repr((keys, self.key))

    def __deepcopy__(self, memo: Any) -> "_Pass":
        return self


def with_inductor(compiler: Any, first: Transform, last: Transform, key: Any) -> Callable[..., Any]:
    """`compiler`, from resolve_backend, with `first` and `last` around inductor's own passes on the
    joint graph. Each runs after any such pass of the user's. `key` joins the caches' keys."""
    for name, transform in (("joint_custom_pre_pass", first), ("joint_custom_post_pass", last)):
        given = compiler.config.get(name, getattr(torch._inductor.config, name)) or []
        earlier = list(given) if isinstance(given, (list, tuple)) else [given]
        compiler.config[name] = _Pass(earlier, transform, key)
    if not is_on(Feature.CUDA_ASSERTS):
        compiler.config["assert_indirect_indexing"] = True
    return compiler


def _decompositions() -> dict[Any, Any]:
    """Inductor's, so that one set of rules serves both backends, but with eager random numbers."""
    with torch._inductor.config.patch(fallback_random=True):
        return select_decomp_table()


def _interpreted(module: GraphModule, inputs: Any) -> Any:
    """A real tensor may have other strides than its fake one, so a view must be free to copy."""
    for view in (aten.view.default, UNCHECKED_VIEW.default):
        for node in module.graph.find_nodes(op="call_function", target=view):
            node.target = aten.reshape.default
    module.recompile()
    return boxed_nop(module, inputs)


def with_aot_eager(first: Transform, last: Transform) -> Callable[..., Any]:
    @own_code()
    def transformed(module: GraphModule) -> GraphModule:
        first(module.graph)
        last(module.graph)
        module.recompile()
        return module

    return aot_autograd(
        fw_compiler=_interpreted,
        inference_compiler=lambda module, inputs: _interpreted(transformed(module), inputs),
        partition_fn=lambda module, *args, **kwargs: min_cut_rematerialization_partition(
            transformed(module), *args, **kwargs
        ),
        decompositions=_decompositions(),
        keep_inference_input_mutations=True,
    )


def is_backward(node: Node) -> bool:
    return node.meta.get("partitioner_tag") in ("is_backward", "must_be_in_backward")


def has_lost_its_tags(node: Node) -> bool:
    """torch makes arithmetic with a traced float anew, as bare nodes, from the float's tensor."""
    is_pointwise = torch.Tag.pointwise in getattr(node.target, "tags", ())
    is_made_anew = is_pointwise or node.target in _AROUND_TRACED_FLOATS
    return is_made_anew and not node.meta.get("stack_trace") and not is_backward(node)


def tangents_of(graph: Graph) -> list[Node]:
    """The incoming gradients. A graph without backward has none."""
    inputs = graph.find_nodes(op="placeholder")
    return [each for each in inputs if each.meta["desc"].is_tangent()]


def gradients_of_inputs(graph: Graph) -> dict[int, Node]:
    """By the position of the input in dynamo's graph."""
    output = graph.output_node()
    results = zip(leaves(output.meta.get("desc")), leaves(output.args), strict=False)
    inputs = ((getattr(kind, "grad_of", None), node) for kind, node in results if node)
    return {each.idx: node for each, node in inputs if isinstance(each, PlainAOTInput)}


def written_inputs(graph: Graph) -> list[Node]:
    """Written by a copy at the end of the graph, or by autograd from one of the graph's results."""
    copied = {each.args[0] for each in graph.find_nodes(op="call_function", target=COPY_INTO)}
    results = leaves(graph.output_node().meta.get("desc"))
    returned = [each.mutated_input for each in results if isinstance(each, InputMutationAOTOutput)]
    inputs = graph.find_nodes(op="placeholder")
    return [each for each in inputs if each in copied or each.meta.get("desc") in returned]


def copy_in_forward(node: Node) -> Node:
    """Adds a copy of `node` right after it, or after the inputs."""
    graph, value = node.graph, node.meta["val"]
    is_input = node.op == "placeholder"
    with graph.inserting_after(graph.find_nodes(op="placeholder")[-1] if is_input else node):
        copy = graph.call_function(aten.clone.default, (node,))
    with value.fake_mode, enable_python_dispatcher():
        copy.meta.update(val=value.clone(), partitioner_tag="must_be_in_forward")
    return copy


def read_in_forward(node: Node) -> None:
    """The partitioner heeds a request to save a value only if forward needs it. This check costs
    nothing, and inductor removes it afterwards."""
    with node.graph.inserting_after(node):
        reader = node.graph.call_function(CHECK_METADATA.default, (node,))
    reader.meta.update(val=None, partitioner_tag="must_be_in_forward")


def retyped(traced: Any, **device_or_dtype: Any) -> Tensor:
    """A traced value with the same sizes and strides."""
    with traced.fake_mode, enable_python_dispatcher():
        return traced.new_empty_strided(traced.shape, traced.stride(), **device_or_dtype)


def viewed_like(traced: Any, base: Tensor) -> Tensor:
    with traced.fake_mode, enable_python_dispatcher():
        return base.as_strided(traced.shape, traced.stride(), traced.storage_offset())


def move_constant(node: Node, device: torch.device) -> None:
    """Under a name of its own, since other nodes may read the same one."""
    module, name = node.graph.owning_module, f"{node.target}_on_{device.type}"
    with _disable_current_modes():
        setattr(module, name, getattr(module, str(node.target)).to(device))
    node.target = name


def remove_copy(node: Node) -> None:
    """Its readers get its first argument, or a clone if that is laid out otherwise."""
    source: Any = node.args[0]
    wanted, given = node.meta["val"], source.meta["val"]
    if _placement(wanted) != _placement(given):
        tracer = Tracer(node.graph)
        with tracer.in_place_of(node, like=node):
            source = tracer.node_of(with_strides_of(wanted, tracer.adopt(source).clone()))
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
    return (
        tensor.permute(order).contiguous().permute([order.index(dim) for dim in range(len(order))])
    )


def tag(node: Node, name: str, value: Any) -> None:
    """Marks a node of dynamo's graph, and with it all that it becomes in the joint graph."""
    node.meta["custom"] = {**node.meta.get("custom", {}), name: value}


def tag_of(node: Node, name: str) -> Any:
    return node.meta.get("custom", {}).get(name)


def _name_of(target: Any) -> str:
    return str(getattr(target, "__name__", target)).split(".")[0]


def called_as(node: Node) -> str:
    """The name of the function or module that the user called, of which `node` is a part."""
    return _name_of((node.meta.get("source_fn_stack") or [("", "")])[-1][1])


def function_of(node: Node) -> str:
    """The name of what a node of dynamo's graph calls."""
    is_a_namesake = (getattr(node.target, "__module__", None) or "").startswith("torch.masked")
    return "masked." * is_a_namesake + _name_of(node.target)


def running_tag(name: str) -> Any:
    """Of the node of dynamo's graph that AOT autograd is tracing."""
    return torch.fx.traceback.get_current_meta().get("custom", {}).get(name)


def running_formula() -> str | None:
    """The name of the autograd node whose backward is being traced, such as MmBackward."""
    formula = torch._C._current_autograd_node()
    return formula.name().rstrip("0123456789") if formula else None


def written_as(node: Node) -> str:
    """The name of the operator that `node` is a part of."""
    return str(getattr(node.meta.get("original_aten", node.target), "__name__", "")).split(".")[0]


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
        self._decompositions = _decompositions()

    def adopt(self, node: Node) -> Any:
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
    def in_place_of(self, node: Node, like: Node) -> Iterator[None]:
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
