"""Runs an operator on a device with its inputs' exact layouts, and compares results bit for bit."""

import contextlib
import os
import subprocess
import sys
import warnings

import numpy as np
import pytest
import torch
from torch import Tensor

from tools.toolchain import ROOT

# As pyproject.toml has it for this process. Python reads these before it could import the class.
NO_FALLBACK = ["-Werror:torchmask failed", "-Werror:torchmask has turned off"]
with_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="torch 2.16 has none"
)
T, F = True, False
FLOATS = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
UNSIGNED = [torch.uint16, torch.uint32, torch.uint64]
COMPLEX = [torch.complex64, torch.complex128]
FLOAT8 = [
    torch.float8_e4m3fn,
    torch.float8_e4m3fnuz,
    torch.float8_e5m2,
    torch.float8_e5m2fnuz,
    torch.float8_e8m0fnu,
]
NUMERIC = [*FLOATS, *INTEGERS, *UNSIGNED, *COMPLEX, *FLOAT8, torch.complex32, torch.bool]
ALL_DTYPES = [*NUMERIC, torch.float4_e2m1fn_x2, torch.bits8, torch.bits16]

_CARRIERS = {1: np.uint8, 2: np.int16, 4: np.int32, 8: np.int64, 16: np.complex128}
WIDTHS = list(_CARRIERS)


def _storage_bytes(tensor):
    return torch.empty(0, dtype=torch.uint8, device=tensor.device).set_(tensor.untyped_storage())


def _stored(tensor):
    """A NumPy view of the tensor's memory if that is on the CPU, or else of a copy."""
    width = tensor.itemsize
    if tensor.numel() == 0:
        return np.empty(tensor.shape, _CARRIERS[width])
    memory = _storage_bytes(tensor).cpu().numpy()
    strides = [stride * width for stride in tensor.stride()]
    offset = tensor.storage_offset() * width
    return np.ndarray(tensor.shape, _CARRIERS[width], memory, offset, strides)


def bits(tensor):
    """A contiguous CPU copy, in a dtype of the same width that every stock operator moves."""
    copy = _stored(tensor.detach().resolve_conj().resolve_neg()).copy()
    return torch.from_numpy(copy).reshape(-1).view(tensor.shape)


def plain(tensor):
    """A contiguous, aligned CPU copy that is safe to hand to an oracle. A bool becomes 0 or 1."""
    return bits(tensor) != 0 if tensor.dtype == torch.bool else bits(tensor).view(tensor.dtype)


def from_bytes(memory, dtype, shape, strides, offset=0, misalignment=0, device="cpu"):
    """A view of a copy of `memory`. Only the CPU can have it off its natural alignment."""
    if misalignment and device == "cpu":
        block = np.empty(memory.size + 32, np.uint8)
        start = (misalignment - block.ctypes.data) % 16
        copy = torch.frombuffer(block, dtype=torch.uint8, count=memory.size, offset=start)
    else:
        copy = torch.empty(memory.size, dtype=torch.uint8)
    copy.numpy()[:] = memory
    storage = copy.to(device).untyped_storage()
    return torch.empty(0, dtype=dtype, device=device).set_(storage, offset, shape, strides)


def twin(value, device):
    """A copy on `device` with the same strides, offset and view bits. Other values pass through."""
    if not isinstance(value, Tensor):
        return value
    if device == "meta":
        copy = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=device)
    else:
        layout = value.shape, value.stride(), value.storage_offset()
        misalignment = value.untyped_storage().data_ptr() % 16
        copy = from_bytes(_storage_bytes(value).numpy(), value.dtype, *layout, misalignment, device)
    copy = copy.conj() if value.is_conj() else copy
    copy = torch._neg_view(copy) if value.is_neg() else copy
    return copy.requires_grad_(value.requires_grad)


@contextlib.contextmanager
def no_sync(device, unless=False):
    """On CUDA, turns any wait for the device into an error."""
    if device != "cuda" or unless:
        yield
        return
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls the mode a prototype
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def thread_count(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def outputs(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def run(function, device, *args, syncs=False, **options):
    """Calls `function` on copies of `args` on `device`, where it may wait only if it `syncs`."""
    args = [twin(arg, device) for arg in args]
    with no_sync(device, unless=syncs):
        result = function(*args, **options)
    assert {each.device.type for each in outputs(result)} == {device}
    return result


def describe(result):
    """Sizes, dtypes and those strides that an element's address depends on."""
    return [
        (t.shape, t.dtype, [s for s, n in zip(t.stride(), t.shape, strict=True) if n > 1])
        if t.numel()
        else (t.shape, t.dtype)
        for t in outputs(result)
    ]


def run_with_meta(function, device, *args, **options):
    """`run`, and a check that the Meta kernel predicts the result's sizes, dtypes and strides."""
    result = run(function, device, *args, **options)
    assert describe(run(function, "meta", *args, **options)) == describe(result)
    return result


def _assert_same_memory(actual, expected):
    if actual.tobytes() != expected.tobytes():
        ours, theirs = (np.frombuffer(each.tobytes(), np.uint8) for each in (actual, expected))
        wrong = np.flatnonzero(ours != theirs) // actual.itemsize
        raise AssertionError(
            f"{wrong.size} bytes differ, first in element {wrong[0]} of {actual.size}: "
            f"bits {actual.flat[wrong[0]]} should be {expected.flat[wrong[0]]}"
        )


def assert_same(actual, expected):
    """The same shapes, dtypes and bits, on whichever devices."""
    for ours, theirs in zip(outputs(actual), outputs(expected), strict=True):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        _assert_same_memory(bits(ours).numpy(), bits(theirs).numpy())


def assert_close(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, check_device=False, equal_nan=True, **tolerances)


def assert_equal(actual, expected):
    """The same values: any NaN matches any other, and -0 matches 0."""
    assert_close(actual, expected, rtol=0, atol=0)


def assert_writes(expected, function, device, target, *args, **options):
    """In place, `function` returns its target, stores `expected` there and touches nothing else."""
    written, wanted = twin(target, device), twin(target, "cpu")
    assert run(lambda *rest: function(written, *rest, **options), device, *args) is written
    _stored(wanted)[...] = bits(expected).numpy()
    _assert_same_memory(_storage_bytes(written).cpu().numpy(), _storage_bytes(wanted).numpy())


def python(*arguments, cwd=ROOT, **variables):
    """Runs another interpreter, which finds the tests' helpers too."""
    search = [cwd, *(ROOT / "test" / each for each in (".", "helpers", "cuda"))]
    search += filter(None, [os.environ.get("PYTHONPATH")])
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, search)), **variables}
    command = [sys.executable, *NO_FALLBACK, *arguments]
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def lines_of_stderr(done):
    """But for one that inductor prints under plain torch.compile, given nvcc and no GPU."""
    return [each for each in done.stderr.splitlines() if "No CUDA runtime is found" not in each]
