"""Filter detections by their score at a fixed capacity, and report an overflow."""

from typing import NamedTuple

import torch
from torch import Tensor

import torchmask


class Detections(NamedTuple):
    boxes: Tensor
    scores: Tensor
    labels: Tensor  # -1 in a spare row
    overflow: Tensor  # how many more passed the threshold than fit


def filter_boxes(
    boxes: Tensor, scores: Tensor, labels: Tensor, threshold: float, capacity: int
) -> Detections:
    """The first `capacity` detections above `threshold`. Nothing here waits for the device."""
    keep = scores > threshold
    boxes, count = torchmask.pack(boxes, keep, capacity, check="none")
    scores, _ = torchmask.pack(scores, keep, capacity, check="none")
    labels, _ = torchmask.pack(labels, keep, capacity, fill=-1, check="none")
    return Detections(boxes, scores, labels, (count - capacity).clamp_min(0))


def main() -> None:
    boxes, scores, labels = torch.rand(100, 4), torch.arange(100) / 100, torch.randint(80, (100,))
    for threshold in (0.955, 0.755):
        found = filter_boxes(boxes, scores, labels, threshold, capacity=10)
        kept = torchmask.bool_sum(found.labels >= 0)
        print(f"above {threshold}: {kept} kept, {found.overflow} did not fit")


if __name__ == "__main__":
    main()
