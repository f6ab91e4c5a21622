"""What the task asks of a model."""

from abc import ABC, abstractmethod
from collections.abc import Mapping

import torch
from torch import Tensor, nn

MOST_BOXES, LEAST_CONFIDENCE = 300, 1e-3
SAME_OBJECT = 0.5
"""The IoU above which two boxes of a class are taken for one object's."""


class Detector(nn.Module, ABC):
    """`forward(images)` gives each candidate's "logits" and "boxes", as x0, y0, x1, y1 in pixels.

    Given padded targets and the usual count of objects too, it adds each image's "losses".
    """

    def __init__(self) -> None:
        super().__init__()
        self.threshold = nn.Buffer(torch.tensor(0.5))
        """It lies with the weights, because each set of them has its own."""

    @abstractmethod
    def select(self, output: Mapping[str, Tensor]) -> Tensor:
        """Each image's final rows of x0, y0, x1, y1, class and confidence, the surest first."""


def surest(boxes: Tensor, confidences: Tensor, count: int) -> Tensor:
    """Rows as `select` gives them, from each candidate's confidence in each class."""
    classes = confidences.shape[2]
    best, places = confidences.flatten(1).topk(min(count, confidences.shape[1] * classes))
    chosen = boxes.gather(1, (places // classes)[..., None].expand(-1, -1, 4))
    return torch.cat([chosen, (places % classes)[..., None].float(), best[..., None]], 2)
