"""Operators that take no selection, but of which something else is known."""

from typing import Any

import torch

from torchmask._compat.graphs import private_ops
from torchmask._compat.runtime.writes import Dispatched
from torchmask._compile.operators.on_a_side import ALWAYS
from torchmask._compile.operators.prices import FUSED
from torchmask._compile.operators.table import Devices, HostRead, declare
from torchmask._library import ops

aten, prims = torch.ops.aten, torch.ops.prims


def _named(*names: str) -> list[Any]:
    return [getattr(aten, name + part) for name in names for part in ("", "_backward")]


declare(
    *_named("adaptive_max_pool2d", "adaptive_max_pool3d", "max_pool3d_with_indices"),
    *_named("fractional_max_pool2d", "fractional_max_pool3d"),
    *_named(
        "upsample_linear1d", "upsample_bilinear2d", "upsample_bicubic2d", "upsample_trilinear3d"
    ),
    *_named(*(f"upsample_nearest{rank}d" for rank in (1, 2, 3))),
    *_named(*(f"replication_pad{rank}d" for rank in (1, 2, 3))),
    *(*private_ops.ADAPTIVE_AVG_POOL3D, *private_ops.RESAMPLINGS, aten.grid_sampler_3d),
    *(private_ops.FFT_R2C, private_ops.FFT_C2R, private_ops.FFT_C2C),
    *(aten.addbmm, private_ops.TRILINEAR, private_ops.PDIST),
    *(aten.native_layer_norm, aten.mkldnn_rnn_layer, prims.inductor_force_stride_order),
    *(aten.randint, aten.randperm, aten.rand.generator, aten.randn.generator),
    *(prims.normal, prims.uniform, *private_ops.EFFECT_TOKENS),
    *(ops.bool_all, ops.bool_any, ops.bool_max, ops.bool_min, ops.bool_sum),
    *(ops.masked_sum, ops.masked_mean, ops.masked_amax, ops.masked_amin, ops.masked_whiten),
    *(ops.masked_var, ops.masked_std, ops.masked_logsumexp),
    *(ops.masked_softmax, ops.masked_log_softmax),
    harmless=ALWAYS,
)
declare(prims.device_put, harmless=ALWAYS, devices=Devices.EITHER)
declare(
    aten.as_strided, aten.as_strided_, aten.as_strided_copy, prims.as_strided, reads_storage=True
)
declare(aten.as_strided_scatter, prims.as_strided_scatter, harmless=ALWAYS, reads_storage=True)
declare(aten.sym_size, aten.sym_numel, aten.sym_stride, price=FUSED, reads_storage=True)
declare(aten.sym_storage_offset, aten.sym_is_contiguous, aten.set_, reads_storage=True)

# These wait for a GPU though their shapes are fixed, by torch's source.

_READS_ERRORS = "reads its error codes on the host"
_CHECKS_ERRORS = _READS_ERRORS, "Call the form that ends in _ex, without check_errors."


def _if_it_checks_errors(call: Dispatched) -> HostRead | None:
    return _CHECKS_ERRORS if call.arguments.get("check_errors") else None


def _if_it_loops_over_groups(call: Dispatched) -> HostRead | None:
    a, b = call.arguments["self"], call.arguments["mat2"]
    is_bfloat16 = a.dtype == b.dtype == torch.bfloat16 and a.is_cuda
    has_a_kernel = is_bfloat16 and torch.cuda.get_device_capability(a.device)[0] in (9, 10)
    if has_a_kernel or call.arguments.get("offs") is None:
        return None
    return "reads its offsets on the host, but in bfloat16 on a card of capability 9 or 10", ""


declare(private_ops.CHECK_LINALG_ERRORS, waits_on_cuda=lambda call: _CHECKS_ERRORS)
declare(
    *(aten.linalg_inv_ex, aten.linalg_cholesky_ex, aten.linalg_lu_factor_ex),
    *(aten.linalg_ldl_factor_ex, private_ops.SOLVE),
    waits_on_cuda=_if_it_checks_errors,
)
declare(
    *(private_ops.SVD, private_ops.EIGH, aten.linalg_eig, aten.linalg_lstsq, aten.linalg_pinv),
    waits_on_cuda=lambda call: (_READS_ERRORS, ""),
)
declare(aten.linalg_matrix_exp, waits_on_cuda=lambda call: ("reads a norm on the host", ""))
declare(private_ops.CTC_LOSS, waits_on_cuda=lambda call: ("reads its lengths on the host", ""))
declare(private_ops.GROUPED_MM, waits_on_cuda=_if_it_loops_over_groups)
