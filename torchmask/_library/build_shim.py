"""Builds the shim in the current folder, which holds its sources and the core.

It is run as a program: importing torch's builder starts the CUDA driver, and a process that has
done so cannot use CUDA after a fork.
"""

import ctypes
import os
import sys

import ninja
from torch.utils import cpp_extension

if __name__ == "__main__":
    name, core = sys.argv[1:]
    # The builder looks only on PATH, which lacks ninja in a venv that is not activated.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), ninja.BIN_DIR])
    ctypes.CDLL(os.path.abspath(core))  # the builder loads what it has built
    cpp_extension.load(
        name,
        ["UnifiedSource.cpp"],
        extra_cflags=["-O2", "-fvisibility=hidden"],
        extra_ldflags=[core],
        build_directory=os.getcwd(),
        is_python_module=False,
    )
