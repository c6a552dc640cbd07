"""Fill the border of a warped image with `where`, in place of `img[mask] = fill[mask]`."""

import math

import torch
from torch import Tensor
from torch.nn import functional

import torchmask


def rotation_grid(degrees: float, height: int, width: int) -> Tensor:
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    matrix = torch.tensor([[[cos, -sin, 0], [sin, cos, 0]]])
    return functional.affine_grid(matrix, [1, 1, height, width], align_corners=False)


def warp(image: Tensor, grid: Tensor, fill: Tensor) -> Tensor:
    """Samples an [N, C, H, W] image at `grid`. Pixels from outside it get the colour `fill`."""
    warped = functional.grid_sample(image, grid, padding_mode="border", align_corners=False)
    outside = torchmask.bool_any(grid.abs() > 1, dim=-1)
    return torchmask.where(outside[:, None], fill[:, None, None], warped)


def main() -> None:
    red = torch.tensor([1.0, 0.0, 0.0])
    rotated = warp(torch.full((1, 3, 64, 64), 0.5), rotation_grid(30, 64, 64), red)
    print(f"corner {rotated[0, :, 0, 0].tolist()}, centre {rotated[0, :, 32, 32].tolist()}")


if __name__ == "__main__":
    main()
