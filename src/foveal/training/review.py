"""What a finished run learns of its best model and its data, and where that is stored."""

import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from foveal.config.run_folder import AUDIT, REVIEW, SUSPECTS
from foveal.data.exclusions import may_be_edited
from foveal.data.loading.dataset import BatchDataset, Subset, evenly_spread
from foveal.data.samples import Samples
from foveal.distributed import DistContext
from foveal.engine.evaluation import Evaluate
from foveal.errors import first_line
from foveal.files import read_json, write_json
from foveal.inference.familiarity import MOST_IMAGES, write_familiarity
from foveal.model_folder import CONFIG
from foveal.protocols import Task
from foveal.reporting.report_data import Gallery, ReportData
from foveal.training.splitting import MOST_IMAGES_COMPARED

log = logging.getLogger(__name__)

MOST_HELD_OUT = 5000
_FEWEST_HELD_OUT, _FEWEST_TRAINED, _PICTURES = 10, 64, 12
_HALF_LIMIT = torch.finfo(torch.float16).max

Calibrated: TypeAlias = tuple[dict[str, Any], ReportData]
"""The entry for config.json, and what the report shows of it."""


class Embedded(NamedTuple):
    """The readable ones among the samples that were passed through the model."""

    samples: Samples
    indices: Tensor
    embeddings: Tensor
    outputs: Tensor


@dataclass
class Review:
    train: Embedded | None = None
    val: Embedded | None = None
    audits: bool = False
    """Whether both are whole, and embedded by a backbone that has not learnt their labels."""
    calibrate: Callable[[Tensor, Any], Calibrated | None] | None = None
    """Takes the outputs for the validation samples, and those."""
    disputes: Gallery | None = None


class RowsTask(Task):
    """Collects rows in an evaluation, and has no loss or metric."""

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        raise NotImplementedError

    def summarize(self, totals: Mapping[str, Any], count: int) -> dict[str, float]:
        return {}


@dataclass
class _Embedding(RowsTask):
    forward: Callable[[nn.Module, Tensor], tuple[Tensor, Tensor]]
    unsummed = ("embedding", "output")

    def score(self, model: nn.Module, batch: Any) -> dict[str, Tensor]:
        embedding, output = self.forward(model, batch["image"])
        half = embedding.float().clamp(-_HALF_LIMIT, _HALF_LIMIT).half()
        return {"embedding": half, "output": output.float()}


def embed_splits(
    evaluate: Evaluate,
    forward: Callable[[nn.Module, Tensor], tuple[Tensor, Tensor]],
    train: tuple[Samples, BatchDataset],
    val: tuple[Samples, BatchDataset],
    is_frozen: bool,
    samples_seen: int,
) -> Review:
    """Embed all that an audit needs, or else so few that a short run stays short.

    Args:
        forward: Gives the embeddings and the outputs for a batch's "image".
    """
    audits = is_frozen and len(train[0]) + len(val[0]) <= MOST_IMAGES_COMPARED

    def embed(samples: Samples, dataset: BatchDataset, most: int) -> Embedded:
        chosen = evenly_spread(len(samples), len(samples) if audits else most)
        rows = evaluate(_Embedding(forward), Subset(dataset, chosen)).rows
        indices = torch.from_numpy(chosen)[rows["index"]]
        return Embedded(samples.take(indices.numpy()), indices, rows["embedding"], rows["output"])

    most = min(MOST_IMAGES, max(_FEWEST_TRAINED, samples_seen // 4))
    return Review(embed(*train, most), embed(*val, MOST_HELD_OUT), audits)


def review_run(
    measure: Callable[[Evaluate], Review | None],
    out: Path,
    data: str,
    dist: DistContext,
    evaluate: Evaluate,
) -> None:
    """The model is saved by now, so a failure here is only a warning."""
    try:
        if (review := measure(evaluate)) is not None and dist.is_main:
            _store_model_facts(review, out)
            if review.audits and review.train and review.val:
                _store_audit(review.train, review.val, out, data)
    except Exception as error:
        log.warning(f"The best model is saved, but reviewing it failed: {first_line(error)}")


def _store_model_facts(review: Review, out: Path) -> None:
    best, train, val = out / "best", review.train, review.val
    entries, report = dict[str, Any](), ReportData()
    if train and val and len(val.samples) >= _FEWEST_HELD_OUT:
        threshold = write_familiarity(best, train.embeddings, train.indices, val.embeddings)
        entries["unfamiliar_above"] = threshold
        if review.calibrate and (calibrated := review.calibrate(val.outputs, val.samples)):
            entries["calibration"], report = calibrated
        write_json(best / CONFIG, read_json(best / CONFIG) | entries)
    report.galleries += filter(None, [review.disputes])
    write_json(out / REVIEW, report.model_dump())


def _store_audit(train: Embedded, val: Embedded, out: Path, data: str) -> None:
    from foveal.audit.findings import audit  # Slow to import.
    from foveal.audit.output import galleries, in_words, write_table

    embeddings = torch.cat([train.embeddings, val.embeddings]).numpy()
    findings = audit({"train": train.samples, "val": val.samples}, embeddings)
    if not may_be_edited(out / SUSPECTS):
        write_table(findings, data, out / SUSPECTS)
    report = ReportData(
        remarks=[f"The data was checked. {in_words(findings)}"],
        galleries=galleries(findings, data, _PICTURES),
        is_audited=True,
    )
    write_json(out / AUDIT, report.model_dump())
