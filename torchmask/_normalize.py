"""Image normalization, as a function and as a module."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor, nn
from torch.fx import Proxy, has_side_effect

from torchmask._library import ops
from torchmask._ops.arguments import as_fx_call, traceable

Statistic: TypeAlias = Tensor | Sequence[float] | float

# Not 1.0: with dynamic=True, dynamo makes a float symbolic, fails to keep it so, and starts again.
_UNSCALED = 1


def _run(packet: Any, tensor: Tensor, mean: Any, std: Any, scale: float, **options: Any) -> Tensor:
    mean, std = _argument(mean, tensor), _argument(std, tensor)
    if isinstance(mean, Proxy) or isinstance(std, Proxy):
        function = normalize if packet is ops.normalize else normalize_
        return as_fx_call(function, tensor, mean, std, scale=scale, **options)
    if isinstance(mean, Tensor):
        op = packet.Tensor if isinstance(std, Tensor) else packet.TensorMean
    else:
        op = packet.TensorStd if isinstance(std, Tensor) else packet.default
    return traceable(op)(tensor, mean, std, scale=scale, **options)


def _argument(values: Any, image: Tensor) -> Any:
    if isinstance(values, (int, float)):
        values = [values]
    if isinstance(values, (list, tuple)):
        if not _must_follow(values):
            return values
        zero = torch.zeros((), dtype=torch.float64, device=image.device)
        values = torch.stack([(zero + each).reshape(()) for each in values])
    if isinstance(values, Proxy):
        return values
    if not isinstance(values, Tensor):  # NumPy, which is data while it is traced
        values = torch.as_tensor(values, dtype=torch.float64)
    # The kernel reads a CPU tensor where it is, but tracing insists on one device.
    return values.to(image.device) if torch.compiler.is_compiling() else values


def _storable(values: Any) -> Any:
    """An fx graph cannot hold NumPy values."""
    return (
        values
        if isinstance(values, (Tensor, Proxy)) or not hasattr(values, "tolist")
        else values.tolist()
    )


def _must_follow(values: Sequence[Any]) -> bool:
    """Whether a trace or a gradient would lose one of `values` if it became a float."""
    for each in values:
        if type(each) is float:
            continue
        if isinstance(each, Proxy) or (
            isinstance(each, Tensor) and (each.requires_grad or torch.jit.is_tracing())
        ):
            return True
    return False


@has_side_effect
def normalize(
    tensor: Tensor,
    mean: Statistic,
    std: Statistic,
    inplace: bool = False,
    *,
    scale: float = _UNSCALED,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """`(tensor * scale - mean[c]) / std[c]` over a `[..., C, H, W]` image, in one pass.

    `mean` and `std` have 1 or C values. A uint8 image needs a `dtype`, and usually `scale=1/255`.
    The result keeps the layout of `tensor` unless `memory_format` names another. A `std` that is
    zero in the result's dtype raises ValueError, in compiled code too.
    """
    if not isinstance(tensor, Tensor):
        if isinstance(tensor, Proxy):
            options = {"scale": scale, "dtype": dtype, "memory_format": memory_format}
            return as_fx_call(
                normalize, tensor, _storable(mean), _storable(std), inplace, **options
            )
        raise TypeError(f"normalize: the image should be a Tensor, but is {type(tensor).__name__}")
    if not inplace:
        return _run(
            ops.normalize, tensor, mean, std, scale, dtype=dtype, memory_format=memory_format
        )
    if dtype not in (None, tensor.dtype):
        raise TypeError(f"normalize: inplace=True cannot turn {tensor.dtype} into {dtype}")
    if memory_format not in (None, torch.preserve_format):
        last = memory_format == torch.channels_last and tensor.dim() >= 3
        if not (tensor.movedim(-3, -1) if last else tensor).is_contiguous():
            raise RuntimeError(f"normalize: inplace=True cannot change layout to {memory_format}")
    return normalize_(tensor, mean, std, scale=scale)


@has_side_effect
def normalize_(
    tensor: Tensor, mean: Statistic, std: Statistic, *, scale: float = _UNSCALED
) -> Tensor:
    """`normalize` in place. Returns `tensor`."""
    return _run(ops.normalize_, tensor, mean, std, scale)


class Normalize(nn.Module):
    """`normalize` as a module, for `nn.Sequential` and torchvision's `Compose`.

    `mean` and `std` are buffers: they are in the state dict and follow `.to(device)`. They stay
    float64 through `.half()` and the like, which would otherwise round them.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        mean: Statistic,
        std: Statistic,
        inplace: bool = False,
        *,
        scale: float = _UNSCALED,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format | None = None,
    ) -> None:
        super().__init__()
        for name, values in (("mean", mean), ("std", std)):
            exact = torch.as_tensor(values, dtype=torch.float64)
            self.register_buffer(name, torch.atleast_1d(exact).detach().clone())
        self.inplace = inplace
        self.scale = scale
        self.dtype = dtype
        self.memory_format = memory_format

    def forward(self, tensor: Tensor) -> Tensor:
        return normalize(
            tensor,
            self.mean,
            self.std,
            self.inplace,
            scale=self.scale,
            dtype=self.dtype,
            memory_format=self.memory_format,
        )

    def extra_repr(self) -> str:
        mean, std = (each if each.is_meta else each.tolist() for each in (self.mean, self.std))
        return f"mean={mean}, std={std}, inplace={self.inplace}, scale={float(self.scale)}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Normalize":
        def keep_dtype(values: Tensor) -> Tensor:
            moved = fn(values)
            return moved if moved.dtype == values.dtype else values.to(moved.device)

        return super()._apply(keep_dtype, recurse)
