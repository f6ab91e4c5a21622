"""Assembles a run of masked pre-training."""

from typing import Any

import numpy as np
from torch import nn

from foveal.config.fields import Fields, to_fields
from foveal.data.config import Preprocessing
from foveal.data.images.decode import as_image
from foveal.data.loading.dataset import BatchDataset
from foveal.data.loading.image_dataset import LARGEST_SMALL_IMAGE, ImageDataset
from foveal.data.run_data import typical_side
from foveal.data.samples import Samples
from foveal.data.transforms.normalize import Normalizer
from foveal.engine.loop import TrainJob
from foveal.errors import InputError
from foveal.inference.resources import samples_that_fit
from foveal.models.config import ModelConfig
from foveal.models.create import load_into
from foveal.models.ref import is_autoencoder
from foveal.reporting.pictures import as_data_uri
from foveal.reporting.report_data import TRAINING_BATCH, Figure, Gallery, ReportData
from foveal.tasks.mae.task import MaskedModelling
from foveal.training.auto import TaskDefaults
from foveal.training.builder import Builder, Rows
from foveal.training.splitting import describe_counts

_PICTURES = 6


class MaeBuilder(Builder[Samples]):
    def choose(self) -> None:
        self.fill({"weights": "none"})
        self.find_model("mae_base")
        recipe, ref = self.recipe, self.ref
        if not is_autoencoder(name := ref.architecture.name):
            raise InputError(f"'{name}' has no decoder. Use an autoencoder, such as mae_base.")
        if ref.card is not None:
            self.prefer({f"mae.{name}": value for name, value in ref.card.task_args.items()})
        is_small = typical_side(self.train.images) <= LARGEST_SMALL_IMAGE
        crop = "none" if is_small and not recipe.augment.min_area else "resized"
        args = {k: v for k, v in ref.stored_args().items() if k not in ("img_size", "decoder")}
        fields: Fields = to_fields(ref.preprocessing() or Preprocessing()) | {
            "model": name,
            "model_args": args,
            "augment.crop": crop if recipe.augment.shift is None else "shift",
            "augment.flip": 0.0 if is_small else 0.5,
        }
        if "img_size" in recipe.model_args:
            fields["image_size"] = recipe.model_args["img_size"]
        if is_small and ref.card is None:
            fields["crop_ratio"] = 1.0
        if (recipe.optimizer or "adamw") == "adamw":
            fields["betas"] = (0.9, 0.95)
        self.fill(fields)
        by_crop: dict[Any, Fields] = {
            "resized": {"augment.min_area": 0.2},
            "shift": {"augment.shift": 2},
        }
        self.fill(by_crop.get(self.recipe.augment.crop, {}))

    def model_config(self) -> ModelConfig:
        args = self.recipe.model_args | {"img_size": self.recipe.image_size, "decoder": True}
        return self.config_with(args, task_args=self.options.model_dump())

    def model(self, config: ModelConfig) -> nn.Module:
        ref = self.ref if self.recipe.dry_run else self.ref.fetched()
        model = ref.architecture.build(config.model_args, self.ref.weights == "pretrained")
        if ref.file_to_load is not None:
            load_into(model, config.architecture, ref.tensors, self.ref.weights)
        self.is_trained = self.ref.weights != "none"
        return model

    def datasets(self) -> tuple[ImageDataset, ImageDataset]:
        # A validation image's index fixes its mask.
        return self.image_datasets(self.train.targets, np.arange(len(self.val)))

    def defaults(self, model: nn.Module, train: BatchDataset) -> TaskDefaults:
        assert isinstance(train, ImageDataset)
        is_heavy = max(shape := self.preprocessing.shape) > LARGEST_SMALL_IMAGE
        return TaskDefaults(
            len(train),
            batch_size=min(len(train), 256),
            epochs=100,
            adamw_lr=1.5e-4 if is_heavy else 1e-3,
            is_heavy=is_heavy,
            needs_workers=train.is_costly,
            cpu_micro_batch=samples_that_fit(shape),
        )

    def task(self, model: Any) -> MaskedModelling:
        normalize = Normalizer(self.preprocessing, channels_last=True)
        return MaskedModelling(normalize, self.options, model.patch_count, self.user_loss)

    def describe(self, job: TrainJob) -> dict[str, str]:
        return {"data": describe_counts(len(self.train), len(self.val), "unlabelled image")}

    def report(self, job: TrainJob, model: nn.Module, rows: Rows) -> ReportData:
        assert isinstance(job.task, MaskedModelling)
        scored = rows["index"].tolist()
        figures = [
            Figure(as_data_uri(as_image(picture), 600), name=self.val.images.name(index))
            for index in scored[:: max(1, len(scored) // _PICTURES)][:_PICTURES]
            for picture in job.task.draw(model, self.val_sample(job, index)).cpu().numpy()
        ]
        title = "Reconstructions: the image, what the model was shown, and what it made of that"
        batch = [Figure(as_data_uri(as_image(i))) for i in self.first_batch(job)["image"].numpy()]
        return ReportData(
            galleries=[Gallery(title, figures, True)], batch=Gallery(TRAINING_BATCH, batch)
        )
