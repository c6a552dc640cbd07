"""Says which values of two outcomes differ, and by how much."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchmask._verify.run import Outcome

_MOST_LINES = 8
_LEAST_SHARE = 1e-6  # some of torch's float64 kernels have float32 constants
_NOISE_OF_FLOAT64 = 1e-12  # no wider type can show what a cancellation has cost
_TIMES_EAGER_ERROR = 8  # compiled code may round this much worse than eager code was seen to


class Tolerance(NamedTuple):
    rtol: float | None
    atol: float | None
    precision: float

    def allowed(self, expected: Tensor, dtype: torch.dtype, noise_from: float) -> Tensor:
        """By default half of the digits must agree, measured against its neighbours too."""
        if not (dtype.is_floating_point or dtype.is_complex):
            return torch.zeros(())
        eps = max(self.precision, torch.finfo(dtype).eps)
        share = max(eps**0.5 / 2, _LEAST_SHARE)
        rtol = share if self.rtol is None else self.rtol
        atol = share * _scale_of(expected) + 8 * eps * noise_from
        atol += _NOISE_OF_FLOAT64 if eps < 1e-15 else 0
        return (atol if self.atol is None else self.atol) + rtol * expected.abs()


def _widened(value: Any) -> Tensor:
    tensor = value.detach().to_dense().cpu()
    if tensor.is_complex():
        return tensor.cdouble()
    return tensor.double() if tensor.is_floating_point() else tensor.long()


def _largest(tensor: Tensor) -> float:
    finite = tensor.abs()[tensor.isfinite()]
    return float(finite.max()) if finite.numel() else 0.0


def _scale_of(tensor: Tensor) -> float:
    """The size of an ordinary element, which a filler such as -1e9 does not change."""
    sizes = tensor.abs()[tensor.isfinite() & (tensor != 0)]
    if not sizes.numel():
        return 0.0
    lower_quartile = sizes.kthvalue((len(sizes) + 3) // 4).values
    return min(float(sizes.max()) / 4, 3 * float(lower_quartile))


def _as_tensors(ours: Any, expected: Any) -> tuple[Any, Any]:
    """A number equals a 0-dim tensor that holds it, as a count does."""
    kinds = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.cdouble}
    if type(expected) in kinds:
        is_alike = isinstance(ours, Tensor) and ours.is_floating_point() and type(expected) is float
        expected = torch.tensor(expected, dtype=ours.dtype if is_alike else kinds[type(expected)])
        ours = ours.cpu() if isinstance(ours, Tensor) else ours
        ours = torch.tensor(ours, dtype=kinds[type(ours)]) if type(ours) in kinds else ours
    return ours, expected


def _difference(
    ours: Any, expected: Any, exact: Any, tolerance: Tolerance, noise_from: float
) -> str | None:
    ours, expected = _as_tensors(ours, expected)
    if not (isinstance(ours, Tensor) and isinstance(expected, Tensor)):
        is_equal = type(ours) is type(expected) and ours == expected
        return None if is_equal else f"is {ours!r}, but should be {expected!r}"
    for kind in ("shape", "dtype", "device"):
        if getattr(ours, kind) != getattr(expected, kind):
            return f"has {kind} {getattr(ours, kind)}, but should have {getattr(expected, kind)}"
    dtype, ours, expected = ours.dtype, _widened(ours), _widened(expected)
    allowed = tolerance.allowed(expected, dtype, noise_from)
    if isinstance(exact, Tensor) and exact.shape == ours.shape and dtype.is_floating_point:
        # The median, since in float64 a threshold may fall on the other side of a few elements.
        rounding = (_widened(exact) - expected).abs().nan_to_num(0, 0)
        allowed = allowed + _TIMES_EAGER_ERROR * (rounding + rounding.nanmedian().nan_to_num(0))
    error = (ours - expected).abs()
    is_same = (ours == expected) | (ours.isnan() & expected.isnan())
    wrong = ~(is_same | (error.isfinite() & (error <= allowed)))
    if not wrong.any():
        return None
    worst = error.double().nan_to_num(torch.inf).masked_fill(~wrong, -1).argmax()
    index = tuple(map(int, torch.unravel_index(worst, ours.shape)))
    return (
        f"differs in {int(wrong.sum())} of {wrong.numel()} elements, by up to "
        f"{error[index].item():.3g}: at {list(index)} it is {ours[index].item():.8g}, "
        f"but should be {expected[index].item():.8g}"
    )


def _or_zeros(gradient: Any, like: Any) -> Tensor:
    return torch.zeros_like(like) if gradient is None else gradient


def differences(
    compiled: Outcome, eager: Outcome, tolerance: Tolerance, exact: Outcome | None
) -> list[str]:
    """`exact` is eager code's outcome in float64, which shows how much its own rounding costs."""
    exact = exact or Outcome()
    found = [f"{name} is missing" for name in eager.values if name not in compiled.values]
    found += [f"{name} should not exist" for name in compiled.values if name not in eager.values]
    for name in filter(compiled.values.__contains__, eager.values):
        ours, expected = compiled.values[name], eager.values[name]
        if problem := _difference(ours, expected, exact.values.get(name), tolerance, noise_from=0):
            found.append(f"{name} {problem}")
    are_summed = compiled.of_weighted_sum is not None and eager.of_weighted_sum is not None
    of_compiled, of_eager, of_exact = (
        each.gradients | ((are_summed and each.of_weighted_sum) or {})
        for each in (compiled, eager, exact)
    )
    # A gradient that should be zero is left with the rounding of the others.
    sizes = [_largest(_widened(each)) for each in of_eager.values() if each is not None]
    for name in of_eager | of_compiled:
        ours, expected = of_compiled.get(name), of_eager.get(name)
        if ours is None and expected is None:
            continue
        ours, expected = _or_zeros(ours, like=expected), _or_zeros(expected, like=ours)
        noise_from = max(sizes, default=0)
        if problem := _difference(ours, expected, of_exact.get(name), tolerance, noise_from):
            found.append(f"{name} {problem}")
    return found[:_MOST_LINES]
