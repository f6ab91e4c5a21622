"""`foveal check --deep`: audits data by a pretrained backbone's embeddings."""

import logging
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray

from foveal.audit.findings import Findings, audit
from foveal.audit.output import galleries, in_words, write_table
from foveal.data.config import Decoding
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.stored_features import StoredFeatures
from foveal.data.reader import Reader, S
from foveal.data.stores.base import Images
from foveal.data.token_store import TokenStore
from foveal.data.transforms.normalize import Normalizer
from foveal.distributed import DistContext
from foveal.engine.dist_init import RankInfo, find_device
from foveal.engine.precision import autocast
from foveal.errors import InputError, first_line
from foveal.files import writing
from foveal.inference.resources import choose_workers, eval_batch_size
from foveal.models.fused_probe import FusedProbe
from foveal.reporting.page import audit_page
from foveal.training.auto import fast_precision
from foveal.training.pooled_defaults import BACKBONE
from foveal.training.probing import fill_store, signature
from foveal.training.search.measuring import pretrained_backbone

log = logging.getLogger(__name__)

_SIZE, _PICTURES = 112, 200


def check_deeply(
    splits: Mapping[str, S], reader: Reader[S], decoding: Decoding, device: str | None
) -> Findings:
    """The splits hold only readable images."""
    reference = splits.get("train") or max(splits.values(), key=len)
    audited: dict[str, S] = {}
    for name, samples in splits.items():
        try:
            if samples.labels_whole_images and samples is not reference:
                samples = reader.align(samples, reference)
        except InputError as error:
            log.warning(f"The {name} split is not checked. {first_line(error)}")
            continue
        # Several samples may share an image, each with a sentence of its own.
        rows = {samples.images.name(row): row for row in range(len(samples))}
        if rows:
            audited[name] = samples.take(np.array([*rows.values()]))
    dist = DistContext(find_device(device, RankInfo()))
    return audit(audited, embed_images([own.images for own in audited.values()], decoding, dist))


def write_findings(findings: Findings, data: str, page: Path, table: Path) -> None:
    write_table(findings, data, table)
    advice = (
        f"Nothing was changed. {table.name} lists them all, except one of each set of "
        "near-duplicates. To train without them, delete the rows of the images that are fine, and "
        "give the file to foveal train --exclude."
    )
    lines = [in_words(findings), *[advice] * any(findings)]
    with writing(page) as scratch:
        scratch.write_text(audit_page(data, lines, galleries(findings, data, _PICTURES)), "utf-8")


def embed_images(
    stores: Sequence[Images], decoding: Decoding, dist: DistContext
) -> NDArray[np.floating]:
    """A fused probe's summaries. They go to the token store, so a second check finds them."""
    backbone, published = pretrained_backbone(BACKBONE)
    changes = {"image_size": _SIZE, "crop_ratio": 1.0, "fit": "squash"} | decoding.model_dump()
    preprocessing = published.model_copy(update=changes)
    probe = FusedProbe(backbone, _SIZE, 1).to(dist.device).eval()
    normalize, precision = Normalizer(preprocessing, True), fast_precision(dist.device, True)

    @torch.no_grad()
    def extract(pixels: torch.Tensor) -> torch.Tensor:
        with autocast(dist.device, precision):
            return probe.split(probe.features(normalize(pixels.to(dist.device))))[0].half()

    chunk = eval_batch_size((_SIZE, _SIZE), dist.device)
    source = partial(signature, backbone, extract, (_SIZE, _SIZE, 3))
    store = TokenStore(source, (sum(probe.summary_widths),), np.float16)
    datasets = [ImageDataset(each, np.arange(len(each)), preprocessing) for each in stores]
    stored = [StoredFeatures(each, store, extract, chunk) for each in datasets]
    fill_store(stored, choose_workers(dist), dist, lambda: False)
    return np.concatenate([each.features(np.arange(len(each.views))) for each in stored])
