"""Batches to losses, scores and predictions."""

from collections.abc import Mapping

from torch import Tensor, nn
from torch.nn import functional

from foveal.data.normalize import Normalizer
from foveal.protocols import Task


class Classifier(Task):
    """Scores and predicts, with the plain cross-entropy as its loss."""

    monitor = "top1"
    maximize = True

    def __init__(self, normalize: Normalizer, label_smoothing: float = 0.0) -> None:
        self.normalize = normalize
        self.label_smoothing = label_smoothing

    def logits(self, model: nn.Module, images: Tensor) -> Tensor:
        logits: Tensor = model(self.normalize(images))
        return logits.float()

    def loss(self, model: nn.Module, batch: Mapping[str, Tensor]) -> Tensor:
        logits = self.logits(model, batch["image"])
        return functional.cross_entropy(
            logits, batch["label"], label_smoothing=self.label_smoothing
        )

    def score(self, model: nn.Module, batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
        logits, labels = self.logits(model, batch["image"]), batch["label"]
        rows = {
            "loss": functional.cross_entropy(logits, labels, reduction="none"),
            "top1": logits.argmax(1) == labels,
        }
        if logits.shape[1] > 5:
            rows["top5"] = (logits.topk(5).indices == labels[:, None]).any(1)
        return rows

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, float]:
        return {
            name: (1 if name == "loss" else 100) * total.item() / count
            for name, total in totals.items()
        }

    def predict(self, model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
        """Each image's class, chosen exactly as `score` does, and its probability."""
        logits = self.logits(model, images)
        labels = logits.argmax(1)
        return labels, logits.softmax(1).gather(1, labels[:, None])[:, 0]
