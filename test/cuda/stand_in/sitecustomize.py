"""Starts the stand-in in every Python process that ../run.py leads to, before all else."""

import os

import aten_on_cpu
import torch

aten_on_cpu.install()
torch.cuda._sleep = lambda _cycles: aten_on_cpu.runtime.stand_in_hold(aten_on_cpu.current_stream())

_load_library = torch.ops.load_library


def _load_emulated(path):
    is_torchmask = path.endswith("torchmask/_C.abi3.so")
    _load_library(os.environ["TORCHMASK_STAND_IN"] if is_torchmask else path)


torch.ops.load_library = _load_emulated
