"""What a classifier learns from its images before the first step."""

import logging

import numpy as np
import torch
from torch import Tensor, nn

from foveal.data.loading.dataset import Request
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.stores.base import Indices
from foveal.data.transforms.normalize import Normalizer
from foveal.models.embedding import embed
from foveal.models.whitened_cnn import WhitenedCNN
from foveal.training.auto import eval_batch_size

log = logging.getLogger(__name__)

_IMAGES = 1000
_INVERSE_PENALTY = 0.03


def fit_whitening(model: WhitenedCNN, source: ImageDataset) -> None:
    model.fit_whitening(_plain(source, np.arange(0, len(source), -(-len(source) // _IMAGES))))


@torch.no_grad()
def fit_head(model: nn.Module, head: nn.Linear, source: ImageDataset, device: torch.device) -> bool:
    """Fits the head to frozen features by logistic regression, and returns whether it could.

    A random head's gradients would distort the backbone before it had learnt anything (Kumar et
    al., 2022). With several labels it stays random.
    """
    from sklearn.linear_model import LogisticRegression

    if source.labels.ndim > 1:
        return False
    classes = head.out_features
    members = (np.flatnonzero(source.labels == label) for label in range(classes))
    indices = np.concatenate(
        [own[:: -(-len(own) // max(5, _IMAGES // classes))] for own in members]
    )
    log.info(f"Fitting the head to the frozen features of {len(indices)} images.")
    in_a_pass = eval_batch_size(source.preprocessing.image_size, device)
    chunks = torch.from_numpy(indices).split(in_a_pass)
    model.to(device).eval()
    features = torch.cat([embed(model, _plain(source, c.numpy()).to(device)).cpu() for c in chunks])
    model.cpu()
    mean, spread = features.mean(0), features.std(0) + 1e-6
    regression = LogisticRegression(C=_INVERSE_PENALTY, max_iter=500)
    regression.fit(((features - mean) / spread).numpy(), source.labels[indices])
    weight = torch.from_numpy(regression.coef_).float() / spread
    bias = torch.from_numpy(regression.intercept_).float() - weight @ mean
    # For two classes it gives one row, the second's lead over the first.
    for parameter, fitted in ((head.weight, weight), (head.bias, bias)):
        parameter.copy_(torch.cat([-fitted, fitted]) / 2 if classes == 2 else fitted)
    return True


def _plain(source: ImageDataset, indices: Indices) -> Tensor:
    plain = ImageDataset(source.images, source.labels, source.preprocessing)
    images = plain.load(Request(indices, indices.astype(np.uint64))).batch["image"]
    return Normalizer(source.preprocessing, channels_last=False)(images)
