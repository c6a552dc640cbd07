"""Ordinary masked code under torchmask.compile and under torch.compile, forward and backward."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import torchmask
from bench.measure import OURS, STOCK, Case

COMPILERS: dict[str, Any] = {OURS: torchmask.compile, STOCK: torch.compile}


def log_depth(pred: Tensor, target: Tensor, m: Tensor) -> Tensor:
    d = pred[m].log() - target[m].log()
    return (d**2).mean() - 0.5 * d.mean() ** 2


def l1(pred: Tensor, target: Tensor, m: Tensor) -> Tensor:
    return (pred[m] - target[m]).abs().mean()


def smooth_l1(pred: Tensor, target: Tensor, m: Tensor) -> Tensor:
    return functional.smooth_l1_loss(pred[m], target[m])


def computed_mask(pred: Tensor, target: Tensor, m: Tensor) -> Tensor:
    valid = m & (target < 1.5)
    return functional.mse_loss(pred[valid], target[valid])


def assignment(x: Tensor, other: Tensor, m: Tensor) -> Tensor:
    y = x.clone()
    y[m] = other[m] * 2 + x[m]
    return y.square().mean()


def entropy(logits: Tensor, other: Tensor, m: Tensor) -> Tensor:
    return -(logits[m].log_softmax(1) * other[m]).mean()


def head(hidden: Tensor, weight: Tensor, m: Tensor) -> Tensor:
    return (hidden[m] @ weight).square().mean()


# The function, the shapes of its two tensors, and how many leading dimensions the mask covers.
WORK: dict[str, tuple[Callable[..., Tensor], tuple[int, ...], tuple[int, ...], int]] = {
    "log-depth loss, 1M": (log_depth, (1024, 1024), (1024, 1024), 2),
    "L1 loss, 1M": (l1, (1024, 1024), (1024, 1024), 2),
    "L1 loss, 4K": (l1, (64, 64), (64, 64), 2),
    "MSE under a computed mask, 1M": (computed_mask, (1024, 1024), (1024, 1024), 2),
    "box loss, [64K,4]": (smooth_l1, (65536, 4), (65536, 4), 1),
    "assignment, 1M": (assignment, (1024, 1024), (1024, 1024), 2),
    "L1 loss on rows, [4K,256]": (l1, (4096, 256), (4096, 256), 1),
    "softmax on rows, [1K,1K]": (entropy, (1024, 1024), (1024, 1024), 1),
    "linear head, [4K,256] by 256": (head, (4096, 256), (256, 256), 1),
}


def _step(function: Any, x: Tensor, other: Tensor, mask: Tensor) -> Callable[[], Any]:
    def step() -> Any:
        loss = function(x, other, mask)
        return loss, *torch.autograd.grad(loss, x)

    return step


def _inputs(name: str, percent: int) -> tuple[Tensor, Tensor, Tensor]:
    _, shape, other_shape, covered = WORK[name]
    x, other = torch.rand(shape) + 0.5, torch.rand(other_shape) + 0.5
    return x.requires_grad_(), other, torch.rand(shape[:covered]) < percent / 100


def cases() -> Iterator[Case]:
    for name, (function, *_) in WORK.items():
        torch.compiler.reset()
        compiled = {each: compiler(function) for each, compiler in COMPILERS.items()}
        for percent in (1, 10, 50, 100):
            inputs = _inputs(name, percent)
            steps = {each: _step(own, *inputs) for each, own in compiled.items()}
            goal = 2 if function is log_depth and percent == 50 else 0.95
            yield Case(f"{name}, {percent}%", steps, {STOCK: goal}, tolerance=1e-3)


def _seconds_to_compile(compiler: str, terms: int) -> float:
    def losses(pred: Tensor, target: Tensor, m: Tensor) -> Tensor:
        parts = [log_depth(pred + n, target, m & (target > n / terms)) for n in range(terms)]
        return torch.stack(parts).sum()

    torch.compile(torch.sin)(torch.ones(64))  # inductor's own start, which is the same for both
    step = _step(COMPILERS[compiler](losses), *_inputs("L1 loss, 4K", 50))
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def main() -> None:
    """Compile times, each in a new process with empty caches."""
    environment = os.environ | {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}
    for terms in (1, 8):
        seconds = {}
        for compiler in COMPILERS:
            code = (
                f"import bench.compiled as b; print(b._seconds_to_compile({compiler!r}, {terms}))"
            )
            printed = subprocess.check_output([sys.executable, "-c", code], env=environment)
            seconds[compiler] = float(printed)
        ratio = seconds[STOCK] / seconds[OURS]
        print(f"{terms} log-depth losses: {seconds[OURS]:.1f} s; stock {ratio:.2f}", flush=True)


if __name__ == "__main__":
    main()
