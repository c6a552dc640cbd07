"""Attaches torchmask to parts of torch, so that one that has changed costs only its own feature."""

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch

_turned_off: set[str] = set()
_waiting: dict[str, Callable[[ModuleType], None]] = {}


def is_on(feature: str) -> bool:
    return feature not in _turned_off


@contextlib.contextmanager
def providing(feature: str) -> Iterator[None]:
    """An error in the block turns `feature` off, with one warning, and goes no further."""
    try:
        yield
    except Exception as error:
        if is_on(feature):
            _turned_off.add(feature)
            warnings.warn(
                f"torchmask has turned off {feature}, which does not fit torch "
                f"{torch.__version__} ({type(error).__name__}: {error}). Its operators still work.",
                RuntimeWarning,
                stacklevel=3,
            )


def when_imported(name: str, feature: str, attach: Callable[[ModuleType], None]) -> None:
    """Calls `attach` with the module `name` once that is loaded, which can take seconds."""
    attach = providing(feature)(attach)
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
