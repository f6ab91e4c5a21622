"""The loss on tiles, and the masks and scores of whole images at their own size."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from foveal.data.transforms.normalize import Normalizer
from foveal.errors import InputError
from foveal.inference.teacher import Teacher, with_unlabelled
from foveal.models.dense import resize
from foveal.protocols import Task
from foveal.tasks.segmentation.blending import strips_of
from foveal.tasks.segmentation.data.legend import IGNORE
from foveal.tasks.segmentation.losses import pixel_loss
from foveal.tasks.segmentation.scores import class_union, mean_scores
from foveal.tasks.segmentation.tiling import Tiling
from foveal.user_loss import UserLoss

_WEIGHTS_OF_HEADS = {"logits": 1.0, "auxiliary": 0.4}


@dataclass
class Segmentation(Task):
    normalize: Normalizer
    tiling: Tiling
    tiles_in_a_pass: int
    class_weights: Tensor
    with_dice: bool = False
    user_loss: UserLoss | None = None
    stored_features: Callable[[Tensor], list[Tensor]] | None = None
    """Gives a frozen backbone's maps of the tiles that are scored."""
    unscored: tuple[int, ...] = ()
    """The classes that are left out of the means."""
    teacher: Teacher | None = None

    monitor = "miou"
    maximize = True
    unsummed = ("shared", "union")

    def loss(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        images = with_unlabelled(self.normalize(batch["image"]), batch, self.normalize)
        output = model(images, batch["features"]) if "features" in batch else model(images)
        heads = output if isinstance(output, dict) else {"logits": output}
        parts = self._label_loss(heads, batch["mask"])
        if (teacher := self.teacher) is None:
            return parts
        return teacher.blend(parts, teacher.divergence(heads["logits"].float(), teacher(images)))

    def score(self, model: nn.Module, batch: Mapping[str, Any]) -> dict[str, Tensor]:
        images = zip(self._logits(model, batch), batch["mask"], strict=True)
        entropies, confusions = zip(*(self._compare(*each) for each in images), strict=True)
        return {
            "entropy": torch.stack(entropies),
            "confusion": torch.stack(confusions),
            "shared": torch.stack([each.diagonal() for each in confusions]),
            "union": torch.stack([class_union(each) for each in confusions]),
        }

    def summarize(self, totals: Mapping[str, Tensor], count: int) -> dict[str, float]:
        """The loss is the plain cross-entropy of a labelled pixel."""
        confusion = totals["confusion"]
        if not confusion.any():
            raise InputError("Nothing can be scored, because every pixel of the masks is ignored.")
        loss = (totals["entropy"] / confusion.sum()).item()
        return {"loss": loss, **mean_scores(confusion, self.unscored)}

    def segment(self, model: nn.Module, batch: Mapping[str, Any]) -> Iterator[Tensor]:
        """Yields each image's class numbers on the CPU, with IGNORE where the logits are NaN."""
        for strips in self._logits(model, batch):
            best = (strip.max(2) for strip in strips)
            yield torch.cat([c.byte().masked_fill(top.isnan(), IGNORE).cpu() for top, c in best])

    def _label_loss(self, heads: Mapping[str, Tensor], masks: Tensor) -> dict[str, Tensor]:
        if self.user_loss is not None:
            heads = {name: resize(logits, masks.shape[1:]) for name, logits in heads.items()}
            return self.user_loss(heads if len(heads) > 1 else heads["logits"], masks.long())
        weights = self.class_weights = self.class_weights.to(masks.device)
        losses = [
            _WEIGHTS_OF_HEADS[name]
            * pixel_loss(logits[: len(masks)], masks, weights, self.with_dice)
            for name, logits in heads.items()
        ]
        return {"loss": torch.stack(losses).sum()}

    def _logits(self, model: nn.Module, batch: Mapping[str, Any]) -> Iterator[Iterator[Tensor]]:
        """Yields each image's strips, which must be used up before the next image's."""
        tiles = (tile for image in batch["image"] for tile in self._tiles(image))

        def logits() -> Iterator[Tensor]:
            while chunk := [*islice(tiles, self.tiles_in_a_pass)]:
                pixels = torch.stack(chunk)
                stored = [self.stored_features(pixels)] if self.stored_features else []
                yield from model(self.normalize(pixels), *stored).float().permute(0, 2, 3, 1)

        stream = logits()
        return (strips_of(stream, self.tiling, size) for size in batch["size"])

    def _tiles(self, image: Tensor) -> Iterator[Tensor]:
        width, height = self.tiling.tile
        for left, top in self.tiling.corners((image.shape[1], image.shape[0])):
            part = image[top : top + height, left : left + width]
            yield functional.pad(part, (0, 0, 0, width - part.shape[1], 0, height - part.shape[0]))

    def _compare(self, strips: Iterator[Tensor], mask: Tensor) -> tuple[Tensor, Tensor]:
        """One image's summed cross-entropy and its confusion matrix."""
        count, top = len(self.class_weights), 0
        home = mask.device if mask.is_cuda else torch.device("cpu")  # MPS has no float64.
        entropy = torch.zeros((), dtype=torch.float64, device=home)
        cells = torch.zeros(count * (count + 1), dtype=torch.float64, device=home)
        for strip in strips:
            truth, top = mask[top : top + len(strip)].flatten().long(), top + len(strip)
            logits = strip.flatten(0, 1)
            losses = functional.cross_entropy(logits, truth, ignore_index=IGNORE, reduction="none")
            entropy += losses.to(home).double().sum()
            # Ignored pixels land in a row after the last.
            pairs = truth.clamp(max=count) * count + logits.argmax(1)
            if pairs.is_cuda:  # bincount would wait for the GPU, to learn its length.
                cells.index_add_(0, pairs, cells.new_ones(len(pairs)))
            else:
                cells += pairs.bincount(minlength=len(cells)).cpu()
        return entropy, cells.view(count + 1, count)[:count]
