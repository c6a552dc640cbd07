"""AOT autograd cannot trace every block of `inference_mode`."""

from torchmask._compat.runtime import modes
from torchmask._compile.ir.program import Program


def replace_inference_mode(program: Program) -> None:
    for each in program.graphs() if program.options.pads else ():
        modes.replace_inference_mode(each.graph)
