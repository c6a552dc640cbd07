"""torch's own list of operators, with sample inputs for each."""

from unittest import mock


def torchs_module():
    """It has `op_db`, and takes seconds to import."""
    # Importing torch's test support would otherwise freeze the flags of torch.backends.
    with mock.patch("torch.backends.disable_global_flags"):
        from torch.testing._internal import common_methods_invocations
    return common_methods_invocations
