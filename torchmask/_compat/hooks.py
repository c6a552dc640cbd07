"""Attaches torchmask to modules of torch as they are loaded."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from torchmask._compat.features import Feature, disable_if_torch_changed

_waiting: dict[str, Callable[[ModuleType], None]] = {}


def when_imported(name: str, feature: Feature, attach: Callable[[ModuleType], None]) -> None:
    """Calls `attach` with the module `name` once that is loaded, which can take seconds."""
    attach = disable_if_torch_changed(feature)(attach)
    if name in sys.modules:
        attach(sys.modules[name])
        return
    _waiting[name] = attach
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


class _Finder:
    @classmethod
    def find_spec(cls, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in _waiting:
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec: Any = finder.find_spec(name, path, target)
            if spec is not None:
                spec.loader = _Loader(spec.loader)
                return spec
        return None


class _Loader:
    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        _waiting.pop(module.__name__)(module)
