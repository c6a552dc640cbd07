"""Every use of private torch API, so that a new torch release has one place to break."""

import functools
import sys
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


# Tensor subclasses


def operator_names(prefix: str) -> list[str]:
    """The qualified names of the registered overloads that start with `prefix`."""
    return [name for name in torch._C._dispatch_get_all_op_names() if name.startswith(prefix)]


def when_jagged_tensors_exist(callback: Callable[[type], None]) -> None:
    when_imported(
        "torch.nested._internal.nested_tensor", lambda module: callback(module.NestedTensor)
    )
