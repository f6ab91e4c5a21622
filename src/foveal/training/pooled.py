"""Assembles runs of models that give one vector for each image, such as logits or numbers."""

import logging
from abc import abstractmethod
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor, nn

from foveal.data.loading.dataset import BatchDataset
from foveal.data.loading.feature_dataset import FeatureDataset
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.reader import S
from foveal.data.transforms.normalize import Normalizer
from foveal.engine.evaluation import Evaluate
from foveal.engine.loop import TrainJob
from foveal.errors import InputError, listing
from foveal.heads import head_keys, main_output
from foveal.models.architectures import is_users_own
from foveal.models.config import ModelConfig
from foveal.models.create import load_into
from foveal.models.embedding import recording_embeddings
from foveal.models.fused_probe import AnyProbe, FusedProbe, build_probe
from foveal.models.probe import as_plain_head
from foveal.models.ref import count_outputs, use_channels_last
from foveal.models.resizing import resize_deterministically
from foveal.models.weight_files import WeightFile, read_backbone, read_tensors
from foveal.models.weights import Head
from foveal.models.whitened_cnn import WhitenedCNN
from foveal.settings import resolved
from foveal.training.auto import TaskDefaults
from foveal.training.builder import Builder
from foveal.training.forecast import forecast
from foveal.training.pooled_defaults import choose_pooled, freeze_early_layers, pooled_defaults
from foveal.training.probing import (
    can_store_features,
    is_augmented,
    needs_images,
    on_features,
    plain_batch,
)
from foveal.training.review import Calibrated, Review, embed_splits

log = logging.getLogger(__name__)

_IMAGES_FOR_WHITENING = 1000


class PooledBuilder(Builder[S]):
    """Any backbone under a linear head, with foveal's defaults, probes and augmentation.

    A subclass gives `outputs` and `task`. To be probed, the task must keep its `Normalizer` as
    `normalize`, which is swapped out where batches hold cached features in place of images.
    """

    caches_features = False

    @property
    @abstractmethod
    def outputs(self) -> tuple[str, ...]:
        """The name of each of the model's outputs."""

    @property
    def normalize(self) -> Normalizer:
        return Normalizer(self.preprocessing, resolved(self.recipe.channels_last))

    @property
    def is_fresh(self) -> bool:
        """Whether the run will begin now, with no weights of the user's."""
        return not (self.ref.file or self.run.has_checkpoint or self.recipe.dry_run)

    def task_args(self) -> dict[str, Any]:
        """What the predictor needs to know besides the outputs' names."""
        return {}

    def choose(self) -> None:
        choose_pooled(self, self.outputs)

    def model_config(self) -> ModelConfig:
        architecture, earlier = self.ref.architecture, self.earlier.card if self.earlier else None
        # A hub model's config comes from the earlier model, which spares asking the hub again.
        args = {k: v for k, v in (earlier.model_args if earlier else {}).items() if k == "config"}
        args |= architecture.size_options(self.preprocessing.image_size) | self.recipe.model_args
        return self.config_with(
            architecture.self_contained(args),
            classes=self.outputs,
            task_args=self.task_args(),
            probe=self.recipe.probe,
        )

    def model(self, config: ModelConfig) -> nn.Module:
        recipe, name, size = self.recipe, config.architecture, self.preprocessing.image_size
        model, count = self._network(config), len(self.outputs)
        if recipe.deterministic and getattr(model, "dynamic_img_size", False):  # timm's ViTs.
            resize_deterministically(model)
        if recipe.probe != "none":
            if not count_outputs(model, name, size):
                raise InputError(
                    f"To be probed, '{name}' must give features when num_classes is 0."
                )
            model = build_probe(model, recipe.probe, size, count)
            if isinstance(model, FusedProbe) and recipe.unfreeze:
                self._unfreeze(model)
            # Few images would never unlearn a random start. LARS steps in proportion to weights.
            if recipe.probe == "linear" and "lar" not in (recipe.optimizer or ""):
                for parameter in model.get_submodule("head").parameters():
                    nn.init.zeros_(parameter)
        if (found := count_outputs(model, name, size)) != count:
            raise InputError(
                f"'{name}' gives {found} outputs, not {count}. Let it take num_classes."
            )
        for key in range(len(recipe.augment.scales)):
            count_outputs(model, name, recipe.augment.size_at(key, size))
        if recipe.channels_last:
            use_channels_last(model)
        return model

    def sources(self) -> list[str | None]:
        has_config = self.earlier and self.earlier.card
        return [self.ref.source, None if has_config else self.ref.architecture.name]

    def defaults(self, model: nn.Module, train: BatchDataset) -> TaskDefaults:
        assert isinstance(train, ImageDataset)
        freeze_early_layers(self, model)
        defaults = pooled_defaults(self.recipe, model, train)
        recipe = self.recipe
        if recipe.views and not is_augmented(recipe):
            raise InputError(
                "views has no effect without augmentation. Give --augment.crop resized."
            )
        if recipe.probe == "fused" and needs_images(recipe) and not recipe.unfreeze:
            raise InputError(
                "A fused probe trains on stored features. To augment, give --views; mixing and "
                "teachers need another --probe."
            )
        entries = len(self.train) * (recipe.views or 1) + len(self.val)
        # Ranks fill the store together, and their disks may differ.
        if isinstance(model, AnyProbe) and self.dist.on_main(
            lambda: can_store_features(recipe, model, entries)
        ):
            self.caches_features = True
            # An epoch takes moments, and each better score rewrites the whole backbone.
            interval = (
                1 if recipe.patience else defaults.epochs // (2 if recipe.probe == "fused" else 3)
            )
            return defaults._replace(cpu_micro_batch=None, epochs_between_evaluations=interval)
        return defaults

    def finish(self, job: TrainJob) -> TrainJob:
        if isinstance(job.model, WhitenedCNN) and self.is_fresh:
            every = range(0, len(self.train), -(-len(self.train) // _IMAGES_FOR_WHITENING))
            job.model.fit_whitening(plain_batch(self.train.images, self.preprocessing, every))
        if isinstance(job.model, AnyProbe) and not self.recipe.unfreeze:
            job = replace(job, frozen_prefix="backbone.")
        return on_features(job, self.recipe, self.dist) if self.caches_features else job

    def describe(self, job: TrainJob) -> dict[str, str]:
        plan, recipe, run = super().describe(job), self.recipe, self.run
        if recipe.unfreeze:
            plan["method"] = "fine-tuning the whole model, starting from a fused probe"
        elif recipe.probe != "none":
            plan["method"] = f"{recipe.probe} head on frozen features; --probe none fine-tunes"
        elif recipe.weights != "none":
            faster = "; --probe linear trains only a head, which is much faster"
            plan["method"] = "fine-tuning" + faster * ("probe" in self.spec.uses)
        # The user's own model may count its passes, or fail in them.
        if not (run.has_checkpoint or is_users_own(self.ref.architecture.name)):
            expected = forecast(job, recipe, self.dist.device, run.processes, self.caches_features)
            plan |= {"time": f"{expected}, plus the time to load the images"} if expected else {}
        return plan

    def review(self, job: TrainJob, evaluate: Evaluate) -> Review:
        train: BatchDataset
        if isinstance(job.source, FeatureDataset):
            train, normalize = job.source.plain(), nn.Identity()
        else:
            train = ImageDataset(self.train.images, np.arange(len(self.train)), self.preprocessing)
            normalize = self.normalize  # type: ignore[assignment]

        def forward(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
            with recording_embeddings(model) as passes:
                outputs = main_output(model(normalize(images)))
            return passes[0], outputs

        splits = (self.train, train), (self.val, resolved(job.evaluator).source)
        seen = job.schedule.steps * resolved(self.recipe.batch_size)
        review = embed_splits(evaluate, forward, *splits, self.caches_features, seen)
        return replace(review, calibrate=self.calibrate if self.recipe.calibrate else None)

    def calibrate(self, outputs: Tensor, val: S) -> Calibrated | None:
        """Fit what the predictor needs to say how sure it is, to the outputs for `val`."""
        return None

    def head_rows(self, stored: ModelConfig | None) -> list[int] | None:
        """The stored head's row for each output, or -1 for a new one. None if all are new."""
        names = stored.classes if stored and stored.task == self.spec.name else ()
        rows = {name: row for row, name in enumerate(names)}
        return [rows.get(n, -1) for n in self.outputs] if rows.keys() & set(self.outputs) else None

    def _unfreeze(self, probe: FusedProbe) -> None:
        card, file = self.ref.card, self.ref.file_to_load
        if not self.run.has_checkpoint:
            if not (card and card.probe == "fused" and card.classes == self.outputs):
                raise InputError(
                    "unfreeze needs --weights to name a fused probe that has the same outputs."
                )
            if file is not None:
                load_into(probe, card.architecture, read_tensors(file.path), self.ref.weights)
                self.is_trained = not self.run.is_trial  # A search has scored it already.
        probe.unfreeze()

    def _network(self, config: ModelConfig) -> nn.Module:
        """The architecture with its starting weights, and for a probe without a head."""
        ref, count = self.ref, len(self.outputs) if self.recipe.probe == "none" else 0
        # A dry run downloads nothing, but still hears of weights that don't exist.
        skips = self.recipe.dry_run and ref.architecture.has_pretrained
        is_pretrained = ref.weights == "pretrained"
        options = config.model_args | {"num_classes": count}
        model = ref.architecture.build(options, is_pretrained and not skips)
        ref = ref if skips else ref.fetched()
        if ref.file_to_load:
            self.is_trained = self._load(model, ref.weights, ref.file_to_load)
        elif is_pretrained and count:
            # timm keeps a published head that has the right number of rows.
            self.is_trained = len(ref.architecture.pretrained_classes()) == count
        return model

    def _load(self, model: nn.Module, origin: str, file: WeightFile) -> bool:
        """Load the file, and return whether it had a row of the head for every output."""
        tensors, stored, name = read_backbone(file), file.card, self.ref.architecture.name
        if self.recipe.probe != "none":
            load_into(model, name, tensors, origin)
            if stored and stored.classes and not self.recipe.unfreeze:
                log.info(f"A probe's head starts fresh, so that of {origin} is not used.")
            return False
        if stored and stored.probe == "linear":
            tensors |= as_plain_head(read_tensors(file.path), head_keys(model))
        rows = self.head_rows(stored)
        head: Head = "fresh" if stored and rows is None else "if it fits"
        has_head = load_into(model, name, tensors, origin, head, rows)
        new = [output for output, row in zip(self.outputs, rows or (), strict=False) if row < 0]
        if has_head and new:
            kept = [output for output in self.outputs if output not in new]
            log.info(
                f"The head keeps the rows that {origin} has for {listing(kept) or 'no class'}. "
                f"Those for {listing(new)} start fresh."
            )
        return has_head and not new
