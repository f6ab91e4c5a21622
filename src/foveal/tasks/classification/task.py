"""Batches to losses, scores and predictions."""

from collections.abc import Callable, Mapping

from torch import Tensor, nn
from torch.nn import functional

from foveal.protocols import Task


class Classifier(Task):
    """Scores a model, with the plain cross-entropy as its loss."""

    monitor = "top1"
    maximize = True

    def __init__(
        self, normalize: Callable[[Tensor], Tensor], columns: Tensor | None = None
    ) -> None:
        """With `columns`, only those of the model's classes compete."""
        self.normalize = normalize
        self.columns = columns

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        logits: Tensor = model(self.normalize(images)).float()
        return logits if self.columns is None else logits.index_select(1, self.columns)

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return {
            "loss": functional.cross_entropy(self.logits(model, batch["image"]), batch["label"])
        }

    def score(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logits, labels = self.logits(model, batch["image"]), batch["label"]
        # argmax takes a NaN for the greatest value, and would sometimes be right by luck.
        is_sound = ~logits.isnan().any(1)
        rows = {
            "loss": functional.cross_entropy(logits, labels, reduction="none"),
            "top1": (logits.argmax(1) == labels) & is_sound,
        }
        if logits.shape[1] > 5:
            rows["top5"] = (logits.topk(5).indices == labels[:, None]).any(1) & is_sound
        return rows

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, float]:
        return {
            name: (1 if name == "loss" else 100) * total.item() / count
            for name, total in totals.items()
        }
