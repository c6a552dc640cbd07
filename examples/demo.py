"""Normalizes a photograph, selects an orange suit, turns it blue and scatters it back.

The job runs through torchmask and through stock PyTorch with torchvision, eagerly and compiled.
The results are compared, the times printed, and a before-and-after picture is saved. Then
an unedited loss with boolean indexing is compiled to one graph with fixed shapes.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from skimage import data
from torch import Tensor
from torchvision.transforms.v2 import functional as vision
from torchvision.utils import save_image

import torchmask

MEAN, STD = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]


def stock_normalize(photo: Tensor) -> Tensor:
    return vision.normalize(vision.to_dtype(photo, torch.float32, scale=True), MEAN, STD)


def our_normalize(photo: Tensor) -> Tensor:
    return torchmask.normalize(photo, MEAN, STD, scale=1 / 255, dtype=torch.float32)


STOCK = SimpleNamespace(
    normalize=stock_normalize, select=torch.masked_select, scatter=torch.masked_scatter
)
OURS = SimpleNamespace(
    normalize=our_normalize, select=torchmask.masked_select, scatter=torchmask.masked_scatter
)


def orange_suit(photo: Tensor) -> Tensor:
    """An [H, W, 1] mask of the orange pixels below the astronaut's chin."""
    red, green, blue = photo.short()
    orange = (red - green > 45) & (3 * red > 4 * green) & (green > blue + 3)
    orange[:200] = False
    return orange[..., None]


def recolour(steps: Any, photo: Tensor, mask: Tensor) -> Tensor:
    """The whole job, from a uint8 [3, H, W] photograph to normalized [H, W, 3] pixels."""
    pixels = steps.normalize(photo).permute(1, 2, 0)
    selected = steps.select(pixels, mask)
    swapped = selected.view(-1, 3).flip(1)  # red for blue
    return steps.scatter(pixels, mask, swapped)


def median_milliseconds(jobs: list[Callable[[], Tensor]], repeats: int) -> list[float]:
    """The jobs take turns, so that a busy moment slows them alike."""
    times: list[list[float]] = [[] for _ in jobs]
    for _ in range(repeats):
        for job, samples in zip(jobs, times, strict=True):
            start = time.perf_counter()
            job()
            samples.append(1000 * (time.perf_counter() - start))
    return [statistics.median(samples) for samples in times]


def save_picture(photo: Tensor, pixels: Tensor, path: Path) -> None:
    after = (pixels * torch.tensor(STD) + torch.tensor(MEAN)).permute(2, 0, 1)
    path.parent.mkdir(parents=True, exist_ok=True)
    save_image([photo / 255, after], path, padding=8, pad_value=1)


def log_error(guess: Tensor, truth: Tensor) -> Tensor:
    """Ordinary masked code, at which torch.compile breaks the graph."""
    known = truth > 0.5
    error = guess[known].log() - truth[known].log()
    return (error**2).mean() - 0.5 * error.mean() ** 2


def show_fixed_shapes(photo: Tensor) -> None:
    truth = photo / 255
    guess = (truth + torch.rand(truth.shape) / 9 + 0.01).requires_grad_()
    print("\nan unedited loss, under torchmask.compile:")
    print(torchmask.explain(log_error)(guess, truth))

    def gradient(loss: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
        return torch.autograd.grad(loss(guess, truth), guess)[0]

    compilers: list[Any] = [torch.compile, torchmask.compile]
    jobs = [partial(gradient, each(log_error)) for each in compilers]
    for job in jobs:
        torch.testing.assert_close(job(), gradient(log_error), rtol=1e-3, atol=1e-9)
    stock, ours = median_milliseconds(list(jobs), repeats=25)
    print(f"{'loss and gradient':20}{stock:8.2f} ms{ours:9.2f} ms{stock / ours:7.1f}x")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/demo.png"))
    options = parser.parse_args(arguments)

    photo = torch.from_numpy(data.astronaut()).permute(2, 0, 1)
    mask = orange_suit(photo)
    pixels = stock_normalize(photo).permute(1, 2, 0)
    selected = pixels.masked_select(mask)
    expected = recolour(STOCK, photo, mask)
    print(f"torchmask {torchmask.__version__}, torch {torch.__version__}")
    print(f"kernel set: {torchmask.kernel_set()}, threads: {torch.get_num_threads()}")
    print(f"photograph: {list(photo.shape)}, {mask.float().mean():.0%} of its pixels selected")
    print("compiling, which takes a moment ...", flush=True)

    compiled = torch.compile(recolour, fullgraph=True)
    rows: dict[str, Callable[[Any], Tensor]] = {
        "normalize": lambda steps: steps.normalize(photo),
        "masked_select": lambda steps: steps.select(pixels, mask),
        "masked_scatter": lambda steps: steps.scatter(pixels, mask, selected),
        "whole job, eager": lambda steps: recolour(steps, photo, mask),
        "whole job, compiled": lambda steps: compiled(steps, photo, mask),
    }
    # Compiled stock code may round differently, so eager stock code is the reference throughout.
    torch.testing.assert_close(compiled(STOCK, photo, mask), expected)
    for name, row in rows.items():
        reference = expected if name.startswith("whole job") else row(STOCK)
        torch.testing.assert_close(row(OURS), reference, rtol=0, atol=0)
    print("every result equals that of stock PyTorch and torchvision exactly\n")

    print(f"{'':20}{'stock':>11}{'torchmask':>12}{'ratio':>8}")
    for name, row in rows.items():
        stock, ours = median_milliseconds([partial(row, STOCK), partial(row, OURS)], repeats=25)
        print(f"{name:20}{stock:8.2f} ms{ours:9.2f} ms{stock / ours:7.1f}x")

    save_picture(photo, compiled(OURS, photo, mask), options.output)
    print(f"\nbefore and after: {options.output}")
    show_fixed_shapes(photo)


if __name__ == "__main__":
    main()
