"""Runs Python with these arguments where CUDA works: on the GPU, or else on the stand-in.

For example: python test/cuda/run.py -m pytest -m cuda. TORCHMASK_STAND_IN=1 passes over a GPU.
"""

import os
import platform
import subprocess
import sys
from pathlib import Path

import torch

HERE = Path(__file__).resolve().parent
sys.path[:0] = [str(HERE.parent / "helpers"), str(HERE.parents[1])]

import native  # noqa: E402

from tools import toolchain  # noqa: E402
from tools.toolchain import ROOT  # noqa: E402

STAND_IN = (HERE / "stand_in").relative_to(ROOT)
BUILD = ROOT / "build" / "stand_in"
OPTIMISED = ["-O2", "-fPIC"]


def what_is_missing(nvcc):
    from torchmask._library import BUILD_INFO

    needs = {
        "an x86-64 machine": platform.machine() == "x86_64",
        "a build of torch for CUDA 13": (torch.version.cuda or "").startswith("13."),
        "the CUDA 13 toolkit": nvcc and nvcc.version().startswith("13."),
        "a build of torchmask with CUDA": BUILD_INFO["cuda"],
    }
    return [name for name, present in needs.items() if not present]


def link(library, objects, *flags):
    subprocess.run(["g++", "-shared", *objects, *flags, "-o", library], check=True)
    return library


def build_runtime(nvcc):
    command = ["g++", "-std=c++17", *native.FLAGS, *OPTIMISED, *nvcc.include_flags()]
    sources = [STAND_IN / "device.cpp", STAND_IN / "streams.cpp"]
    objects = toolchain.compile_objects(dict.fromkeys(sources, command), BUILD)
    return link(BUILD / "libcuda.so.1", objects, "-Wl,-soname,libcuda.so.1")


def build_core(runtime):
    """The objects of the real core, but for the .cu files, which are built to be emulated."""
    sources = [*toolchain.sources("*.cu"), Path("test/cuda/simt/simt.cpp"), STAND_IN / "launch.cpp"]
    command = [*native.EMULATE, *OPTIMISED, toolchain.HIDDEN]
    emulated = toolchain.compile_objects(dict.fromkeys(sources, command), BUILD)
    real = native.real_objects(toolchain.sources("*.c"))
    return link(BUILD / "core.so", [*emulated, *real], *toolchain.CORE_LINK_FLAGS, runtime)


def stand_in_environment():
    nvcc = toolchain.find_nvcc()
    if missing := what_is_missing(nvcc):
        print(f"There is no GPU, and the stand-in needs {' and '.join(missing)}.", flush=True)
        if os.environ.get("CI") == "true":
            sys.exit(1)
        return {}  # pytest then skips each case, and says why
    runtime = build_runtime(nvcc)
    print("CUDA is the stand-in: nothing runs on a GPU.", flush=True)
    search = [str(ROOT / STAND_IN), *filter(None, [os.environ.get("PYTHONPATH")])]
    return {
        "TORCHINDUCTOR_COMPILE_THREADS": "1",  # each worker would start a stand-in of its own
        "LD_PRELOAD": str(runtime),
        "PYTHONPATH": os.pathsep.join(search),
        "TORCHMASK_STAND_IN": str(build_core(runtime)),
    }


if __name__ == "__main__":
    on_gpu = torch.cuda.is_available() and "TORCHMASK_STAND_IN" not in os.environ
    environment = os.environ | ({} if on_gpu else stand_in_environment())
    os.execve(sys.executable, [sys.executable, *sys.argv[1:]], environment)
