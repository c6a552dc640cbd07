"""Every use of private torch API, so that a new torch release has one place to break."""

import functools
import re
import sys
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import (
    FunctionalTensor,
    FunctionalTensorMode,
    disable_functional_mode,
)
from torch.fx import Node

from torchmask._imports import when_imported


def new_dynamic_size(most: int | torch.SymInt) -> Any:
    """A size that depends on data, for use in a fake kernel.

    The public call breaks the graph unless the user passes fullgraph=True or sets a flag.
    """
    context = torch.library.get_ctx()
    bound = most if isinstance(most, int) else None
    if bound == 0:
        return 0
    shape_env = getattr(context, "_shape_env", None)
    allocate = getattr(torch._library.fake_impl, "allocate_size", None)
    if shape_env is None or allocate is None:
        return context.new_dynamic_size(max=bound)
    return allocate(shape_env, 0, bound)


# Eager state. torch has no public way to ask.


def in_function_transform() -> bool:
    """Whether `torch.vmap` or another `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def has_saved_tensor_hooks() -> bool:
    """Whether autograd hands what it saves to hooks, as it does inside a checkpoint."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def has_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


def assert_on_device(condition: Tensor, message: str) -> None:
    """Raises RuntimeError on the CPU, and is a device-side assert on CUDA."""
    torch._assert_async(condition, message)


# torch.jit.trace


def call_with_traced_numbers(op: Any, *args: Any, **options: Any) -> Any:
    """Calls `op`, and wires the tensors that stand for numbers into the node that it left.

    The tracer does that only for torch's own functions.
    """
    native: Any = torch._C
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | options
    numbers = {each.name for each in parameters if str(each.type) != "Tensor"}

    def plain(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [plain(each) for each in value]
        return value.item() if isinstance(value, Tensor) else value

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", torch.jit.TracerWarning)  # that item() gives a constant
        result = op(**{name: plain(x) if name in numbers else x for name, x in given.items()})
    first = result[0] if isinstance(result, tuple) else result
    call = native._get_value_trace(first).node()

    def wire(user: Any, index: int, value: Any, kind: str) -> None:
        if isinstance(value, (list, tuple)):
            for position, each in enumerate(value):
                wire(user.inputsAt(index).node(), position, each, kind)
        elif isinstance(value, Tensor):
            name, result_type = _CONVERSIONS[re.findall(r"\w+", kind)[-1]]
            node = (
                native._get_tracing_state().graph().create(name, [native._get_value_trace(value)])
            )
            node.output().setType(result_type.get())
            user.replaceInput(index, node.insertBefore(user).output())

    for index, parameter in enumerate(parameters):
        if parameter.name in numbers:
            wire(call, index, given.get(parameter.name), str(parameter.type))
    return result


_CONVERSIONS: dict[str, tuple[str, Any]] = {
    "int": ("aten::Int", torch._C.IntType),
    "float": ("aten::Float", torch._C.FloatType),
    "number": ("aten::item", torch._C.NumberType),
}


# Dynamo

SIZE_ASSERT = torch.ops.aten._assert_scalar.default


def name_backend(name: str, location: str) -> None:
    """Makes `name` known to torch.compile, exactly as an installed entry point would.

    `register_backend` would clash with that entry point, whose loading imports this package.
    """

    def add(registry: Any) -> None:
        from importlib.metadata import EntryPoint

        registry._BACKENDS.setdefault(name, EntryPoint(name, location, "torch_dynamo_backends"))

    when_imported("torch._dynamo.backends.registry", add)


def resolve_backend(backend: Any, mode: str | None, options: Any) -> Callable[..., Any]:
    """What torch.compile would hand a graph to, given these arguments."""
    if backend == "inductor":
        return torch._TorchCompileInductorWrapper(mode, options, None)
    return torch._TorchCompileWrapper(backend, mode, options, None)


def capturing_selections(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """Keeps `x[mask]` from breaking the graph, for the length of each call of `compiled`."""
    config = torch._dynamo.config

    @functools.wraps(compiled)
    def call(*args: Any, **kwargs: Any) -> Any:
        # Older releases share the flag between threads, where config.patch could leave it set.
        if torch.compiler.is_dynamo_compiling() or config.capture_dynamic_output_shape_ops:
            return compiled(*args, **kwargs)
        config.capture_dynamic_output_shape_ops = True
        try:
            return compiled(*args, **kwargs)
        finally:
            config.capture_dynamic_output_shape_ops = False

    return call


def example_of(argument: Any) -> Any:
    """The fake tensor or symbolic number that dynamo traced for a node. A constant is itself."""
    return argument.meta.get("example_value") if isinstance(argument, Node) else argument


def is_plain_example(value: Any) -> bool:
    """Whether a traced value stands for a dense tensor that is no subclass or wrapper."""
    return type(value) is FakeTensor and value.layout == torch.strided and not value.is_nested


def share_storage(a: Tensor, b: Tensor) -> bool:
    return torch._C._is_alias_of(a, b)  # type: ignore[attr-defined]


def mutates(op: Any) -> bool | None:
    """Whether an operator overload writes to an argument. None for any other callable."""
    return op._schema.is_mutable if isinstance(op, torch._ops.OpOverload) else None


# Ahead-of-time tracing


def is_making_a_package() -> bool:
    """Whether AOTInductor is compiling."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and virtualized.V.aot_compilation is True


def register_decomposition(op: Any, decompose: Callable[..., Any], in_export: bool = False) -> None:
    """Replaces `op` in compiled graphs, unless `decompose` returns NotImplemented.

    `decompose` first gets a function that calls an operator without replacing it. Unlike
    inductor's own table, this route sees in-place operators and needs no import of inductor.
    """

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        def opaque(other: Any, *arguments: Any, **options: Any) -> Any:
            with disable_functional_mode():
                return mode.__torch_dispatch__(other, types, arguments, options)

        compiling = in_export or not mode.export or is_making_a_package()
        if compiling and all(kind is FunctionalTensor for kind in types):
            with mode:
                result = decompose(opaque, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return mode.__torch_dispatch__(func, types, args, kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule)


def producer_of(tensor: Any) -> Node | None:
    """Inside a decomposition, the node that made `tensor`, if a graph is being recorded."""
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    if mode is None or not isinstance(tensor, FunctionalTensor):
        return None
    slot = get_proxy_slot(torch._from_functional_tensor(tensor.elem), mode.tracer, None)
    return slot.proxy.node if slot else None


# Inductor


def makes_cuda_graphs() -> bool:
    """Whether inductor will capture what is being traced, as mode="reduce-overhead" asks."""
    config = sys.modules.get("torch._inductor.config")
    return config is not None and config.triton.cudagraphs


def add_to_cache_keys(digest: Callable[[], str]) -> None:
    """Makes `digest()` part of the keys of inductor's and AOT autograd's caches.

    The settings meant for this belong to one thread, and a user who assigns them would drop it.
    """

    def extend(codecache: Any) -> None:
        describe = codecache.FxGraphHashDetails.__init__

        @functools.wraps(describe)
        def describe_with_digest(details: Any, *args: Any, **kwargs: Any) -> None:
            describe(details, *args, **kwargs)
            details.torchmask = digest()

        codecache.FxGraphHashDetails.__init__ = describe_with_digest

    when_imported("torch._inductor.codecache", extend)


def offer_in_place_forms(
    forms: list[tuple[Any, Any, Any]], is_safe: Callable[[Node], bool]
) -> None:
    """Lets inductor's last pass, which sees every reader of a tensor, write in place.

    Each form is an operator, its in-place twin, and the writer behind that, which returns nothing.
    """

    def offer(reinplace: Any) -> None:
        from torch._inductor import lowering

        def lower(writer: Any, self: Any, *args: Any, **options: Any) -> Any:
            lowering.fallback_handler(writer, add_to_fallback_set=False)(self, *args, **options)
            return self

        for op, in_place, writer in forms:
            reinplace.inplaceable_ops[op] = reinplace.InplaceableOp(in_place, 0, is_safe)
            lowering.lowerings[in_place] = functools.partial(lower, writer)

    when_imported("torch._inductor.fx_passes.reinplace", offer)


# Tensor subclasses


def operator_names(prefix: str) -> list[str]:
    """The qualified names of the registered overloads that start with `prefix`."""
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefix)]


def when_jagged_tensors_exist(callback: Callable[[type], None]) -> None:
    when_imported(
        "torch.nested._internal.nested_tensor", lambda module: callback(module.NestedTensor)
    )
