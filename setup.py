"""Builds two libraries: the core, of C and CUDA, and the C++ shim that gives it to torch."""

import json
import os
import subprocess
import sys
import warnings
import zipfile
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

sys.path.insert(0, str(Path(__file__).resolve().parent))
from tools import toolchain

OLDEST_TORCH = toolchain.VERSIONS["OLDEST_TORCH"]
# Prints where the interpreter finds its packages, if a supported torch is among them.
PATH_WITH_TORCH = f"""
import importlib.metadata, os, sys
minor = lambda version: tuple(map(int, version.split(".")[:2]))
if minor(importlib.metadata.version("torch")) >= minor("{OLDEST_TORCH}"):
    print(os.pathsep.join(filter(None, sys.path)), end="")
"""


def reveal_users_torch() -> bool:
    """pip hides the user's packages from a build, and would fetch gigabytes of another torch."""
    # -E ignores the variables by which it hides them.
    command = [sys.executable, "-E", "-c", PATH_WITH_TORCH]
    folders = subprocess.run(command, capture_output=True, text=True).stdout
    sys.path += [each for each in folders.split(os.pathsep) if each and each not in sys.path]
    return bool(folders)


def warn_of_another_cuda(nvcc: toolchain.Nvcc) -> None:
    import torch

    runtime, toolkit = torch.version.cuda, nvcc.version()
    if runtime and runtime.split(".")[0] != toolkit.split(".")[0]:
        warnings.warn(
            f"nvcc is CUDA {toolkit}, but torch uses {runtime}: the driver must run both",
            stacklevel=1,
        )


def compile_or_explain(compilers: dict[Path, list[str]]) -> list[str]:
    """setuptools prints an error of its own kind with no traceback."""
    import torch

    try:
        return toolchain.compile_objects(compilers, toolchain.OBJECTS)
    except toolchain.FailedToCompile as failure:
        if failure.source != toolchain.SHIM:
            raise CompileError(f"{failure.source} does not compile: see above") from None
        explain = toolchain.VERSIONS["why_the_shim_failed"]
        raise CompileError(explain(failure.output, torch.__version__)) from None


core = Extension("torchmask._core", [], language="c++")
shim = Extension("torchmask._C", [], language="c++")


class Build(build_ext):
    """Compiles for itself: setuptools knows no CUDA, and torch would compile C as C++."""

    def get_ext_filename(self, fullname: str) -> str:
        """The same under every Python, since neither library calls it."""
        return f"{fullname.replace('.', os.sep)}.abi3.so"

    def run(self) -> None:
        nvcc = toolchain.find_nvcc()
        if nvcc:
            warn_of_another_cuda(nvcc)
        compilers = {toolchain.SHIM: toolchain.shim_compiler(), **toolchain.core_compilers(nvcc)}
        shim_object, *core.extra_objects = compile_or_explain(compilers)
        core.extra_link_args = [*toolchain.CORE_LINK_FLAGS, *(nvcc.link_flags() if nvcc else [])]
        shim.extra_objects = [shim_object, f"{self.build_lib}/torchmask/{toolchain.CORE_NAME}"]
        shim.extra_link_args = toolchain.torch_link_flags()
        self.force = True  # setuptools does not see that an object has changed
        super().run()
        folder = Path(self.get_ext_fullpath(shim.name)).parent
        self.write_record(folder / "_build_info.json", nvcc)
        with zipfile.ZipFile(folder / "_shim_sources.zip", "w", strict_timestamps=False) as archive:
            for source in toolchain.shim_sources():
                archive.write(source, source.relative_to("csrc"))
        if self.inplace and not self.editable_mode:
            self.run_command("egg_info")  # dynamo finds the backend by its entry point

    def write_record(self, path: Path, nvcc: toolchain.Nvcc | None) -> None:
        import torch

        record = {
            "torch": torch.__version__,
            "cuda": nvcc.version() if nvcc else None,
            "cuda_architectures": nvcc.architectures() if nvcc else [],
            "sources": toolchain.source_digest(),
        }
        path.write_text(json.dumps(record))


class Wheel(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        """It suits every Python, and a free-threaded one would reject abi3."""
        return "py3", "none", super().get_tag()[2]


setup(
    ext_modules=[core, shim],
    cmdclass={"build_ext": Build, "bdist_wheel": Wheel},
    setup_requires=[] if reveal_users_torch() else [f"torch>={OLDEST_TORCH}"],
)
