"""The operators that may run on a side that is not taken, whose operands may be anything at all."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from torchmask._compat import dynamo, joint, symbols
from torchmask._compile.branches.ops import NAMESPACE

# By name, the position of an operand that can make an operator fail, and a value that cannot.
_SAFE_OPERANDS: dict[str, list[tuple[int, Any]]] = {
    "_assert_async": [(0, True)],
    **{name: [(1, 0)] for name in ("index", "_unsafe_index", "index_put", "_unsafe_index_put")},
    **{name: [(1, 0)] for name in ("embedding", "embedding_dense_backward", "take", "put")},
    **{name: [(2, 0)] for name in ("gather", "scatter", "scatter_add", "scatter_reduce")},
    **{f"index_{name}": [(2, 0)] for name in ("select", "add", "reduce", "copy", "fill")},
    **{f"_unsafe_masked_index{name}": [(1, False), (2, 0)] for name in ("", "_put_accumulate")},
    **{name: [(1, 0)] for name in ("roi_align", "_roi_align_backward")},
}
_DIVISIONS = ("div", "floor_divide", "remainder", "fmod")

_PICK_AN_ELEMENT = (
    *("amax", "amin", "max", "min", "aminmax", "argmax", "argmin", "median", "nanmedian"),
    *("kthvalue", "mode", "topk"),
)
_NAMES = {
    *_PICK_AN_ELEMENT,
    *("getitem", "_assert_tensor_metadata", "_to_copy", "copy", "clone", "lift_fresh_copy"),
    *("empty", "empty_like", "empty_strided", "empty_permuted", "full", "full_like", "fill", "eye"),
    *("zeros_like", "ones_like", "new_empty_strided", "scalar_tensor", "arange", "linspace"),
    *("cat", "repeat", "flip", "roll", "constant_pad_nd", "_unsafe_view", "tril", "triu", "unfold"),
    *("slice_scatter", "select_scatter", "diagonal_scatter", "as_strided_scatter", "masked_fill"),
    *("sum", "nansum", "prod", "mean", "var", "var_mean"),
    *("any", "all", "count_nonzero", "linalg_vector_norm", "logsumexp"),
    *("cumsum", "cumprod", "cummax", "cummin", "logcumsumexp", "_softmax", "_log_softmax"),
    *("sort", "bucketize", "isin"),
    *("mm", "bmm", "addmm", "baddbmm", "addbmm", "dot", "convolution", "_trilinear"),
    *("_cdist_forward", "_pdist_forward", "_euclidean_dist", "linalg_cross", "mkldnn_rnn_layer"),
    *("native_layer_norm", "native_group_norm", "_fused_rms_norm", "_weight_norm_interface"),
    *("complex", "polar", "view_as_real", "view_as_complex", "conj_physical", "_conj"),
    *("rand", "randn", "randint", "rand_like", "randn_like", "randint_like", "randperm"),
    *("uniform", "normal_functional", "exponential", "native_dropout", "bernoulli"),
    *("grid_sampler_2d", "grid_sampler_3d", "im2col", "col2im", "_fft_r2c", "_fft_c2r", "_fft_c2c"),
}
_PARTS_OF_NAMES = ("_pool", "upsample_", "_pad", "_scaled_dot_product_", "_batch_norm")
# Those of ours that check nothing on the device.
_OURS = (
    *("where", "bool_", "masked_fill", "masked_sum", "masked_mean", "masked_am", "masked_var"),
    *("masked_std", "masked_softmax", "masked_log", "masked_whiten"),
)


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "").split(".")[0]


def _picks_from_nothing(node: Node) -> bool:
    """A side may know a count to be 0, and tracing does not always see what fails then."""
    values = joint.leaves([each.meta.get("val") for each in (*node.all_input_nodes, node)])
    are_empty = [symbols.expression(x.numel()) == 0 for x in values if isinstance(x, Tensor)]
    return are_empty[0] and not all(are_empty)


def is_known(node: Node) -> bool:
    """Whether `node` has no effect, and cannot fail once its `safe_operands` are in place."""
    op: Any = node.target
    name, namespace = _name(node), dynamo.namespace_of(op)
    if namespace == "torchmask":
        return name.startswith(_OURS) or str(node.kwargs.get("check")) == "none"
    if namespace not in ("aten", "prims", None):
        return namespace == NAMESPACE or (namespace, name) == ("torchvision", "roi_align")
    if name == "_assert_scalar":
        return dynamo.is_known_to_hold(node.args[0])
    if name in (*_SAFE_OPERANDS, *_PICK_AN_ELEMENT) and _picks_from_nothing(node):
        return False
    if name == "searchsorted":
        return node.kwargs.get("sorter") is None
    return (
        namespace == "prims"
        or name in (*_NAMES, *_SAFE_OPERANDS, *_DIVISIONS)
        or (namespace == "aten" and (op.is_view or torch.Tag.pointwise in op.tags))
        or (
            namespace == "aten" and "unpool" not in name and any(x in name for x in _PARTS_OF_NAMES)
        )
    )


def draws(node: Node) -> bool:
    """For an operator that is tagged as random, as attention is even without dropout."""
    return "_scaled_dot_product_" not in _name(node) or any(
        type(x) is float and x for x in node.args
    )


def safe_operands(node: Node) -> Iterator[tuple[int, Any]]:
    name, result = _name(node), node.meta.get("val")
    yield from _SAFE_OPERANDS.get(name, ())
    is_whole = isinstance(result, Tensor) and not (
        result.is_floating_point() or result.is_complex()
    )
    if name in _DIVISIONS and is_whole:
        yield 1, 1
    if name == "bernoulli":  # its probabilities are checked
        yield len(node.args[:2]) - 1, 0


def dims_written_by(node: Node) -> dict[Any, Any]:
    """For a scatter, the dimension that each of its indices runs over."""
    name = _name(node)
    if name.startswith(("scatter", "index_add", "index_reduce", "index_copy", "index_fill")):
        return {node.args[2]: node.args[1]} if node.all_input_nodes[0].meta["val"].dim() else {}
    indices = next((each for each in node.args if isinstance(each, (list, tuple))), ())
    return {x: dim for dim, x in enumerate(indices) if x and "index_put" in name}
