"""Times the contenders of one case against each other, in one process."""

import ctypes
import gc
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch.profiler import ProfilerActivity, profile

OURS = "torchmask"
STOCK = "stock"
CHUNKED = "stock, chunked"
LIMIT = "limit"
ON_ONE_THREAD = " on one thread"  # ends the name of a contender that ignores the case's threads

Contender = Callable[[], Any]


@dataclass
class Case:
    """One piece of work. `contenders` has OURS, and each of the others gives the same result.

    A name that starts with LIMIT is a plain pass over the same memory, and is only timed.
    A contender returns a tensor, an array, or a sequence of those.
    """

    name: str
    contenders: Mapping[str, Any]  # of Contender
    targets: dict[str, float] = field(default_factory=dict)  # the least ratio, by contender
    tolerance: float = 0.0  # relative and absolute; 0 demands equal values
    threads: int = 1


@dataclass
class Timing:
    seconds: float
    ratio: float  # this contender's time over ours: the median of the rounds
    spread: tuple[float, float]  # the ratio's quartiles
    scratch_bytes: int | None = None


def keep_memory_warm() -> None:
    """Has glibc's malloc reuse freed memory, so that no contender pays for page faults."""
    trim_threshold, most_mappings = -1, -4
    libc = ctypes.CDLL(None)
    if not (libc.mallopt(most_mappings, 0) and libc.mallopt(trim_threshold, -1)):
        sys.exit("this C library's malloc cannot be told to keep memory warm")


def _tensors(result: Any) -> list[torch.Tensor]:
    if isinstance(result, (list, tuple)):
        return [tensor for part in result for tensor in _tensors(part)]
    return [
        result.detach() if isinstance(result, torch.Tensor) else torch.tensor(np.asarray(result))
    ]


def check_agreement(case: Case) -> None:
    ours = [tensor.clone() for tensor in _tensors(case.contenders[OURS]())]
    for name, run in case.contenders.items():
        if name != OURS and not name.startswith(LIMIT):
            torch.testing.assert_close(
                _tensors(run()),
                ours,
                rtol=case.tolerance,
                atol=case.tolerance,
                equal_nan=True,
                msg=f"{case.name}: {name} disagrees with {OURS}",
            )


def peak_scratch(run: Contender) -> int:
    """The most CPU memory that torch held during a call, beyond what the call returned."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as session:
        result = run()
    assert session.profiler is not None and session.profiler.kineto_results is not None
    events = [e for e in session.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    del result
    return peak - max(held, 0)


def capture(step: Contender) -> tuple[torch.cuda.CUDAGraph, Any]:
    """Warms `step` up and captures it, on a side stream. Returns the graph and its results."""
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        step()
    with torch.cuda.graph(graph, stream=side):
        results = step()
    return graph, results


def _time(run: Contender, calls: int) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        run()
    return (time.perf_counter() - start) / calls


def measure(case: Case, rounds: int = 9, sample_seconds: float = 0.004) -> dict[str, Timing]:
    """Each round times every contender once, so that drift in the machine hits them alike."""
    torch.set_num_threads(case.threads)
    check_agreement(case)
    first = {name: min(_time(run, 1), _time(run, 1)) for name, run in case.contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in case.contenders}
    gc.disable()
    try:
        for _ in range(rounds):
            for name, run in case.contenders.items():
                torch.set_num_threads(1 if name.endswith(ON_ONE_THREAD) else case.threads)
                if first[name] < sample_seconds * 2:
                    run()  # so that it does not pay for what the previous contender left in cache
                samples[name].append(_time(run, max(1, int(sample_seconds / first[name]))))
    finally:
        gc.enable()
        torch.set_num_threads(case.threads)
    timings = {}
    for name, times in samples.items():
        ratios = [theirs / ours for theirs, ours in zip(times, samples[OURS], strict=True)]
        low, middle, high = statistics.quantiles(ratios, n=4)
        timings[name] = Timing(statistics.median(times), middle, (low, high))
    return timings
