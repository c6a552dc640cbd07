"""masked_select beside the fastest filters elsewhere. A rival that is not installed is left out."""

import ctypes
import importlib.util
import os
import subprocess
import timeit
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

import torchmask
from bench.inputs import INTEGERS, MEGA, random_mask, values
from bench.measure import LIMIT, OURS, Case, Contender
from tools import toolchain

Rival = Callable[[Tensor, Tensor], Contender]


def _polars() -> Rival | None:
    if not importlib.util.find_spec("polars"):
        return None
    os.environ["POLARS_MAX_THREADS"] = "1"
    import polars

    def contender(x: Tensor, mask: Tensor) -> Contender:
        column, bools = polars.Series(x.numpy()), mask.numpy()
        return lambda: column.filter(polars.Series(bools))

    return contender


def _highway() -> Rival | None:
    compiler = ["c++", "-std=c++17", "-O3", "-march=native", "-fPIC"]
    # Under gcc, releases before 1.1 copy a table for each vector, and would be an unfair rival.
    probe = "#include <hwy/highway.h>\nstatic_assert(HWY_MAJOR > 1 || HWY_MINOR >= 1);"
    check = [*compiler, "-fsyntax-only", "-xc++", "-"]
    if subprocess.run(check, input=probe.encode(), capture_output=True).returncode != 0:
        return None
    folder = toolchain.ROOT / "build" / "bench"
    objects = toolchain.compile_objects({Path("bench/highway_select.cpp"): compiler}, folder)
    library = folder / "libhighway_select.so"
    subprocess.run(["c++", "-shared", *objects, "-o", library], check=True)
    select = ctypes.CDLL(str(library)).highway_select
    select.argtypes = [*[ctypes.c_void_p] * 3, ctypes.c_size_t, ctypes.c_int, ctypes.c_bool]
    select.restype = ctypes.c_size_t

    def contender(x: Tensor, mask: Tensor) -> Contender:
        out = torch.empty_like(x)
        given = out.data_ptr(), x.data_ptr(), mask.data_ptr(), len(x), x.itemsize
        # The faster of two forms, since compressing straight into memory is slow on Zen 4.
        forms = (partial(select, *given, in_registers) for in_registers in (False, True))
        call, array = min(forms, key=lambda each: min(timeit.repeat(each, number=1))), out.numpy()
        return lambda: array[: call()]

    return contender


@cache
def installed_rivals() -> dict[str, Rival]:
    found = {"Polars": _polars(), "Highway": _highway()}
    rivals = {name: rival for name, rival in found.items() if rival}
    for name in found.keys() - rivals.keys():
        print(f"{name} is missing or too old, and is left out")
    return rivals


def cases() -> Iterator[Case]:
    rivals = installed_rivals()
    goals = {"Polars": 1, "Highway": 0.9}
    for label, length in (("256K", MEGA // 4), ("4M", 4 * MEGA)):
        mask = random_mask(length)
        for dtype in INTEGERS:
            if (label, dtype.itemsize) == ("4M", 4):
                continue  # the suite `targets` has it
            x = values(length, dtype=dtype)
            contenders = {
                OURS: partial(torchmask.masked_select, x, mask),
                **{name: rival(x, mask) for name, rival in rivals.items()},
                f"{LIMIT}: clone": x.clone,
            }
            name = f"masked_select, {label} of {dtype.itemsize} bytes"
            yield Case(name, contenders, {name: goals[name] for name in rivals})
