"""The FFTs."""

from torchmask._compat.graphs import private_ops
from torchmask._compile.operators.on_a_side import ALWAYS
from torchmask._compile.operators.table import declare

declare(private_ops.FFT_R2C, private_ops.FFT_C2R, private_ops.FFT_C2C, harmless=ALWAYS)
