"""Operators that are about where a tensor lies, and not about its values."""

import torch

from torchmask._compile.operators.on_a_side import ALWAYS
from torchmask._compile.operators.prices import FUSED
from torchmask._compile.operators.table import Devices, declare

aten, prims = torch.ops.aten, torch.ops.prims

declare(prims.inductor_force_stride_order, harmless=ALWAYS)
declare(prims.device_put, harmless=ALWAYS, devices=Devices.EITHER)
declare(
    aten.as_strided, aten.as_strided_, aten.as_strided_copy, prims.as_strided, reads_storage=True
)
declare(aten.as_strided_scatter, prims.as_strided_scatter, harmless=ALWAYS, reads_storage=True)
declare(aten.sym_size, aten.sym_numel, aten.sym_stride, price=FUSED, reads_storage=True)
declare(aten.sym_storage_offset, aten.sym_is_contiguous, aten.set_, reads_storage=True)
