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
    """The best `capacity` detections above `threshold`, in their own order, and with no sync."""
    passed = scores > threshold
    best = torchmask.where(passed, scores, -torch.inf).topk(
        min(capacity, len(scores)), sorted=False
    )
    keep = passed & torch.zeros_like(passed).scatter(0, best.indices, True)
    rows, _ = torchmask.pack((boxes, scores, labels), keep, capacity, fill=(0, 0, -1))
    return Detections(
        rows[0], rows[1], rows[2], (torchmask.bool_sum(passed) - capacity).clamp_min(0)
    )


def main() -> None:
    boxes, scores, labels = torch.rand(100, 4), torch.arange(100) / 100, torch.randint(80, (100,))
    for threshold in (0.955, 0.755):
        found = filter_boxes(boxes, scores, labels, threshold, capacity=10)
        kept = torchmask.bool_sum(found.labels >= 0)
        print(f"above {threshold}: {kept} kept, {found.overflow} did not fit")


if __name__ == "__main__":
    main()
