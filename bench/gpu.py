"""Times the CUDA kernels beside stock PyTorch, CUB, graph replay and a device-to-device copy."""

import argparse
import ctypes
import json
import os
import subprocess
import sys
import traceback
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import torchmask
from bench.inputs import COMPOSED, MEAN, MEGA, STD, random_mask, values, with_backward
from bench.measure import LIMIT, OURS, STOCK, Case, Contender, capture, measure
from examples import train_depth
from tools import toolchain

COPY = f"{LIMIT}: copy_"
CUB = "cub::DeviceSelect"
REPLAY = "graph replay"
BANDWIDTH_TARGET = 0.8  # of a copy's
CALLS_PER_SYNC = 5


@dataclass
class Work:
    contenders: dict[str, Contender]
    # Memory moves in sectors of 32 bytes, so a random mask over elements spares none of them.
    moved_bytes: int | None
    targets: dict[str, float] = field(default_factory=dict)  # the least ratio, by contender
    scratch_target: float | None = None  # the most, as a share of stock's
    tolerance: float = 0.0


def load_cub() -> Any:
    nvcc = toolchain.find_nvcc()
    if nvcc is None:
        raise RuntimeError("the comparison with CUB needs nvcc")
    folder = toolchain.ROOT / "build" / "bench"
    objects = toolchain.compile_objects({Path("bench/cub_select.cu"): nvcc.command()}, folder)
    library = folder / "libcub_select.so"
    subprocess.run(["c++", "-shared", *objects, *nvcc.link_flags(), "-o", library], check=True)
    function = ctypes.CDLL(str(library)).cub_select
    function.argtypes = [*[ctypes.c_void_p] * 6, ctypes.c_int, ctypes.c_void_p]
    return function


def cub_contender(cub_select: Any, x: Tensor, mask: Tensor, size: int) -> Contender:
    out, count = x.new_empty(size), x.new_empty((), dtype=torch.int32)
    scratch_bytes = ctypes.c_size_t()

    def call(scratch: int | None) -> Tensor:
        pointers = [tensor.data_ptr() for tensor in (x, mask, out, count)]
        stream = torch.cuda.current_stream().cuda_stream
        if error := cub_select(scratch, ctypes.byref(scratch_bytes), *pointers, len(x), stream):
            raise RuntimeError(f"CUB failed with CUDA error {error}")
        return out

    call(None)
    scratch = x.new_empty(scratch_bytes.value, dtype=torch.uint8)
    return lambda: call(scratch.data_ptr())


def pack(x: Tensor, mask: Tensor) -> Work:
    size = int(mask.sum())
    contenders: dict[str, Contender] = {
        OURS: lambda: torchmask.pack(x, mask, size)[0],
        STOCK: lambda: x[mask],
        COMPOSED: lambda: x.index_select(0, torch.nonzero_static(mask, size=size)[:, 0]),
    }
    kept = size * x[0].nbytes
    moved = mask.nbytes + kept + (x.nbytes if x.dim() == 1 else kept)
    return Work(contenders, moved, {STOCK: 1, COMPOSED: 1})


def pack_elements(dtype: torch.dtype, nbytes: int) -> Work:
    x = values(nbytes // dtype.itemsize, dtype=dtype)
    return pack(x, random_mask(len(x)))


def pack_beside_cub(nbytes: int) -> Work:
    x = values(nbytes // 4)
    mask = random_mask(len(x))
    work = pack(x, mask)
    cub_select = load_cub()
    if "TORCHMASK_STAND_IN" not in os.environ:  # which cannot run machine code
        work.contenders[CUB] = cub_contender(cub_select, x, mask, int(mask.sum()))
        work.targets[CUB] = 1 / 1.1
    return work


def pack_rows(nbytes: int) -> Work:
    x = values(nbytes // 1024, 1024, dtype=torch.bfloat16)
    return pack(x, random_mask(len(x)))


def masked_scatter(nbytes: int) -> Work:
    x = values(nbytes // 4)
    mask = random_mask(len(x))
    source = values(int(mask.sum()))
    contenders: dict[str, Contender] = {
        OURS: partial(torchmask.masked_scatter, x, mask, source),
        STOCK: partial(torch.masked_scatter, x, mask, source),
    }
    return Work(contenders, mask.nbytes + source.nbytes + 2 * x.nbytes, {STOCK: 3}, 0.02)


def image_merge(nbytes: int) -> Work:
    text = values(max(nbytes // (32 * MEGA), 1), 1024, 2048, dtype=torch.bfloat16)
    is_image = (torch.arange(1024) < 576).repeat(len(text), 1)[..., None].expand_as(text)
    images = values(len(text) * 576, 2048, dtype=torch.bfloat16)
    arguments = text.requires_grad_(), is_image, images.requires_grad_()
    contenders = {
        OURS: with_backward(torchmask.masked_scatter, *arguments),
        STOCK: with_backward(torch.masked_scatter, *arguments),
    }
    return Work(contenders, None)


def where(nbytes: int) -> Work:
    x, y, mask = values(nbytes // 4), values(nbytes // 4), random_mask(nbytes // 4)
    contenders: dict[str, Contender] = {
        OURS: partial(torchmask.where, mask, x, y),
        STOCK: partial(torch.where, mask, x, y),
    }
    return Work(contenders, mask.nbytes + 3 * x.nbytes)


def pack_misaligned(nbytes: int) -> Work:
    return pack(values(nbytes // 4), random_mask(nbytes // 4 + 3)[3:])


def sparse_indices(nbytes: int) -> Work:
    mask = random_mask(nbytes, density=0.01)
    size = int(mask.sum())
    contenders: dict[str, Contender] = {
        OURS: lambda: torchmask.mask_indices(mask, size)[0],
        STOCK: lambda: mask.nonzero()[:, 0],
    }
    return Work(contenders, mask.nbytes + 8 * size)


def training_step(nbytes: int) -> Work:
    """Stock cannot capture it. Its loss and gradients are eager, and ours are also replayed."""
    # Linear layers over pixels, since the stand-in cannot rehearse a convolution.
    nn, images = torch.nn, torch.rand(max(nbytes >> 24, 1), 3, 64, 64)
    layers = nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 1), nn.Softplus())
    depth = (images[:, :1] + 1) * random_mask(len(images), 1, 64, 64)

    def model(images: Tensor) -> Tensor:
        return layers(images.movedim(1, -1)).movedim(-1, 1)

    def step(loss_of: Callable[..., Tensor]) -> list[Tensor]:
        loss = loss_of(model, images, depth)
        return [loss.detach(), *torch.autograd.grad(loss, list(layers.parameters()))]

    backend = "aot_eager" if nbytes <= MEGA else "inductor"  # a rehearsal has no Triton
    contenders: dict[str, Contender] = {
        OURS: partial(
            step, torchmask.compile(train_depth.depth_loss, backend=backend, static=True)
        ),
        STOCK: partial(step, train_depth.depth_loss),
    }
    return Work(contenders, None, {STOCK: 1}, tolerance=1e-2)


def fill_attention_scores(length: int, nbytes: int) -> Work:
    scores = values(nbytes // (4 * length**2), 2, length, length, dtype=torch.bfloat16)
    mask = random_mask(len(scores), 1, 1, length)
    contenders: dict[str, Contender] = {
        OURS: partial(torchmask.masked_fill, scores, mask, -1e4),
        STOCK: partial(torch.masked_fill, scores, mask, -1e4),
    }
    return Work(contenders, 2 * scores.nbytes)


def bool_sum(nbytes: int) -> Work:
    mask = random_mask(nbytes)
    return Work({OURS: partial(torchmask.bool_sum, mask), STOCK: mask.count_nonzero}, mask.nbytes)


def masked_sum(nbytes: int) -> Work:
    x, mask = values(nbytes // 4), random_mask(nbytes // 4)
    contenders: dict[str, Contender] = {
        OURS: partial(torchmask.masked_sum, x, mask),
        STOCK: lambda: (x * mask).sum(),
    }
    return Work(contenders, x.nbytes + mask.nbytes, tolerance=1e-4)


def mean_over_tokens(nbytes: int) -> Work:
    x = values(nbytes // MEGA, 512, 1024)
    mask = random_mask(len(x), 512, 1)
    contenders: dict[str, Contender] = {
        OURS: partial(torchmask.masked_mean, x, mask, 1),
        STOCK: lambda: (x * mask).sum(1) / mask.sum(1),
    }
    return Work(contenders, int(mask.sum()) * x[0, 0].nbytes, tolerance=1e-4)


def normalize(dtype: torch.dtype, layout: torch.memory_format, nbytes: int) -> Work:
    images = values(nbytes // MEGA, 3, 320, 320, dtype=dtype).contiguous(memory_format=layout)
    mean, std = (torch.tensor(each).view(3, 1, 1) for each in (MEAN, STD))
    planar = torch.contiguous_format
    contenders: dict[str, Contender] = {
        OURS: partial(
            torchmask.normalize, images, MEAN, STD, dtype=torch.float32, memory_format=planar
        ),
        STOCK: lambda: (images.to(torch.float32, memory_format=planar) - mean).div_(std),
    }
    return Work(contenders, images.nbytes + 4 * images.numel(), tolerance=1e-5)


WORK: dict[str, Callable[[int], Work]] = {
    "pack, float32": pack_beside_cub,
    "masked_scatter, float32": masked_scatter,
    "pack, bfloat16 rows": pack_rows,
    "pack, bfloat16": partial(pack_elements, torch.bfloat16),
    "pack, uint8": partial(pack_elements, torch.uint8),
    "where, float32": where,
    "pack, float32 under a misaligned mask": pack_misaligned,
    "mask_indices, 1%": sparse_indices,
    "masked_fill, bfloat16 attention scores": partial(fill_attention_scores, 512),
    "masked_fill, the same in rows of 197": partial(fill_attention_scores, 197),
    "bool_sum": bool_sum,
    "masked_sum, float32": masked_sum,
    "masked_mean over tokens, float32": mean_over_tokens,
    "normalize, float32": partial(normalize, torch.float32, torch.contiguous_format),
    "normalize, interleaved uint8": partial(normalize, torch.uint8, torch.channels_last),
    "image merge, forward and backward": image_merge,
    "training step of a depth model": training_step,
}


def replayed(run: Contender) -> Contender:
    graph, result = capture(run)
    # An autograd graph that stayed alive would tie the leaves to the side stream.
    result = [each.detach() for each in result] if isinstance(result, list) else result

    def replay() -> Any:
        graph.replay()
        return result

    return replay


def finished(run: Contender) -> Contender:
    """Several calls and one wait, which would otherwise weigh on a short kernel."""

    def calls() -> Any:
        for _ in range(CALLS_PER_SYNC):
            result = run()
        torch.cuda.synchronize()
        return result

    return calls


def peak_scratch(run: Contender) -> int:
    """The most GPU memory that a call asked for, beyond what it returned."""
    torch.cuda.reset_peak_memory_stats()
    result = run()
    statistics = torch.cuda.memory_stats()
    del result
    return statistics["requested_bytes.all.peak"] - statistics["requested_bytes.all.current"]


def target(name: str, value: float, bound: float, at_least: bool = True) -> dict[str, Any]:
    met = value >= bound if at_least else value <= bound
    return {"name": name, "value": value, "least" if at_least else "most": bound, "met": met}


def run_work(name: str, nbytes: int) -> dict[str, Any]:
    with torch.device("cuda"):
        work = WORK[name](nbytes)
        source = torch.zeros(nbytes, dtype=torch.uint8)
    contenders = work.contenders | {COPY: partial(torch.empty_like(source).copy_, source)}
    contenders[REPLAY] = replayed(contenders[OURS])
    timed = {who: finished(run) for who, run in contenders.items()}
    timings = {
        who: replace(
            timing,
            seconds=timing.seconds / CALLS_PER_SYNC,
            scratch_bytes=peak_scratch(contenders[who]) if who != CUB else None,
        )
        for who, timing in measure(Case(name, timed, tolerance=work.tolerance), rounds=5).items()
    }

    targets = [
        target(f"speed over {who}", timings[who].ratio, least)
        for who, least in work.targets.items()
    ]
    if work.moved_bytes:
        share = timings[COPY].ratio * work.moved_bytes / (2 * nbytes)
        targets.append(target("share of a copy's bandwidth", share, BANDWIDTH_TARGET))
    ours, theirs = timings[OURS].scratch_bytes, timings[STOCK].scratch_bytes
    if work.scratch_target and ours is not None and theirs:
        targets.append(
            target("share of stock's scratch", ours / theirs, work.scratch_target, False)
        )
    return {
        "moved_bytes": work.moved_bytes,
        "timings": {who: asdict(timing) for who, timing in timings.items()},
        "targets": targets,
    }


def show(name: str, result: dict[str, Any]) -> None:
    print(name)
    for who, timing in result["timings"].items():
        print(f"  {who:<32} {timing['seconds'] * 1e6:10.1f} us  x{timing['ratio']:.2f}")
    for each in result["targets"]:
        bound = each.get("least", each.get("most"))
        verdict = "met" if each["met"] else "MISSED"
        print(f"  {each['name']:<32} {each['value']:10.3f}     target {bound:.2f}: {verdict}")
    sys.stdout.flush()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, required=True, help="where to save the results")
    parser.add_argument(
        "--rehearse", action="store_true", help="use small tensors: the figures mean nothing"
    )
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("there is no GPU; tools/gpu_check.py --rehearse runs this without one")
    nbytes, hardware = MEGA if arguments.rehearse else 256 * MEGA, torch.cuda.get_device_name()
    results: dict[str, Any] = {}
    report = {"gpu": hardware, "torch": torch.__version__, "bytes": nbytes, "results": results}
    print(f"GPU: {hardware}")
    torch.manual_seed(0)
    for name in WORK:
        try:
            results[name] = run_work(name, nbytes)
            show(name, results[name])
        except Exception as error:  # GPU time is scarce, so the other results are still wanted
            traceback.print_exc()
            results[name] = {"error": repr(error)}
        arguments.json.write_text(json.dumps(report, indent=1))
    return int(any("error" in result for result in results.values()))


if __name__ == "__main__":
    sys.exit(main())
