"""Starts the stand-in in every Python process that ../run.py leads to, before all else."""

import ctypes
import functools
import os

import aten_on_cpu
import torch

aten_on_cpu.install()
torch.cuda._sleep = lambda _cycles: aten_on_cpu.runtime.stand_in_hold(aten_on_cpu.current_stream())

# TorchScript's fuser would compile a kernel for the card, which the stand-in cannot load.
torch._C._jit_override_can_fuse_on_gpu(False)

# CUPTI would look for a real driver's tables, and crash.
torch.profiler.profiler.supported_activities = lambda: {torch.profiler.ProfilerActivity.CPU}

_open_library = ctypes.CDLL.__init__


def _open_emulated(self, name, *args, **kwargs):
    is_core = str(name).endswith("torchmask/_core.abi3.so")
    _open_library(self, os.environ["TORCHMASK_STAND_IN"] if is_core else name, *args, **kwargs)


ctypes.CDLL.__init__ = _open_emulated

_compile = torch.compile


@functools.wraps(_compile)
def _prepare_triton_too(*args, **kwargs):
    import triton_on_cpu  # noqa: F401  (late, since it takes seconds)

    return _compile(*args, **kwargs)


torch.compile = _prepare_triton_too
