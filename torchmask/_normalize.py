"""The Normalize module. Stored pickles name this file, for the functions too."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from torchmask._compat.runtime import trees
from torchmask._ops.normalize import UNSCALED, Statistic, normalize, normalize_, tv_tensors
from torchmask._ops.normalize_any import normalize_by_tensors

__all__ = ["Normalize", "normalize", "normalize_"]

_STATISTICS = ("mean", "std")


def _images_among(leaves: list[Any]) -> list[int]:
    """By torchvision's rule: the images and videos, or without one, the first plain tensor."""
    pillow, kinds = sys.modules.get("PIL.Image"), tv_tensors()
    if pillow and any(isinstance(each, pillow.Image) for each in leaves):
        raise TypeError("Normalize: the image should be a Tensor, but is a PIL image")
    visual, marked = ((kinds.Image, kinds.Video), kinds.TVTensor) if kinds else ((), ())
    images = [i for i, each in enumerate(leaves) if isinstance(each, visual)]
    plain = [
        i
        for i, each in enumerate(leaves)
        if isinstance(each, Tensor) and not isinstance(each, marked)
    ]
    return images or plain[:1]


class Normalize(nn.Module):
    """`normalize` as a module, for `nn.Sequential` and in place of torchvision's.

    It takes an image, or a sample of any structure, whose images and videos it normalizes.

    `mean` and `std` are buffers: they are in the state dict and follow `.to(device)`. They stay
    float64 through `.half()` and the like, which would otherwise round them. A state dict that has
    neither, as one saved with torchvision's module, gives them the constructor's values.
    """

    mean: Tensor
    std: Tensor
    __jit_ignored_attributes__ = ("_given",)

    def __init__(
        self,
        mean: Statistic,
        std: Statistic,
        inplace: bool = False,
        *,
        scale: float = UNSCALED,
        dtype: torch.dtype | None = None,
        memory_format: torch.memory_format | None = None,
    ) -> None:
        super().__init__()
        self._given: dict[str, Any] = {}  # as lists, which the meta device does not lose
        for name, values in zip(_STATISTICS, (mean, std), strict=True):
            exact = torch.as_tensor(values, dtype=torch.float64)
            self.register_buffer(name, torch.atleast_1d(exact).detach().clone())
            self._remember(name, values)
        self.inplace = inplace
        self.scale = scale
        self.dtype = dtype
        self.memory_format = memory_format

    def __call__(self, *sample: Any, **named: Any) -> Any:
        """Several arguments are one sample. `forward` takes one, so that it can be scripted."""
        return super().__call__(*(sample if len(sample) < 2 else [sample]), **named)

    def forward(self, tensor: Tensor) -> Tensor:
        if torch.jit.is_scripting():
            return normalize_by_tensors(
                tensor,
                self.mean,
                self.std,
                self.inplace,
                float(self.scale),
                self.dtype,
                self._format_number,
            )
        return self._of_sample(tensor)

    @torch.jit.unused
    def _of_sample(self, sample: Tensor) -> Tensor:
        if type(sample) is Tensor or isinstance(sample, Proxy):
            return self._of_image(sample)
        leaves, structure = trees.tree_flatten(sample)
        if not any(isinstance(each, Tensor) for each in leaves):
            return self._of_image(sample)  # for its error
        for i in _images_among(leaves):
            leaves[i] = self._of_image(leaves[i])
        return trees.tree_unflatten(leaves, structure)

    def _of_image(self, image: Tensor) -> Tensor:
        return normalize(
            image,
            self.mean,
            self.std,
            self.inplace,
            scale=self.scale,
            dtype=self.dtype,
            memory_format=self.memory_format,
        )

    def extra_repr(self) -> str:
        mean, std = (
            each if each.is_meta or each.dim() > 1 else each.tolist()
            for each in (self.mean, self.std)
        )
        return f"mean={mean}, std={std}, inplace={self.inplace}, scale={float(self.scale)}"

    def __prepare_scriptable__(self) -> "Normalize":
        """TorchScript has a memory format as a number, but converts no attribute to one."""
        formats = [
            torch.contiguous_format,
            torch.preserve_format,
            torch.channels_last,
            torch.channels_last_3d,
        ]
        self._format_number = (
            None if self.memory_format is None else formats.index(self.memory_format)
        )
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_given" not in state:  # a pickle of release 0.1
            self._given = {}
            for name in _STATISTICS:
                self._remember(name, getattr(self, name))

    def _remember(self, name: str, values: Any) -> None:
        if not isinstance(values, Tensor):
            values = torch.as_tensor(values, dtype=torch.float64, device="cpu")
        if not values.is_meta and type(values) in (Tensor, nn.Parameter):
            self._given[name] = torch.atleast_1d(values).tolist()

    def _as_given(self, name: str, device: torch.device) -> Tensor:
        return torch.tensor(self._given[name], dtype=torch.float64, device=device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Normalize":
        def keep_dtype(values: Tensor) -> Tensor:
            moved = fn(values)
            return moved if moved.dtype == values.dtype else values.to(moved.device)

        without_values = [name for name in self._given if getattr(self, name).is_meta]
        super()._apply(keep_dtype, recurse)
        for name in without_values:  # to_empty leaves what happened to be in memory
            setattr(self, name, self._as_given(name, getattr(self, name).device))
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        if len(self._given) == 2 and not any(prefix + name in state_dict for name in _STATISTICS):
            device = torch.device("cpu") if self.mean.is_meta else self.mean.device
            state_dict = {
                prefix + name: self._as_given(name, device) for name in _STATISTICS
            } | state_dict
        super()._load_from_state_dict(state_dict, prefix, *rest)
