"""`normalize` by tensors of any shape that broadcasts to the image. It can be scripted."""

import torch
from torch import Tensor


def is_per_channel(values: Tensor) -> bool:
    """Whether the operator takes `values` as they are."""
    return values.dim() <= 1 or (values.dim() == 3 and values.shape[1] * values.shape[2] == 1)


def _aligned(name: str, values: Tensor, image: Tensor) -> Tensor:
    """With the image's rank."""
    given = values.shape
    if values.dim() == 1:
        values = values[:, None, None]
    while values.dim() < image.dim():
        values = values[None]
    fits = values.dim() == image.dim()
    for dim in range(image.dim()):
        fits = fits and (values.shape[dim] == 1 or values.shape[dim] == image.shape[dim])
    if not fits or values.is_complex():
        raise RuntimeError(
            f"normalize: {name} must be real and broadcast to the image's shape "
            f"{list(image.shape)}, but has shape {list(given)}"
        )
    return values


def _by_elements(
    image: Tensor, mean: Tensor, std: Tensor, scale: float, dtype: torch.dtype
) -> Tensor:
    """Rounds as the operator does."""
    wide = torch.float64 if torch.float64 in [image.dtype, dtype] else torch.float32
    mean, std = mean.to(image.device, wide), std.to(image.device, wide)
    # The operator's own check, on a path that no compiler can drop.
    nonzero = (std.to(dtype) != 0).all().to(wide)
    std = torch.ops.torchmask.normalize(std, [0.0], nonzero)
    scaled = image.to(wide) if scale == 1 else image.to(wide) * scale
    return (scaled - mean) / std


def normalize_by_tensors(
    image: Tensor,
    mean: Tensor,
    std: Tensor,
    inplace: bool,
    scale: float,
    dtype: torch.dtype | None,
    memory_format: int | None,
) -> Tensor:
    axis = image.dim() - 3
    if image.dim() >= 3 and not (is_per_channel(mean) and is_per_channel(std)):
        mean, std = _aligned("mean", mean, image), _aligned("std", std, image)
        varying: list[int] = []
        for dim in range(image.dim()):
            if mean.shape[dim] != 1 or std.shape[dim] != 1:
                varying.append(dim)
        axis = varying[0] if len(varying) > 0 else axis
        if len(varying) > 1 or (axis != image.dim() - 3 and memory_format is not None):
            empty = torch.ops.torchmask.normalize(image[..., :0], [0.0], [1.0], dtype=dtype)
            result = _by_elements(image, mean, std, scale, empty.dtype)
            result = (
                torch.ops.torchmask.normalize(
                    result, [0.0], [1.0], dtype=empty.dtype, memory_format=memory_format
                )
                if result.dtype != empty.dtype or memory_format is not None
                else result
            )
            return image.copy_(result) if inplace else result
        mean, std = mean.flatten(), std.flatten()
    # Values along one other dimension, such as a video's channels, are those of a transposed image.
    moved = image if axis == image.dim() - 3 else image.transpose(axis, -3)
    if inplace:
        torch.ops.torchmask.normalize_(moved, mean, std, scale=scale)
        return image
    result = torch.ops.torchmask.normalize(
        moved, mean, std, scale=scale, dtype=dtype, memory_format=memory_format
    )
    return result if axis == image.dim() - 3 else result.transpose(axis, -3)
