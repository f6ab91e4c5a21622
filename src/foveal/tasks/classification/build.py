"""Assembles a classification run."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from foveal.config.labels import LabelConfig
from foveal.data.loading.sampler import StepSampler
from foveal.data.samples import LabelledSamples
from foveal.engine.loop import TrainJob
from foveal.errors import InputError, counted, listing
from foveal.heads import head_keys
from foveal.models.config import ModelConfig
from foveal.models.hub_backbone import HubClassifier
from foveal.models.ref import is_autoencoder
from foveal.reporting.report_data import ReportData
from foveal.tasks.classification.calibration import Calibration
from foveal.tasks.classification.class_order import name_rows, order_for_run
from foveal.tasks.classification.class_subset import read_rows
from foveal.tasks.classification.confidence_report import confidence_report
from foveal.tasks.classification.mirror import are_flips_safe
from foveal.tasks.classification.predict import LoadedClassifier
from foveal.tasks.classification.report import label_report
from foveal.tasks.classification.teacher import ClassTeacher, MultiLabelTeacher
from foveal.tasks.classification.training import ClassifierTraining, MultiLabelTraining
from foveal.tasks.classification.warm_start import fit_head
from foveal.training.builder import Rows
from foveal.training.class_weights import named_weights
from foveal.training.pooled import PooledBuilder
from foveal.training.review import Calibrated

log = logging.getLogger(__name__)


class ClassificationBuilder(PooledBuilder[LabelledSamples]):
    @property
    def outputs(self) -> tuple[str, ...]:
        return self.train.classes

    def choose(self) -> None:
        # Not in the reader, whose order the fingerprint and the held-out split depend on.
        if (order := order_for_run(self.train.classes, self.run.out)) != self.train.classes:
            self.train, self.val = self.train.matched_to(order), self.val.matched_to(order)
        if self.train.is_multi_label:
            self._choose_multi_label_loss()
        is_flip_unset = self.recipe.augment.flip is None
        super().choose()
        is_flip_open = is_flip_unset and not self.recipe.augment.flip  # Photos are flipped anyway.
        if is_flip_open and self.recipe.model == "whitened_cnn" and self.recipe.probe == "none":
            self._choose_flips()
        recipe, given = self.recipe, self.run.given
        if recipe.head_rows and not (self.run.has_checkpoint or self.ref.file):
            raise InputError("head_rows has no effect unless weights names a file or a folder.")
        smooths = (
            recipe.loss == "ce" and recipe.distill.alpha < 1 and recipe.probe in ("none", "fused")
        )
        self.fill({"label_smoothing": 0.1 if smooths else 0.0})
        # MAE's authors fine-tune with mixing, which needs more than one image in a micro-batch.
        is_tuned = recipe.probe == "none" and recipe.weights != "none"
        has_partners = recipe.micro_batch != 1 and recipe.batch_size != self.run.processes
        is_unset = not given.keys() & {"mix.mixup", "mix.cutmix", "mix.cutmix_sides"}
        if is_autoencoder(self.ref.architecture.name) and is_tuned and has_partners and is_unset:
            self.prefer({"mix.mixup": 0.8, "mix.cutmix": 1.0})

    def task_args(self) -> dict[str, Any]:
        return {"multi_label": True} if self.recipe.multi_label else {}

    def head_rows(self, stored: ModelConfig | None) -> list[int] | None:
        if self.recipe.head_rows is None:
            return super().head_rows(stored)
        path, names = Path(self.recipe.head_rows).expanduser(), sorted(self.outputs)
        rows = dict(zip(names, read_rows(path, len(names)), strict=True))
        if names != list(self.outputs):
            log.info(f"The lines of {path} are for the classes in text order: {listing(names)}.")
        return [rows[name] for name in self.outputs]

    def model(self, config: ModelConfig) -> nn.Module:
        model = super().model(config)
        is_unnamed = self.is_trained and not (self.ref.card or self.recipe.head_rows)
        if is_unnamed and list(self.outputs) != sorted(self.outputs):
            self._match_unnamed_rows(model)
        return model

    def task(self, model: nn.Module) -> ClassifierTraining:
        config, device = self.recipe.part(LabelConfig), self.dist.device
        if config.cosub and not (self.recipe.train_mode and self._is_stochastic(model)):
            raise InputError(
                "cosub has no effect, because two passes of this model are the same. Give it "
                "dropout or drop path, as in --model-args drop_path_rate=0.1, and leave "
                "train_mode on."
            )
        teacher = self._teacher()
        if teacher and hasattr(model, "set_distilled_training"):
            model.set_distilled_training(True)  # type: ignore[operator]
        weights = class_weights(config, self.train)
        return (MultiLabelTraining if self.train.is_multi_label else ClassifierTraining)(
            self.normalize,
            config,
            len(self.outputs),
            None if weights is None else weights.to(device),
            teacher.to(device) if teacher else None,
            self.recipe.augment.erase_fill,
            self.user_loss,
        )

    def finish(self, job: TrainJob) -> TrainJob:
        recipe = self.recipe
        # A fused probe has no head that a plain model could take over.
        is_after_probe = self.ref.card is not None and self.ref.card.probe == "fused"
        is_new = self.is_fresh and recipe.weights == "pretrained"
        is_new |= is_after_probe and not (self.run.has_checkpoint or recipe.dry_run)
        if isinstance(job.model, HubClassifier) and is_new:
            is_fitted = fit_head(job.model, self.train, self.preprocessing, self.dist.device)
            job = replace(job, score_start=is_fitted)
        if recipe.balance == "sampling":
            labels, repeats = self.train.labels, recipe.augment.repeats
            job = replace(job, stream=StepSampler(len(labels), recipe.seed, repeats, labels))
        for_timm = self.ref.architecture.config_for_peers(ModelConfig.parse(job.model_config))
        return super().finish(replace(job, model_config={**job.model_config, **for_timm}))

    def describe(self, job: TrainJob) -> dict[str, str]:
        plan = super().describe(job)
        several = " (several to an image)" * self.train.is_multi_label
        plan["data"] = f"{counted(len(self.outputs), 'class')}{several}; {plan['data']}"
        return plan

    def report(self, job: TrainJob, model: nn.Module, rows: Rows) -> ReportData:
        assert isinstance(job.task, ClassifierTraining)
        return label_report(job.task, self.first_batch(job), self.val, rows)

    def calibrate(self, outputs: Tensor, val: LabelledSamples) -> Calibrated:
        labels = torch.from_numpy(val.labels)
        calibration = Calibration.fit(outputs, labels)
        report = confidence_report(calibration, outputs, labels, val.classes)
        return calibration.model_dump(exclude_defaults=True), report

    def _teacher(self) -> ClassTeacher | None:
        if (model := self.teacher) is None:
            return None
        assert isinstance(model, LoadedClassifier)
        if self.train.is_multi_label and not model.is_multi_label:
            raise InputError("The teacher gives one label to an image, and this data has several.")
        kind = MultiLabelTeacher if self.train.is_multi_label else ClassTeacher
        names = model.classes_for(self.outputs)
        return kind(model, self.preprocessing, self.outputs, self.recipe.distill, names)

    @torch.no_grad()
    def _match_unnamed_rows(self, model: nn.Module) -> None:
        """Give each row of a head that names no classes the class that `eval` would give it."""
        count = len(self.outputs)
        is_imagenet = len(self.ref.architecture.pretrained_classes()) == count
        flag = "--head-rows" if self.ref.file else None
        row = {name: n for n, name in enumerate(name_rows(count, self.outputs, flag, is_imagenet))}
        for parameter in map(model.get_parameter, head_keys(model)):
            if len(parameter) == count:
                parameter.copy_(parameter[[row[name] for name in self.outputs]])

    def _choose_flips(self) -> None:
        """In a short run flips gain nothing alone, but they let evaluation average the views."""
        if self.dist.on_main(lambda: are_flips_safe(self.train, self.preprocessing), is_slow=True):
            self.prefer({"augment.flip": 0.5})
            self.fill({"model_args": {"tta": True}})

    def _choose_multi_label_loss(self) -> None:
        if self.run.given.get("loss") == "ce" or self.recipe.balance == "sampling":
            raise InputError(
                "Cross-entropy and balanced sampling need one label for each image. With several, "
                "the loss is bce, and balance can be loss."
            )
        self.prefer({"loss": "bce"})
        self.recipe = self.recipe.model_copy(update={"multi_label": True})

    @torch.no_grad()
    def _is_stochastic(self, model: nn.Module) -> bool:
        scratch = {name: buffer.clone() for name, buffer in model.named_buffers()}
        before, images = torch.get_rng_state(), torch.zeros(2, 3, *self.preprocessing.shape)
        torch.func.functional_call(model.train(), scratch, images)
        return not torch.equal(before, torch.get_rng_state())


def class_weights(config: LabelConfig, train: LabelledSamples) -> Tensor | None:
    if not config.class_weights and config.balance != "loss":
        return None
    counts = train.counts()
    weights = {
        name: len(train) / (len(counts) * max(1, count)) if config.balance == "loss" else 1.0
        for name, count in counts.items()
    }
    return named_weights(config.class_weights, weights)
