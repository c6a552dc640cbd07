"""Factorizations and solvers. By torch's source, they wait for a GPU though shapes are fixed."""

import torch

from torchmask._compat.graphs import private_ops
from torchmask._compat.runtime.writes import Dispatched
from torchmask._compile.operators.table import HostRead, declare

aten = torch.ops.aten

_READS_ERRORS = "reads its error codes on the host"
_CHECKS_ERRORS = _READS_ERRORS, "Write it with the forms that end in _ex, without check_errors."


def _if_it_checks_errors(call: Dispatched) -> HostRead | None:
    return _CHECKS_ERRORS if call.arguments.get("check_errors") else None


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
