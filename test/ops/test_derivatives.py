"""A derivative takes any number of tensors, and a mistake in one is refused when it is defined."""

from pathlib import Path

import native
import torch
from support import python
from torch.utils.cpp_extension import include_paths

from tools import toolchain

# In a process of its own, since it adds operators to the library's namespace.
DEFINE = """
import ctypes, sys, torch
define = ctypes.CDLL(sys.argv[1]).define_weighted
define.restype = ctypes.c_char_p
for names in ["right d c scale", "typo d c scael", "type d scale scale", "lost c d scale"]:
    print(define(*names.encode().split()).decode().partition("torchmask::")[0].strip())
leaves = [torch.tensor(value, requires_grad=True) for value in (1.0, 2.0, 3.0, 4.0)]
print(*map(float, torch.autograd.grad(torch.ops.torchmask.right(10.0, *leaves), leaves)))
"""


def test_mistakes_are_refused_and_five_arguments_work(tmp_path):
    native.require("g++")
    command = ["g++", "-std=c++20", "-fPIC", *(f"-isystem{each}" for each in include_paths())]
    own = native.compile_all(
        f"torch-{torch.__version__}", command, [Path("test/ops/derivative_mistakes.cpp")]
    )
    machinery = native.real_objects(set(toolchain.sources("*.cpp")) - {Path("csrc/register.cpp")})
    host = native.compile_all("host", ["gcc", "-fPIC"], [Path("csrc/shim/host.c")])  # without CUDA
    objects = [*own, *machinery, *host, *native.real_objects(native.core_sources())]
    library = native.link(["g++", "-shared"], [*objects, *native.TORCH], tmp_path / "mistakes.so")
    done = python("-c", DEFINE, str(library))
    assert done.stdout.splitlines() == [
        "",
        "a derivative names scael, which is not in",
        "a derivative takes scale for a TensorType in",
        "d has no gradient in",
        "10.0 10.0 40.0 30.0",
    ], done.stderr
