"""Builds the C core, the C++ shim and, where nvcc exists, the CUDA kernels."""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

sys.path.insert(0, str(Path(__file__).resolve().parent))
from tools import toolchain

TORCH_MINOR = ".".join(torch.__version__.split(".")[:2])
if tuple(map(int, TORCH_MINOR.split("."))) < (2, 11):
    sys.exit(f"torchmask needs torch 2.11 or later, but found {torch.__version__}")


class Build(BuildExtension):
    """Compiles C and CUDA itself: torch would compile C as C++, and CUDA only for a CUDA torch."""

    def run(self) -> None:
        self.nvcc = toolchain.find_nvcc()
        self.force = True  # both compile steps know better than setuptools what is out of date
        super().run()
        info = {
            "torch": TORCH_MINOR,
            "cuda": self.nvcc.version() if self.nvcc else None,
            "cuda_architectures": self.nvcc.architectures() if self.nvcc else [],
            "sources": toolchain.source_digest(),
        }
        library = Path(self.get_ext_fullpath(self.extensions[0].name))
        library.with_name("_build_info.json").write_text(json.dumps(info))

    def build_extension(self, ext: Any) -> None:
        c_command = [*toolchain.c_compiler(), *toolchain.C_FLAGS, toolchain.HIDDEN]
        c_command += ["-DTORCHMASK_WITH_CUDA"] if self.nvcc else []
        compilers = dict.fromkeys(toolchain.sources("*.c"), c_command)
        if self.nvcc:
            runtime, toolkit = torch.version.cuda, self.nvcc.version()
            if runtime and runtime.split(".")[0] != toolkit.split(".")[0]:
                warnings.warn(
                    f"nvcc is CUDA {toolkit}, but torch uses {runtime}: the driver must run both",
                    stacklevel=1,
                )
            compilers |= dict.fromkeys(toolchain.sources("*.cu"), self.nvcc.command())
            ext.extra_link_args += self.nvcc.link_flags()
        ext.extra_objects = toolchain.compile_objects(compilers, Path(self.build_temp))
        super().build_extension(ext)


extension = CppExtension(
    "torchmask._C",
    [str(source) for source in toolchain.sources("*.cpp")],
    # Makes every object out of date when torch is replaced in the same place.
    define_macros=[("TORCHMASK_TORCH", TORCH_MINOR)],
    extra_compile_args=[*toolchain.CXX_FLAGS, toolchain.HIDDEN],
    extra_link_args=["-ldl"],
    py_limited_api=True,
)
# As system headers, torch's own raise no warnings.
extension.extra_compile_args += [f"-isystem{folder}" for folder in extension.include_dirs]

setup(
    ext_modules=[extension],
    cmdclass={"build_ext": Build},
    # The binary loads only under the minor version that it was built for.
    install_requires=[f"torch=={TORCH_MINOR}.*"],
    options={
        "bdist_wheel": {"py_limited_api": "cp310"},
        "build_ext": {"build_temp": str(toolchain.OBJECTS)},
    },
)
