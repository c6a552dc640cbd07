"""Fast boolean-mask operators for PyTorch that compile and capture in CUDA graphs."""

from torchmask import _fake, _fusion, _in_place, _subclasses, _vmap  # noqa: F401  (they register rules)
from torchmask._accelerate import accelerate
from torchmask._bool import (
    bool_add,
    bool_all,
    bool_any,
    bool_max,
    bool_min,
    bool_mul,
    bool_not,
    bool_sum,
)
from torchmask._compile import compile
from torchmask._library import kernel_set
from torchmask._masked import (
    mask_indices,
    masked_fill,
    masked_fill_,
    masked_scatter,
    masked_scatter_,
    masked_select,
    pack,
    unpack,
    unpack_,
    where,
)
from torchmask._normalize import Normalize, normalize, normalize_
from torchmask._reduce import masked_amax, masked_amin, masked_mean, masked_sum

__version__ = "0.1.0"

__all__ = [
    "Normalize",
    "accelerate",
    "bool_add",
    "bool_all",
    "bool_any",
    "bool_max",
    "bool_min",
    "bool_mul",
    "bool_not",
    "bool_sum",
    "compile",
    "kernel_set",
    "mask_indices",
    "masked_amax",
    "masked_amin",
    "masked_fill",
    "masked_fill_",
    "masked_mean",
    "masked_scatter",
    "masked_scatter_",
    "masked_select",
    "masked_sum",
    "normalize",
    "normalize_",
    "pack",
    "unpack",
    "unpack_",
    "where",
]
