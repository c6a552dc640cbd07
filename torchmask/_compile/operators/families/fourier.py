"""The FFTs, along dimensions that are not selected."""

import contextlib
import functools
from typing import Any

import torch

from torchmask._compat.graphs import private_ops
from torchmask._compat.runtime import fake
from torchmask._compile.operators.context import Context
from torchmask._compile.operators.layout import Padded
from torchmask._compile.operators.on_a_side import UNLESS_EMPTY
from torchmask._compile.operators.table import right_for_any_count, rule


@functools.cache
def _takes_no_samples() -> bool:
    """Older versions of torch raise an error."""
    with fake.real_tensors(), contextlib.suppress(RuntimeError):
        return not torch.fft.rfft(torch.empty(0, 2, device="cpu")).numel()
    return False


@rule(private_ops.FFT_R2C, private_ops.FFT_C2R, private_ops.FFT_C2C, harmless=UNLESS_EMPTY)
def _fft(cx: Context, x: Padded, dims: list[int], *args: Any) -> Padded:
    if any(x.layouts[dim] for dim in dims):
        cx.refuse("has no rule along a selected dimension")
    for layout in () if _takes_no_samples() else filter(None, x.layouts):
        cx.checks.assert_and_assume(layout.length >= 1, "an FFT's mask selects nothing")
    return Padded(cx.run_on_data(x.filled(0), dims, *args), x.layouts)


_KINDS = ("fft", "ifft", "rfft", "irfft", "hfft", "ihfft")
right_for_any_count(*(f"fft_{kind}{rank}" for kind in _KINDS for rank in ("", "2", "n")))
right_for_any_count("FftR2CBackward", "FftC2RBackward", "FftC2CBackward")
