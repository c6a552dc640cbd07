"""The messages that more than one file gives."""

import torch

STATIC_REFUSAL = "torchmask.compile(static=True):"
EXPORT_REFUSAL = "torchmask.export:"
MISFIT = f"torchmask cannot steer the tracing of torch {torch.__version__}"
OVER_CAPACITY = "a mask selects more positions than capacity allows"
ASSUMED = ": tracing assumed this under static=True"
DRAWS_DIFFER = (
    "random numbers are drawn for a padded selection or on one side of a branch, "
    "and differ from eager code's"
)
USE_PACK = (
    "Write rows, count = torchmask.pack(x, mask, size). Only the first `count` rows are real."
)
USE_A_NUMBER = "Pass the size as a Python number."
USE_A_BACKEND = 'Use backend="inductor" or "aot_eager".'
USE_STATIC = "Pass static=True to make that an assert on the device."
USE_WHERE = "Compute both sides, and choose between them with torch.where."
USE_STATIC_AND_A_BACKEND = f'{USE_STATIC} That needs backend="inductor" or "aot_eager".'
LEAKS_OUT_OF_A_SIDE = "a tensor made inside this `if` is used after it, and cannot be merged"
USE_EQUALITY = "Write == or !=."
