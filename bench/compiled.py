"""Ordinary masked code under torchmask.compile and under torch.compile, forward and backward."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from types import FunctionType
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.nn import functional

import torchmask
from bench.measure import OURS, STOCK, Case

ONE_GRAPH = "stock with fullgraph=True"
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


def _twin(function: Any) -> Any:
    """Dynamo keeps compiled code by code object."""
    return FunctionType(function.__code__.replace(), globals())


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


def cosine(pred: Tensor, target: Tensor, m: Tensor) -> Tensor:
    return functional.cosine_similarity(pred[m], target[m]).mean()


def classes(logits: Tensor, target: Tensor, m: Tensor) -> Tensor:
    return functional.cross_entropy(logits[m], target[m])


def log_gamma(x: Tensor, other: Tensor, m: Tensor) -> Tensor:
    return x[m].lgamma().mean()


def buckets(x: Tensor, boundaries: Tensor, m: Tensor) -> Tensor:
    kept = x[m]
    return (kept * torch.bucketize(kept.detach(), boundaries)).mean()


def unpadded() -> Iterator[Case]:
    """Work that padding would make slower, so that its selections run on the kernels."""
    flat = torch.rand(1 << 20) + 0.5
    work: list[tuple[Any, ...]] = [
        ("smooth L1 loss, [200000,4]", smooth_l1, *torch.randn(2, 200_000, 4), 2),
        ("cosine similarity, [16384,128]", cosine, *torch.randn(2, 16384, 128), 1.3),
        (
            "cross entropy, [65536,21]",
            classes,
            torch.randn(65536, 21),
            torch.randint(21, [65536]),
            1.3,
        ),
        ("lgamma, 1M", log_gamma, flat, flat, 0.95),
        ("bucketize, 1M", buckets, flat, torch.linspace(0, 2, 256), 0.95),
    ]
    for name, function, x, other, goal in work:
        torch.compiler.reset()
        compiled = {
            OURS: torchmask.compile(_twin(function)),
            STOCK: torch.compile(_twin(function)),
            ONE_GRAPH: torch.compile(_twin(function), fullgraph=True),
        }
        for percent in (2, 10, 50):
            inputs = x.clone().requires_grad_(), other, torch.rand(len(x)) < percent / 100
            steps = {each: _step(own, *inputs) for each, own in compiled.items()}
            yield Case(f"{name}, {percent}%", steps, {STOCK: goal, ONE_GRAPH: goal}, tolerance=1e-3)


def row_sum(x: Tensor, other: Tensor, m: Tensor) -> Tensor:
    return x[m].sum(0).square().sum()


def row_assignment(x: Tensor, rows: Tensor, m: Tensor) -> Tensor:
    y = x.clone()
    y[m] = rows
    return y.square().mean()


def kept_max(x: Tensor, other: Tensor, m: Tensor) -> Tensor:
    return x[m].max()


def copied(x: Tensor, other: Tensor, m: Tensor) -> Tensor:
    y = other.clone()
    y[m] = x[m]
    return y.square().mean()


def added(x: Tensor, other: Tensor, m: Tensor) -> Tensor:
    y = other.clone()
    high = other > 1.5
    y[high] += x[high]
    return y.square().mean()


def scatter(x: Tensor, other: Tensor, m: Tensor) -> Tensor:
    return other.masked_scatter(m, x).square().mean()


def machinery() -> Iterator[Case]:
    """Each part that does what another part could, against the compiler with that part off."""
    rows, flat = torch.rand(4096, 256), torch.rand(1 << 20)
    by_row, by_element = torch.rand(4096) < 0.5, torch.rand(1 << 20) < 0.5
    early = mock.patch("torchmask._compile.rewrite.early._rewrite", return_value=[])
    halves = mock.patch("torchmask._compile.operators.bools.WORTH_CONVERTING", 1 << 62)
    for name, function, switch, x, other, mask in (
        ("early reduction, [4K,256]", row_sum, early, rows, rows, by_row),
        ("early reduction, 1M", kept_max, early, flat, flat, by_element),
        ("early where, [4K,256]", copied, early, rows, rows + 1, by_row),
        ("early where, 1M", copied, early, flat, flat + 1, by_element),
        ("early addition under a computed mask, 1M", added, early, flat, flat + 1, by_element),
        ("early assignment, [4K,256]", row_assignment, early, rows, rows[by_row], by_row),
        ("early assignment, 1M", row_assignment, early, flat, flat[by_element], by_element),
        ("early masked_scatter, 1M", scatter, early, flat, flat, by_element),
        ("float16 mask in a padded L1 loss, 1M", l1, halves, flat, flat + 1, by_element),
    ):
        torch.compiler.reset()
        steps, inputs = {}, (x.clone().requires_grad_(), other, mask)
        for contender, state in ((OURS, contextlib.nullcontext()), ("without", switch)):
            steps[contender] = _step(torchmask.compile(_twin(function)), *inputs)
            # The caches know nothing of the switch.
            with state, mock.patch.object(torch.compiler.config, "force_disable_caches", True):
                steps[contender]()
        # These two stay for the backends that get no padding, and need only not lose.
        goal = 1.0 if function in (copied, added) else 1.1
        yield Case(name, steps, {"without": goal}, tolerance=1e-3)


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
