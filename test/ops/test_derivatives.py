"""A derivative takes any number of tensors, and a mistake in one is refused when it is defined."""

from pathlib import Path

import native
import pytest
from support import python

from tools import toolchain

CORE = toolchain.ROOT / "torchmask" / toolchain.CORE_NAME
# In a process of its own, since it adds operators to the library's namespace.
DEFINE = """
import ctypes, sys, torch
ctypes.CDLL(sys.argv[2])
define = ctypes.CDLL(sys.argv[1]).define_weighted
define.restype = ctypes.c_char_p
for names in ["right d c scale", "typo d c scael", "type d scale scale", "lost c d scale"]:
    print(define(*names.encode().split()).decode().partition("torchmask::")[0].strip())
leaves = [torch.tensor(value, requires_grad=True) for value in (1.0, 2.0, 3.0, 4.0)]
print(*map(float, torch.autograd.grad(torch.ops.torchmask.right(10.0, *leaves), leaves)))
"""


@pytest.mark.slow
def test_mistakes_are_refused_and_five_arguments_work(tmp_path):
    native.require("g++")
    command = [*toolchain.shim_compiler(), "-O0", "-fvisibility=default"]
    own = native.compile_all("mistakes", command, [Path("test/ops/derivative_mistakes.cpp")])
    shim = native.real_objects([toolchain.SHIM])
    objects = [*own, *shim, CORE, *toolchain.torch_link_flags()]
    library = native.link(["g++", "-shared"], objects, tmp_path / "mistakes.so")
    done = python("-c", DEFINE, str(library), str(CORE))
    assert done.stdout.splitlines() == [
        "",
        "a derivative names scael, which is not in",
        "a derivative takes scale for a TensorType in",
        "d has no gradient in",
        "10.0 10.0 40.0 30.0",
    ], done.stderr
