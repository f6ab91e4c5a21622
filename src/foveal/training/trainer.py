"""The engine for a user's own model, Dataset and loss."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn
from torch.utils.data import Dataset, TensorDataset

from foveal.config.fields import flatten, to_settings
from foveal.config.recipe import RunSettings
from foveal.config.run_folder import default_folder
from foveal.data.loading.dataset import UserDataset
from foveal.data.loading.sampler import StepSampler
from foveal.distributed import DistContext
from foveal.engine.dist_init import RankInfo, init_distributed, rank_from_launcher
from foveal.engine.evaluation import Evaluator
from foveal.engine.loop import TrainJob
from foveal.errors import InputError, require_type
from foveal.protocols import Hook, Task, as_hooks
from foveal.reporting.console import showing_notices
from foveal.reporting.plan import describe_model
from foveal.settings import resolved
from foveal.training.auto import TaskDefaults, choose_run, schedule_of
from foveal.training.notebook import interruptible
from foveal.training.run import Run, RunContext, TrainSetup, run_training


class Trainer:
    """Trains any module, with the same checkpoints, resuming and guards as `foveal train`.

    Args:
        model: Trained in place. Under torchrun or Slurm, every process starts from the main one's.
        task: Gives the loss of a batch, and optionally its scores.
        train_data: A Dataset with `__len__` and `__getitem__`. Its random draws may use the global
            generators of torch, NumPy and `random`, which are seeded before each item.
        val_data: The same, for evaluation.
        hooks: Observers of the run.
        **settings: The recipe's fields for the run and the optimizer, such as `epochs`,
            `batch_size` and `lr`. With `out`, the same call again continues the run.
    """

    def __init__(
        self,
        model: nn.Module,
        task: Task,
        train_data: Dataset[Any],
        val_data: Dataset[Any] | None = None,
        *,
        hooks: Sequence[Hook] = (),
        **settings: Any,
    ) -> None:
        require_type("model", model, nn.Module, "a torch.nn.Module")
        require_type("task", task, Task, "an instance of a subclass of foveal.Task")
        self._model, self._task, self._hooks = model, task, as_hooks(hooks)
        self._train = UserDataset(train_data)
        self._val = None if val_data is None else UserDataset(val_data)
        self._given = flatten(settings)
        self._settings = to_settings(RunSettings, self._given)
        if self._settings.patience and val_data is None:
            raise InputError("patience has no effect without validation data.")

    def fit(self) -> Run:
        return interruptible(self._fit)

    def _fit(self) -> Run:
        place, settings = rank_from_launcher() or RankInfo(), self._settings
        with (
            showing_notices(place.rank == 0),
            init_distributed(place, settings.device, settings.parallel.timeout) as dist,
        ):
            # Code has no fingerprint, so only a folder that the user names is ever continued.
            new_folder = partial(
                default_folder, [type(self._model).__name__], self._given, lambda _: False
            )
            out = Path(settings.out).expanduser() if settings.out else dist.on_main(new_folder)
            build = partial(self._build, dist)
            return run_training(RunSettings, self._given, out, dist, dist.size, self._hooks, build)

    def _build(self, dist: DistContext, run: RunContext[RunSettings]) -> TrainSetup:
        sources = {"train": self._train, "val": self._val}
        fingerprint = {name: {"count": len(source)} for name, source in sources.items() if source}
        run.check_data(fingerprint)
        samples = len(self._train)
        defaults = TaskDefaults(
            samples,
            needs_workers=dist.device.type == "cuda"
            and type(self._train.dataset) is not TensorDataset,
        )
        settings = choose_run(run.settings, defaults, dist, run.processes)
        evaluator = self._val and Evaluator(
            self._task,
            self._val,
            resolved(settings.micro_batch),
            resolved(settings.workers),
            settings.seed,
        )
        schedule = schedule_of(settings, samples)
        stream = StepSampler(samples, settings.seed)
        job = TrainJob(self._model, self._task, self._train, stream, evaluator or None, schedule)
        plan = {
            "data": ", ".join(f"{entry['count']} {name}" for name, entry in fingerprint.items()),
            "model": describe_model(type(self._model).__name__, self._model),
        }
        return TrainSetup(settings, job, fingerprint, plan)
