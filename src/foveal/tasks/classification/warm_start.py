"""Fits a new head to frozen features before fine-tuning begins."""

import logging

import numpy as np
import torch
from torch import nn

from foveal.data.config import Preprocessing
from foveal.data.samples import LabelledSamples
from foveal.heads import head_layers
from foveal.inference.resources import eval_batch_size
from foveal.models.embedding import embed
from foveal.training.probing import plain_batch

log = logging.getLogger(__name__)

_IMAGES = 1000
_INVERSE_PENALTY = 0.03


@torch.no_grad()
def fit_head(
    model: nn.Module, train: LabelledSamples, preprocessing: Preprocessing, device: torch.device
) -> bool:
    """Fit the head by logistic regression, and return whether that was possible.

    A random head's gradients would distort the backbone before it had learnt anything (Kumar et
    al., 2022). With several labels to an image it stays random.
    """
    from sklearn.linear_model import LogisticRegression

    if train.is_multi_label:
        return False
    classes = len(train.classes)
    members = (np.flatnonzero(train.labels == label) for label in range(classes))
    indices = np.concatenate(
        [own[:: -(-len(own) // max(5, _IMAGES // classes))] for own in members]
    )
    log.info(f"Fitting the head to the frozen features of {len(indices):,} images.")
    chunks = torch.from_numpy(indices).split(eval_batch_size(preprocessing.shape, device))
    batches = (plain_batch(train.images, preprocessing, chunk.tolist()) for chunk in chunks)
    model.to(device).eval()
    features = torch.cat([embed(model, batch.to(device)).cpu() for batch in batches])
    model.cpu()
    mean, std = features.mean(0), features.std(0) + 1e-6
    fitted = LogisticRegression(C=_INVERSE_PENALTY, max_iter=500)
    fitted.fit(((features - mean) / std).numpy(), train.labels[indices])
    weight = torch.from_numpy(fitted.coef_).float() / std
    bias = torch.from_numpy(fitted.intercept_).float() - weight @ mean
    # For two classes it gives one row, the second's lead over the first.
    for parameter, value in zip(head_layers(model)[0].parameters(), (weight, bias), strict=True):
        parameter.copy_(torch.cat([-value, value]) / 2 if classes == 2 else value)
    return True
