"""The part of a task that assembles a run, and the order in which it is asked for the pieces."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, Generic, TypeAlias

import numpy as np
from torch import Tensor, nn

from foveal.config.fields import Fields, fill, prefer, to_fields
from foveal.config.labels import DistillConfig
from foveal.config.recipe import Recipe
from foveal.data.config import Decoding, Preprocessing
from foveal.data.images.cache import ImageCache
from foveal.data.loading.dataset import BatchDataset, Request
from foveal.data.loading.image_dataset import ImageDataset
from foveal.data.loading.loader import to_device
from foveal.data.loading.sampler import StepSampler
from foveal.data.pixel_range import choose_decoding, describe_decoding
from foveal.data.reader import Reader, S
from foveal.data.run_data import RunData
from foveal.data.samples import Samples
from foveal.data.sharing import read_on_main
from foveal.data.stored_runs import read_as_stored
from foveal.data.stores.base import EncodedImages, Images
from foveal.distributed import DistContext
from foveal.engine.checkpoints import list_checkpoints
from foveal.engine.evaluation import Evaluate, Evaluator
from foveal.engine.loop import TrainJob
from foveal.errors import InputError
from foveal.inference.predictor import LoadedModel
from foveal.inference.resources import scoring_batch_size
from foveal.inference.teacher import load_teacher, teacher_digest
from foveal.model_folder import WEIGHTS, find_model_folder
from foveal.models.config import ModelConfig
from foveal.models.ref import ModelRef
from foveal.models.weight_files import WeightFile
from foveal.protocols import Task
from foveal.registry import import_named, spec_of_model
from foveal.reporting.plan import describe_model
from foveal.reporting.report_data import ReportData
from foveal.rng import derive, seed_generators
from foveal.settings import resolved
from foveal.spec import TaskSpec
from foveal.training.auto import TaskDefaults, choose_run, schedule_of
from foveal.training.distillation.unlabelled import (
    Crop,
    UnlabelledImages,
    WithUnlabelled,
    find_unlabelled,
    random_crop,
)
from foveal.training.review import Review, review_run
from foveal.training.run import RunContext, TrainSetup
from foveal.training.splitting import choose_split, describe_counts, describe_split
from foveal.user_loss import UserLoss

Rows: TypeAlias = Mapping[str, Tensor]
"""The task's validation totals and unsummed rows, and under "index" each row's sample."""

_SHOWN = 12


class Builder(ABC, Generic[S]):
    """One is made for each run. `build_run` calls its public methods in the order below."""

    ref: ModelRef
    is_trained = False
    """Whether the whole model starts trained, so that it is evaluated at step 0."""

    def __init__(
        self, spec: TaskSpec, train: S, val: S, run: RunContext[Recipe], dist: DistContext
    ) -> None:
        self.spec, self.train, self.val, self.run, self.dist = spec, train, val, run, dist
        self.recipe = run.settings
        self.model_files: dict[str, str] = {}
        """The text of further files for the model folder, by name."""

    def fingerprint(self) -> dict[str, Any]:
        """Inputs besides the data that must not change while the run lasts."""
        return {"teacher": {"digest": teacher_digest(self.teacher)}} if self.teacher else {}

    def teacher_decoding(self) -> Decoding | None:
        """The pixel range and bands of another model that is shown this run's batches."""
        return self.teacher.preprocessing.decoding if self.teacher else None

    @abstractmethod
    def choose(self) -> None:
        """Call `find_model`, and fill the unset fields for the model and the images."""

    @abstractmethod
    def model_config(self) -> ModelConfig:
        """What config.json will say: all that the task's predictor needs."""

    @abstractmethod
    def model(self, config: ModelConfig) -> nn.Module:
        """Build the model with its starting weights. The generators have just been seeded."""

    def sources(self) -> list[str | None]:
        """The places on the hub that the model came from, whose commits are recorded."""
        return [self.ref.source]

    def datasets(self) -> tuple[BatchDataset, BatchDataset]:
        return self.image_datasets(self.train.targets, self.val.targets)

    @abstractmethod
    def defaults(self, model: nn.Module, train: BatchDataset) -> TaskDefaults:
        """The batch size, length and learning rate to use where the user set none."""

    @abstractmethod
    def task(self, model: nn.Module) -> Task:
        """The loss and the metrics. By now every field of the recipe is set."""

    def finish(self, job: TrainJob) -> TrainJob:
        return job

    def unlabelled_crop(self) -> Crop:
        """How an unlabelled image becomes a view like those of the training images."""
        return random_crop

    def describe(self, job: TrainJob) -> dict[str, str]:
        """Lines of the plan, by topic."""
        return {"data": describe_counts(len(self.train), len(self.val))}

    def report(self, job: TrainJob, model: nn.Module, rows: Rows) -> ReportData:
        """What the report shows of a new best model, besides its metrics."""
        return ReportData()

    def review(self, job: TrainJob, evaluate: Evaluate) -> Review | None:
        """Pass the data through the best model of a finished run. Every rank calls it."""
        return None

    def fill(self, fields: Fields) -> None:
        """Give these values to the fields that are None, but for those that `find_model` sets."""
        others = {k: v for k, v in fields.items() if k not in Decoding.model_fields}
        self.recipe = fill(self.recipe, others)

    def prefer(self, fields: Fields) -> None:
        """Give these values to the fields that neither the user nor the stored run has set."""
        self.recipe = prefer(self.recipe, self.run.given, fields)

    def find_model(self, default: str | None = None) -> None:
        """Find the model, and with it the pixel range and bands in which both splits are read."""
        # A checkpoint holds all weights, so those that the run began from need not still exist.
        weights = "none" if self.run.has_checkpoint else self.recipe.weights
        key = None if self.run.has_checkpoint else self.recipe.weights_key
        self.ref = ModelRef.of(self.recipe.model, weights, default, self.recipe.dry_run, key)
        owner = spec_of_model(name := self.ref.architecture.name)
        if owner not in (None, self.spec):
            raise InputError(f"'{name}' is a model for {resolved(owner).title}. Change --task.")
        if not self.run.has_checkpoint:  # A run that began without a pixel range goes on so.
            self.recipe = fill(self.recipe, to_fields(self._choose_decoding()))
        self.train, self.val = (
            replace(split, images=split.images.with_decoding(self.recipe.decoding))
            for split in (self.train, self.val)
        )

    def config_with(self, model_args: dict[str, Any], **more: Any) -> ModelConfig:
        name, preprocessing = self.ref.architecture.name, self.preprocessing
        fields = {"task": self.spec.name, "architecture": name, "model_args": model_args}
        return ModelConfig.parse(fields | {"classes": (), "preprocessing": preprocessing} | more)

    def image_datasets(
        self, train: Any, val: Any, ragged: bool = False
    ) -> tuple[ImageDataset, ImageDataset]:
        """The two splits with these targets: an array, or a function of an index and a `View`."""
        recipe, preprocessing = self.recipe, self.preprocessing
        cache = ImageCache(resolved(recipe.data), recipe.cache) if recipe.cache else None
        if cache and not isinstance(self.train.images, EncodedImages):
            raise InputError("cache has no effect, because this data needs no decoding.")
        datasets = (
            ImageDataset(self.train.images, train, preprocessing, recipe.augment, cache, ragged),
            ImageDataset(self.val.images, val, preprocessing, None, cache, ragged),
        )
        if not recipe.dry_run:
            # Each machine may have a disk of its own, and no rank may write before it is ready.
            if cache and self.dist.rank % self.dist.local_size == 0:
                cache.make_room()
            self.dist.gather(None)
            for dataset in datasets:
                dataset.keep_in_memory()
        return datasets

    @property
    def preprocessing(self) -> Preprocessing:
        return self.recipe.part(Preprocessing)

    @property
    def options(self) -> Any:
        """The task's section of the recipe."""
        return getattr(self.recipe, self.spec.name)

    @cached_property
    def earlier(self) -> WeightFile | None:
        """The model that the run began from, or its own once it has one: that needs no hub."""
        out = self.run.out
        for folder in (
            out / "best",
            out / "last",
            *list_checkpoints(out),
        ) * self.run.has_checkpoint:
            with suppress(InputError):  # Any other will do as well as a damaged one.
                if find_model_folder(folder) == folder:
                    return WeightFile(folder / WEIGHTS, ModelConfig.read(folder))
        return self.ref.file

    @cached_property
    def teacher(self) -> LoadedModel | None:
        return load_teacher(self.recipe, self.spec)

    @cached_property
    def user_loss(self) -> UserLoss | None:
        return UserLoss(self.recipe.loss, self.dist.device) if ":" in self.recipe.loss else None

    def first_batch(self, job: TrainJob) -> Any:
        """The run's first few training samples, on the CPU, for the report."""
        requests = job.stream.requests(range(1), _SHOWN, range(1), _SHOWN)
        return job.source.load(next(requests)).batch

    def val_sample(self, job: TrainJob, index: int) -> Any:
        """A batch of one validation sample, on the model's device."""
        request = Request(np.array([index]), np.zeros(1, np.uint64))
        return to_device(resolved(job.evaluator).source.load(request).batch, self.dist.device)

    def _choose_decoding(self) -> Decoding:
        images, given, card = self.train.images, self.recipe.decoding, self.ref.card
        if (teachers := self.teacher_decoding()) is None:
            return choose_decoding(images, given, card.preprocessing if card else None)
        return choose_decoding(images, given, teachers, is_binding=True)


def build_run(
    reader: Reader[Any],
    read: Callable[[str, str | None], RunData[Any]],
    dist: DistContext,
    run: RunContext[Recipe],
) -> TrainSetup:
    """Assemble a run of any task. `read` is `RunData.read` with this reader, remembered."""
    spec = reader.spec
    recipe = fill(run.settings, {"data": default_data(spec, run.settings.data)})
    paths = resolved(recipe.data), recipe.val_data
    find = partial(read, *paths)
    if run.stored_data is not None:
        find = partial(read_as_stored, find, reader, *paths, run.stored_data)
    found = read_on_main(find, reader, dist, bool(run.given.get("folds")))
    run.check_data(fingerprint := found.fingerprint)
    found, recipe = choose_split(found, recipe, run.stored_data, dist)
    if run.stored_data is None and "calibrate" in spec.uses:  # An older run goes on without.
        recipe = fill(recipe, {"calibrate": True})
    train, val = found.split_to_train(recipe.val_share)

    builder: Builder[Any] = import_named(spec.builder)(
        spec, train, val, run._replace(settings=recipe), dist
    )
    fingerprint = fingerprint | found.split_fingerprint | builder.fingerprint()
    if unlabelled := _find_unlabelled(recipe.distill, val, found.test, dist):
        digest = dist.on_main(unlabelled.digest, is_slow=True)
        fingerprint["unlabelled"] = {"count": len(unlabelled), "digest": digest.hex()}
    run.check_data(fingerprint)
    if not recipe.dry_run:
        dist.patiently(partial(_prepare_images, (train, val), dist))
    builder.choose()
    config = builder.model_config()
    seed_generators(derive(recipe.seed, "weights"))
    model = builder.model(config)
    config = config.with_origin(
        model, builder.earlier.card if builder.earlier else None, builder.sources()
    )
    train_set, val_set = builder.datasets()
    defaults = builder.defaults(model, train_set)
    recipe = builder.recipe = choose_run(builder.recipe, defaults, dist, run.processes)

    task = builder.task(model)
    if ":" in recipe.loss and "user_loss" not in vars(builder):  # It is cached once it is read.
        raise InputError(f"A loss of your own has no effect in {spec.title}.")
    predictor = import_named(spec.predictor)
    eval_batch = predictor.batch_size(config.preprocessing, dist.device)
    if predictor.passes_whole_batches:
        eval_batch = scoring_batch_size(eval_batch, len(val_set), dist)
    eval_workers = 0 if getattr(val_set, "fits_in_memory", False) else resolved(recipe.workers)
    # The first release knows no HxW, no padding, no pixel range and no bands.
    is_format_1 = spec.model_format == 1 and type(recipe.image_size) is int and recipe.fit != "pad"
    is_format_1 &= not recipe.has_decoding
    plain_job = TrainJob(
        model,
        task,
        train_set,
        StepSampler(len(train_set), recipe.seed, recipe.augment.repeats),
        Evaluator(task, val_set, eval_batch, eval_workers),
        schedule_of(recipe, len(train_set)),
        config.to_config() | ({} if is_format_1 else {"format": 2}),
        builder.model_files,
        score_start=builder.is_trained,
    )
    job = builder.finish(plain_job)
    measure = partial(builder.review, job)
    if unlabelled:
        views = builder.preprocessing, recipe.augment, builder.unlabelled_crop()
        job = replace(job, source=WithUnlabelled(job.source, UnlabelledImages(unlabelled, *views)))
    job = replace(job, conclude=partial(review_run, measure, run.out, paths[0], dist))
    plan = {"data": "", "model": describe_model(config.architecture, model)} | builder.describe(job)
    plan["data"] += describe_split(found)
    if recipe.distill.teacher is not None:
        plan["teacher"] = _describe_teacher(recipe.distill, unlabelled)
    plan |= {"pixels": describe_decoding(recipe)} if recipe.has_decoding else {}
    return TrainSetup(recipe, job, fingerprint, plan, spec, partial(builder.report, plain_job))


def _find_unlabelled(
    config: DistillConfig, val: Samples, test: Samples | None, dist: DistContext
) -> Images | None:
    if config.unlabelled is None:
        return None
    held_out = {"validation": val.images} | ({"test": test.images} if test else {})
    return dist.on_main(partial(find_unlabelled, config.unlabelled, held_out), is_slow=True)


def _describe_teacher(config: DistillConfig, unlabelled: Images | None) -> str:
    weights = f" with the weights {config.weights}" if config.weights else ""
    more = f"; unlabelled images: {len(unlabelled):,}" if unlabelled else ""
    return f"{config.teacher}{weights}, for {config.alpha:.0%} of the loss{more}"


def _prepare_images(splits: Iterable[Samples], dist: DistContext) -> None:
    if dist.rank % dist.local_size == 0:  # Each machine may have a cache of its own.
        for split in splits:
            split.images.prepare(dist.rank / dist.size)


def default_data(spec: TaskSpec, data: str | None) -> str:
    if data is None and not spec.datasets:
        raise InputError(f"There is no built-in data for {spec.title}. Give --data.")
    return data or next(iter(spec.datasets))
