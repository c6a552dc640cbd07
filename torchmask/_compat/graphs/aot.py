"""Ahead-of-time tracing, by AOT autograd and by export."""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch.fx import Node

from torchmask._compat.features import Feature, disable_if_torch_changed


def is_making_a_package() -> bool:
    """Whether AOTInductor is compiling."""
    virtualized = sys.modules.get("torch._inductor.virtualized")
    return virtualized is not None and virtualized.V.aot_compilation is True


def is_making_a_package_that_mistakes_dtypes() -> bool:
    """Before torch 2.14, a package hands a custom operator another dtype than it was given."""
    return torch.__version__ < "2.14" and is_making_a_package()


def is_making_a_package_that_drops_errors() -> bool:
    return torch.__version__ < "2.12" and is_making_a_package()


def _is_making_onnx() -> bool:
    return "torch.onnx" in sys.modules and torch.onnx.is_in_onnx_export()


@disable_if_torch_changed(Feature.FUSION)
def register_decomposition(op: Any, decompose: Callable[..., Any], in_export: bool = False) -> None:
    """Replaces `op` in compiled graphs, unless `decompose` returns NotImplemented.

    `decompose` first gets a function that calls an operator without replacing it. Unlike
    inductor's own table, this route sees in-place operators and needs no import of inductor.
    """
    from torch._subclasses.functional_tensor import (
        FunctionalTensor,
        FunctionalTensorMode,
        disable_functional_mode,
    )

    def rule(mode: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
        def opaque(other: Any, *arguments: Any, **options: Any) -> Any:
            with disable_functional_mode():
                return mode.__torch_dispatch__(other, types, arguments, options)

        compiling = in_export or is_making_a_package() or not (mode.export or _is_making_onnx())
        if compiling and all(kind is FunctionalTensor for kind in types):
            with mode:
                result = decompose(opaque, *args, **kwargs)
            if result is not NotImplemented:
                return result
        return mode.__torch_dispatch__(func, types, args, kwargs)

    torch.library.register_torch_dispatch(op, FunctionalTensorMode, rule)


def producer_of(tensor: Any) -> Node | None:
    """Inside a decomposition, the node that made `tensor`, if a graph is being recorded."""
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    if mode is None or not isinstance(tensor, FunctionalTensor):
        return None
    slot = get_proxy_slot(torch._from_functional_tensor(tensor.elem), mode.tracer, None)
    return slot.proxy.node if slot else None


def without_merging_equal_calls() -> Any:
    """The partitioner takes every operator to be pure, unless it is one of torch's random ones."""
    return torch._functorch.config.patch(cse=False)


def keeping_what_is_saved() -> Any:
    """With a symbolic size, backward is compiled before torch can see `retain_graph=True`, which it
    would then refuse. The setting for this would have to stay off while backward runs, too."""
    from unittest import mock

    finder = "torch._functorch._aot_autograd.graph_compile.collect_bw_donated_buffer_idxs"
    return mock.patch(finder, lambda *args, **kwargs: [])


def forbid_recomputing(node: Node) -> None:
    """Backward may keep the value of `node`, but not compute it again from what it was made of."""
    node.meta.setdefault("recompute", torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE)


def must_be_saved(node: Node) -> bool:
    return node.meta.get("recompute") == torch.utils.checkpoint.CheckpointPolicy.MUST_SAVE


def forbid_saving(node: Node) -> None:
    """Backward computes `node` again. Inside a checkpoint, that has its own say."""
    if "recompute" not in node.meta:
        node.meta["recompute"] = torch.utils.checkpoint.CheckpointPolicy.MUST_RECOMPUTE
        node.meta["ac_graph_id"] = 2**31  # a value is saved for a checkpoint with a higher one
