"""All that Python can learn of a tensor besides its values, by the attribute that shows it.

A merged tensor is one new tensor, where eager code has either of two. Each aspect below is then the
same for all three, or the code that looks at it runs once for each side, or it is refused.
"""

from enum import Enum

from torch import Tensor


class Aspect(Enum):
    IDENTITY = "a tensor that also has another name"
    TYPE = "a parameter and another tensor"
    LAYOUT = "tensors whose strides the code relies on"
    GRADIENT = "tensors that differ in requires_grad"
    ORIGIN = "tensors whose history the code looks at"


_SHOWN_BY = {
    Aspect.IDENTITY: """
        grad _grad grad_dtype retain_grad retains_grad register_hook _backward_hooks
        register_post_accumulate_grad_hook requires_grad_ detach_ set_ resize_ resize_as_ __dict__
        is_pinned is_shared share_memory_ record_stream is_inference
    """,
    Aspect.TYPE: "__class__",
    Aspect.LAYOUT: "stride storage_offset is_contiguous dim_order is_conj is_neg",
    Aspect.GRADIENT: "requires_grad backward grad_fn _grad_fn is_leaf",
    Aspect.ORIGIN: """
        grad_fn _grad_fn is_leaf output_nr _base _is_view _version _cdata is_set_to data_ptr
        const_data_ptr storage untyped_storage name
    """,
}
# A merge is refused unless both sides agree on what these give, or it makes them numbers from data.
ALWAYS_KEPT = set(
    """
    shape size dim ndim ndimension numel nelement nbytes itemsize element_size is_same_size dtype
    is_complex is_floating_point is_signed device get_device is_cpu is_cuda is_ipu is_maia is_meta
    is_mps is_mtia is_vulkan is_xla is_xpu layout is_mkldnn is_nested is_quantized is_sparse
    is_sparse_csr is_coalesced is_distributed dense_dim sparse_dim qscheme q_scale q_zero_point
    q_per_channel_axis storage_type type volatile item tolist numpy equal allclose is_nonzero
    """.split()  # noqa: SIM905
)


def aspects_shown_by(attribute: str) -> set[Aspect]:
    """An attribute that tensors do not have is one that a program has set on a particular one."""
    found = {aspect for aspect, names in _SHOWN_BY.items() if attribute in names.split()}
    return found if hasattr(Tensor, attribute) else found | {Aspect.IDENTITY}
