"""Image normalization."""

import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.fx import Proxy, has_side_effect

from torchmask._library import ops
from torchmask._ops.arguments import as_fx_call, traceable
from torchmask._ops.normalize_any import is_per_channel, normalize_by_tensors

Statistic: TypeAlias = Tensor | Sequence[float] | float

# Not 1.0: with dynamic=True, dynamo makes a float symbolic, fails to keep it so, and starts again.
UNSCALED = 1


def _run(packet: Any, tensor: Tensor, mean: Any, std: Any, scale: float, **options: Any) -> Tensor:
    mean, std = _argument(mean, tensor), _argument(std, tensor)
    if isinstance(mean, Proxy) or isinstance(std, Proxy):
        function = normalize if packet is ops.normalize else normalize_
        return as_fx_call(function, tensor, mean, std, scale=scale, **options)
    if any(isinstance(each, Tensor) and not is_per_channel(each) for each in (mean, std)):
        mean, std = (
            torch.as_tensor(each, dtype=torch.float64) if not isinstance(each, Tensor) else each
            for each in (mean, std)
        )
        dtype, memory_format = options.get("dtype"), options.get("memory_format")
        return normalize_by_tensors(
            tensor, mean, std, packet is ops.normalize_, scale, dtype, memory_format
        )
    if isinstance(mean, Tensor):
        op = packet.Tensor if isinstance(std, Tensor) else packet.TensorMean
    else:
        op = packet.TensorStd if isinstance(std, Tensor) else packet.default
    return traceable(op)(tensor, mean, std, scale=scale, **options)


def _argument(values: Any, image: Tensor) -> Any:
    if isinstance(values, (int, float)):
        values = [values]
    if isinstance(values, (list, tuple)) and not (values and isinstance(values[0], (list, tuple))):
        if not _must_follow(values):
            return values
        zero = torch.zeros((), dtype=torch.float64, device=image.device)
        values = torch.stack([(zero + each).reshape(()) for each in values])
    if isinstance(values, Proxy):
        return values
    if not isinstance(values, Tensor):  # nested lists, or NumPy, which is data while it is traced
        values = torch.as_tensor(values, dtype=torch.float64)
    # The kernel reads a CPU tensor where it is, but tracing insists on one device.
    return values.to(image.device) if torch.compiler.is_compiling() else values


def tv_tensors() -> Any:
    """torchvision's module of that name, or None. No such tensor exists before it is imported."""
    return sys.modules.get("torchvision.tv_tensors")


def _typed_like(result: Tensor, image: Tensor) -> Tensor:
    """An operator gives a plain tensor, which torchvision's later transforms might pass over."""
    if type(image) is Tensor or not tv_tensors() or not isinstance(image, tv_tensors().TVTensor):
        return result
    return tv_tensors().wrap(result, like=image)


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
    scale: float = UNSCALED,
    dtype: torch.dtype | None = None,
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """`(tensor * scale - mean[c]) / std[c]` over a `[..., C, H, W]` image, in one pass.

    `mean` and `std` have 1 or C values, or any shape that broadcasts to the image. An integer image
    needs a `dtype`, and usually a `scale` such as 1/255. An image of torchvision's stays one.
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
        result = _run(
            ops.normalize, tensor, mean, std, scale, dtype=dtype, memory_format=memory_format
        )
        return _typed_like(result, tensor)
    if dtype not in (None, tensor.dtype):
        raise TypeError(f"normalize: inplace=True cannot turn {tensor.dtype} into {dtype}")
    if memory_format not in (None, torch.preserve_format):
        last = memory_format == torch.channels_last and tensor.dim() >= 3
        if not (tensor.movedim(-3, -1) if last else tensor).is_contiguous():
            raise RuntimeError(f"normalize: inplace=True cannot change layout to {memory_format}")
    return normalize_(tensor, mean, std, scale=scale)


@has_side_effect
def normalize_(
    tensor: Tensor, mean: Statistic, std: Statistic, *, scale: float = UNSCALED
) -> Tensor:
    """`normalize` in place. Returns `tensor`."""
    result = _run(ops.normalize_, tensor, mean, std, scale)
    return result if type(result) is type(tensor) or isinstance(result, Proxy) else tensor


def _scripted(tensor: Tensor, mean: list[float], std: list[float], inplace: bool = False) -> Tensor:
    """TorchScript has no keyword-only arguments, so it gets torchvision's signature."""
    if inplace:
        return torch.ops.torchmask.normalize_(tensor, mean, std)
    return torch.ops.torchmask.normalize(tensor, mean, std)


normalize.__prepare_scriptable__ = lambda: _scripted  # type: ignore[attr-defined]
