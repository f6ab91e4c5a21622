"""Batches of images, sentences and masks."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor

from foveal.data.config import AugmentConfig, Preprocessing, as_shape
from foveal.data.images.decode import Pixels, UnreadableImage
from foveal.data.images.masks import Bitmap
from foveal.data.loading.dataset import BatchDataset, Loaded, Request, first_readable
from foveal.data.transforms.geometry import draw_flips, mirror, resampling
from foveal.errors import InputError
from foveal.rng import uniforms
from foveal.tasks.referring.samples import ReferringSamples

# What a mirror would make false: sides, with the typos of RefCOCO's players and in some other
# languages; places in a row; clock faces and writing. Of other scripts nothing is known.
_SIDED = re.compile(
    r"le?f+t|lef|letf|ri?g?ht|rig[ht]|\b(l|r|lt|rt|rite|lhs|rhs)\b|\b(east|west)"
    r"|(north|south)[ -]?[ew]|first|second|third|(four|fif|six|seven|eigh|nin|ten)th|last"
    r"|clock|\d|says|reads|letter|word|writ|text|number"
    r"|link|recht|gauche|droit|izquierd|derech|sinistr|destr|esquerd|direit|[^\x00-\x7f]",
    re.IGNORECASE,
)


def can_mirror(sentence: str) -> bool:
    return _SIDED.search(sentence) is None


def tokenize(tokenizer: Tokenizer, sentences: Sequence[str]) -> dict[str, Tensor]:
    if not all(sentence.strip() for sentence in sentences):
        raise InputError("A sentence is empty. Say what to find, as in 'the man in red'.")
    # One at a time: the batch form starts threads, which loader workers must not inherit.
    encodings = [tokenizer.encode(s.encode(errors="replace").decode()) for s in sentences]
    return {
        "token_ids": torch.tensor([encoding.ids for encoding in encodings]),
        "attention_mask": torch.tensor([encoding.attention_mask for encoding in encodings]),
    }


def squashed(image: Image.Image, size: int, interpolation: str) -> Pixels:
    """The whole image, because a crop could lose what the sentence speaks of."""
    return np.asarray(image.resize((size, size), resampling(interpolation)))


class _ReferringDataset(BatchDataset):
    def __init__(
        self, referents: ReferringSamples, preprocessing: Preprocessing, tokenizer: Tokenizer
    ) -> None:
        images = referents.images.with_decoding(preprocessing.decoding)
        self.referents = replace(referents, images=images)
        self.preprocessing = preprocessing
        self.tokenizer = tokenizer

    def _batch(
        self, pairs: Sequence[tuple[Image.Image, Bitmap]], sentences: Sequence[str], size: int
    ) -> dict[str, Any]:
        images = [squashed(image, size, self.preprocessing.interpolation) for image, _ in pairs]
        masks = [squashed(Image.fromarray(mask), size, "nearest") for _, mask in pairs]
        return tokenize(self.tokenizer, sentences) | {
            "image": torch.from_numpy(np.stack(images)),
            "mask": torch.from_numpy(np.stack(masks).view(np.uint8) > 0),
        }


class ObjectDataset(_ReferringDataset):
    """For training: each object with one of its sentences."""

    def __init__(
        self,
        referents: ReferringSamples,
        preprocessing: Preprocessing,
        tokenizer: Tokenizer,
        augment: AugmentConfig,
    ) -> None:
        super().__init__(referents, preprocessing, tokenizer)
        self.augment = augment

    def __len__(self) -> int:
        return len(self.referents)

    def name(self, index: int) -> str:
        return self.referents.images.name(index)

    def load(self, request: Request) -> Loaded:
        pairs, sentences, unreadable = [], [], dict[int, str]()
        draws = uniforms(request.keys, "sentence", 1)[:, 0]
        for asked, key, draw in zip(request.indices, request.keys.tolist(), draws, strict=True):
            index, pair = first_readable(self, self.referents.open, int(asked), key, unreadable)
            choices = self.referents.objects[index].sentences
            pairs.append(pair)
            sentences.append(choices[int(draw * len(choices))])
        size = self.augment.size_at(request.step_key, self.preprocessing.image_size)
        batch = self._batch(pairs, sentences, as_shape(size)[0])
        flips = draw_flips(self.augment.flip or 0, request.keys) & [*map(can_mirror, sentences)]
        for pixels in (batch["image"].numpy(), batch["mask"].numpy()):
            mirror(pixels, flips)
        return Loaded(batch, unreadable)


class SentenceDataset(_ReferringDataset):
    """For evaluation: every sentence, with its mask at the image's own size as "truth"."""

    def __init__(
        self, referents: ReferringSamples, preprocessing: Preprocessing, tokenizer: Tokenizer
    ) -> None:
        super().__init__(referents, preprocessing, tokenizer)
        self.sentences = [text for each in referents.objects for text in each.sentences]
        counts = [len(each.sentences) for each in referents.objects]
        self.owners = np.repeat(np.arange(len(referents)), counts)

    def __len__(self) -> int:
        return len(self.sentences)

    def name(self, index: int) -> str:
        return f"{self.referents.images.name(self.owners[index])} ({self.sentences[index]})"

    def load(self, request: Request) -> Loaded:
        opened, failures = {}, {}
        owners = dict(zip(request.indices.tolist(), self.owners[request.indices], strict=True))
        for owner in set(owners.values()):
            try:
                opened[owner] = self.referents.open(owner)
            except UnreadableImage as error:
                failures[owner] = str(error)
                opened[owner] = Image.new("RGB", (1, 1)), np.zeros((1, 1), np.bool_)
        pairs = [opened[owner] for owner in owners.values()]
        sentences = [self.sentences[index] for index in owners]
        batch = self._batch(pairs, sentences, self.preprocessing.shape[0])
        batch["truth"] = [torch.from_numpy(mask.view(np.uint8) > 0) for _, mask in pairs]
        return Loaded(batch, {i: failures[o] for i, o in owners.items() if o in failures})
