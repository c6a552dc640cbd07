"""Has inductor call ATen where it would write a Triton kernel, which the stand-in cannot run.

Its passes, memory planning, wrapper code, partitions and CUDA-graph trees stay as they are.
"""

import torch
import torch._inductor.graph
import torch.utils._triton
from torch.utils._pytree import tree_leaves


def _is_aten_on_cuda(node):
    if getattr(node.target, "namespace", None) not in ("aten", "prims") or node.target.is_view:
        return False
    values = tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    devices = {each.device.type for each in values if isinstance(each, torch.Tensor)}
    # Inductor has its own code for a copy between devices, which a graph must leave out.
    is_transfer = node.target is torch.ops.prims.device_put.default
    is_size = node.target.__name__.startswith("sym_")
    return "cuda" in devices and not is_transfer and not is_size


torch._inductor.graph.should_fallback_by_default = _is_aten_on_cuda
torch.utils._triton.triton_hash_with_backend = lambda: "stand-in"
