"""`torch.func.functionalize` takes no custom operator that writes, but it does take a copy."""

from functools import partial
from typing import Any

import torch

from torchmask._compat.frontends import transforms
from torchmask._library import overloads

_library = torch.library.Library("torchmask", "IMPL")


def _write(op: Any, usual: Any, keys: Any, *args: Any, **options: Any) -> Any:
    if transforms.is_functionalizing():
        return args[0].copy_(op(*args, **options))
    return usual.call_boxed(keys, *args, **options)


def _register() -> None:
    for name in ("masked_fill", "masked_scatter", "normalize", "unpack"):
        for op, in_place in zip(overloads(name), overloads(f"{name}_"), strict=True):
            usual = torch.library.get_kernel(in_place, transforms.ENTRY_KEY)
            _library.impl(
                in_place, partial(_write, op, usual), transforms.ENTRY_KEY, with_keyset=True
            )


_register()
