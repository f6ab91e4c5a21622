"""Assembles a run of referring segmentation."""

import math
from dataclasses import replace

from torch import nn

from foveal.config.fields import to_fields
from foveal.data.loading.dataset import BatchDataset
from foveal.data.run_data import typical_side
from foveal.data.transforms.normalize import Normalizer
from foveal.engine.loop import TrainJob
from foveal.errors import InputError, counted
from foveal.model_folder import TOKENIZER
from foveal.models.cgformer import CGFormer
from foveal.models.cgformer.parts import find_text, load_pretrained_parts, part_sources
from foveal.models.config import ModelConfig
from foveal.models.create import load_into
from foveal.models.ref import NAMED_WEIGHTS, use_channels_last
from foveal.models.weight_files import find_weights, read_backbone
from foveal.registry import spec_of_model
from foveal.reporting.report_data import ReportData
from foveal.settings import resolved
from foveal.tasks.referring.dataset import ObjectDataset, SentenceDataset
from foveal.tasks.referring.predict import ReferringPredictor
from foveal.tasks.referring.report import mask_report
from foveal.tasks.referring.samples import ReferringSamples
from foveal.tasks.referring.task import Referring
from foveal.training.auto import TaskDefaults
from foveal.training.builder import Builder, Rows

_SMALL = "cgformer_small"
_SAMPLES_TO_SEE = 3200
_LEAST_SIDE = 64


class ReferringBuilder(Builder[ReferringSamples]):
    def choose(self) -> None:
        self.fill({"weights": "pretrained"})
        self.find_model(_SMALL)
        recipe, ref = self.recipe, self.ref
        if spec_of_model(name := ref.architecture.name) is not self.spec:
            raise InputError(f"'{name}' draws no masks. Use {_SMALL}, or cgformer_swin_b.")
        if ref.file and ref.card and ref.card.task != self.spec.name:
            # A classifier lends its weights to the backbone, but not its settings.
            ref = self.ref = replace(ref, file=ref.file._replace(card=None))
        if ref.card and "text_encoder" in recipe.model_args:
            raise InputError(f"text_encoder has no effect, because {ref.weights} has its own.")
        fields = to_fields(resolved(ref.preprocessing()))
        if ref.card is None and name == _SMALL:
            side = max(typical_side(self.train.images), _LEAST_SIDE)
            fields["image_size"] = min(fields["image_size"], side)
        if "img_size" in recipe.model_args:
            fields["image_size"] = recipe.model_args["img_size"]
        args = {k: v for k, v in ref.stored_args().items() if k not in ("img_size", "text_encoder")}
        self.fill(fields | {"model": name, "model_args": args})
        self.fill({"augment.crop": "none", "augment.flip": 0.0})
        stored = ref.card.task_args if ref.card else {}
        self.prefer({"schedule.shape": "polynomial", self.spec.name: stored})

    def model_config(self) -> ModelConfig:
        recipe, earlier = self.recipe, self.earlier
        if earlier is None and recipe.weights not in NAMED_WEIGHTS:
            earlier = find_weights(resolved(recipe.weights))
        name, length = self.ref.architecture.name, self.options.text_length
        sentences = (text for each in self.train.objects for text in each.sentences)
        text_config, self.tokenizer = find_text(name, recipe.model_args, earlier, length, sentences)
        self.model_files[TOKENIZER] = self.tokenizer.to_str()
        args = recipe.model_args | {"img_size": recipe.image_size, "text_encoder": text_config}
        return self.config_with(args, task_args={"text_length": length})

    def model(self, config: ModelConfig) -> CGFormer:
        ref = self.ref
        model = ref.architecture.build(config.model_args)
        assert isinstance(model, CGFormer)
        tensors = read_backbone(ref.file_to_load) if ref.file_to_load else {}
        self.is_trained = any("text_encoder." in key for key in tensors)
        if self.is_trained:
            load_into(model, config.architecture, tensors, ref.weights)
        elif ref.weights != "none" and not self.recipe.dry_run:
            load_pretrained_parts(model, config.architecture, self.recipe.model_args, ref.file)
        use_channels_last(model)
        return model

    def sources(self) -> list[str | None]:
        ref, args = self.ref, self.recipe.model_args
        if self.run.has_checkpoint or ref.card:
            return [ref.source]
        return [ref.source, *part_sources(ref.architecture.name, args, ref.weights == "pretrained")]

    def datasets(self) -> tuple[ObjectDataset, SentenceDataset]:
        self.sentences = SentenceDataset(self.val, self.preprocessing, self.tokenizer)
        objects = ObjectDataset(self.train, self.preprocessing, self.tokenizer, self.recipe.augment)
        return objects, self.sentences

    def defaults(self, model: nn.Module, train: BatchDataset) -> TaskDefaults:
        samples, is_small = len(train), self.ref.architecture.name == _SMALL
        epochs = min(100, math.ceil(_SAMPLES_TO_SEE / samples)) if is_small else 50
        return TaskDefaults(
            samples,
            batch_size=min(samples, 8 if is_small else 64),
            epochs=epochs,
            adamw_lr=1e-3 if is_small else 1e-4,
            is_heavy=True,
            needs_workers=True,
            cpu_micro_batch=ReferringPredictor.batch_size(self.preprocessing, self.dist.device),
            epochs_between_evaluations=max(1, epochs // 10) if samples < 1000 else 1,
        )

    def task(self, model: nn.Module) -> Referring:
        return Referring(Normalizer(self.preprocessing, channels_last=True), self.user_loss)

    def describe(self, job: TrainJob) -> dict[str, str]:
        train, val = counted(len(self.train), "object"), counted(len(self.sentences), "sentence")
        return {"data": f"{train} for training, {val} for validation"}

    def report(self, job: TrainJob, model: nn.Module, rows: Rows) -> ReportData:
        task = job.task
        assert isinstance(task, Referring)
        return mask_report(
            lambda index: task.segment(model, self.val_sample(job, index))[0][0].cpu(),
            self.first_batch(job),
            self.sentences,
            rows,
        )
