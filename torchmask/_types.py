"""Argument types that the operators share."""

from collections.abc import Sequence
from typing import Literal, TypeAlias

import torch

Number: TypeAlias = bool | int | float | complex
Check: TypeAlias = Literal["at_most", "exact", "none"]
Dims: TypeAlias = int | Sequence[int] | None

# The real dtypes that PyTorch's own masked operators and its compiler take on every device.
COMMON_DTYPES = frozenset(
    [torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
) | {torch.float16, torch.bfloat16, torch.float32, torch.float64}

# An attribute of the 0-dim tensor as which a number leaves a static graph.
STANDS_FOR_A_NUMBER = "_torchmask_number"
