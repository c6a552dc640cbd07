"""Tiny programs that are right only if a hook into torch really fires.

They use the whole package, so no part of it imports them. vetting.py runs them as a program, and
the tests show that each one fails without its hook. None needs a GPU or runs a C++ compiler's code.
"""

from torchmask._compat.probes import branches, counts, frontends, gradients, inductor
from torchmask._compat.probes.common import PROBES

__all__ = ["PROBES", "branches", "counts", "frontends", "gradients", "inductor"]
