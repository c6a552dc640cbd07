"""torch's own list of operators, with sample inputs for each."""

from unittest import mock

import pytest
import torch

from torchmask._library.loading import abi_of
from torchmask._versions import NEWEST_TORCH

with_the_pinned_op_db = pytest.mark.skipif(
    abi_of(torch.__version__) != NEWEST_TORCH, reason="another torch's op_db gives other cases"
)


def torchs_module():
    """It has `op_db`, and takes seconds to import."""
    # Importing torch's test support would otherwise freeze the flags of torch.backends.
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal import common_methods_invocations
    return common_methods_invocations


def torchs_modules():
    torchs_module()
    from torch.testing._internal.common_modules import module_db

    return module_db
