"""The training loop. Logging, validation and saving are all scheduled by the step count."""

import logging
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from foveal.data.loading.dataset import BatchDataset
from foveal.data.loading.loader import Loader
from foveal.data.loading.sampler import StepSampler
from foveal.distributed import DistContext
from foveal.engine.blocks import checkpoint_activations
from foveal.engine.checkpoint_manager import CheckpointManager, Stateful
from foveal.engine.config import EngineConfig
from foveal.engine.evaluation import Evaluate, Evaluator, Scores
from foveal.engine.guard import Guard
from foveal.engine.kernels import Fusion, choosing_kernels
from foveal.engine.metrics_log import JsonlWriter, MetricsLogger
from foveal.engine.micro_batches import MicroBatchIterator
from foveal.engine.oom import OomRetry
from foveal.engine.parallel import distribute
from foveal.engine.signals import catching_signals
from foveal.engine.step import Stepper
from foveal.engine.validation import BestModelTracker, Inspect, Validator
from foveal.errors import RunError
from foveal.ops.fusion import fused_kernels
from foveal.optim.config import OptimConfig
from foveal.optim.groups import freeze
from foveal.optim.optimizers import SECOND_ORDER
from foveal.optim.schedule import Schedule
from foveal.protocols import Hook, Progress, Task
from foveal.settings import resolved

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainJob:
    """What to train, on what, and for how long."""

    model: nn.Module
    task: Task
    source: BatchDataset
    stream: StepSampler
    evaluator: Evaluator | None
    schedule: Schedule
    model_config: Mapping[str, Any] = field(default_factory=dict)
    """The model's entries in config.json."""
    model_files: Mapping[str, str] = field(default_factory=dict)
    """The text of other files for the model folder, by file name."""
    inspect: Inspect | None = None
    """Called on every rank with each new best model and its validation rows and totals."""
    calibrate: Inspect | None = None
    """Called likewise before weights are stored, to fit a buffer such as a threshold."""
    score_start: bool = False
    """Validate at step 0 too, because the initial weights are trained and may be the best."""
    frozen_prefix: str | None = None
    """Tensors whose names have this prefix never change, so they are stored once."""
    prepare: Callable[[int, Callable[[], bool]], object] | None = None
    """Called with the step before every start or resume, for example to store features. All ranks
    may ask its second argument, together, whether the run is stopping."""
    variants: Mapping[str, Callable[[], object]] = field(default_factory=dict)
    """Settings of the model by name, of which each validation keeps the best."""
    conclude: Callable[[Evaluate], object] | None = None
    """Called on every rank when the run has finished, with a way to evaluate its best weights."""


class Stop(NamedTuple):
    reason: str
    signal_number: int | None = None


OUT_OF_TIME = Stop("the time limit", signal.SIGTERM)


class _RankStatus(NamedTuple):
    """What each rank reports to the others, so that all act alike."""

    stop: Stop | None
    save: bool
    micro_batch: int
    unreadable: dict[int, str]


class _HookRunner:
    """Calls the hooks. An exception in one is logged once, and training continues."""

    def __init__(self, hooks: Sequence[Hook], progress: Progress) -> None:
        self._hooks = list(hooks)
        self._progress = progress
        self._reported: set[tuple[int, str]] = set()

    def call(self, event: str, *args: object) -> None:
        for hook in tuple(self._hooks):
            try:
                getattr(hook, event)(self._progress, *args)
            except Exception as error:
                if event == "on_start":
                    self._hooks.remove(hook)  # Its other methods would fail too.
                if (id(hook), event) not in self._reported:
                    self._reported.add((id(hook), event))
                    name = f"{type(hook).__name__}.{event}"
                    log.error(f"{name} failed with {error!r}. Training goes on.")


class Loop:
    """Trains a job. The constructor writes no file, so invalid settings leave nothing behind."""

    def __init__(
        self,
        job: TrainJob,
        config: EngineConfig,
        optim: OptimConfig,
        group: DistContext,
        out: Path,
        hooks: Sequence[Hook],
        store_micro_batch: Callable[[int], None],
        check_lock: Callable[[], None],
    ) -> None:
        self.job, self.config, self.group = job, config, group
        self.progress = Progress(job.model, 0, job.schedule.steps, group.is_main)
        self.hooks = _HookRunner(hooks, self.progress)
        self.stop: Stop | None = None
        self._signalled: Stop | None = None
        self._started = time.monotonic()

        if config.activation_checkpointing:
            checkpoint_activations(job.model)
        freeze(job.model.train(config.train_mode), optim)
        self.strategy = distribute(
            job.model, config.parallel, group, optim.optimizer == SECOND_ORDER
        )
        self.stepper = Stepper(
            self.strategy, job.task, optim, job.schedule.peak, resolved(config.precision)
        )
        self.loader = Loader(group.device)
        self.batches = MicroBatchIterator(
            job.source,
            job.stream,
            group,
            self.loader,
            steps=job.schedule.steps,
            batch_size=resolved(config.batch_size),
            micro_batch=resolved(config.micro_batch),
            workers=resolved(config.workers),
        )
        self.oom_retry = OomRetry(self.stepper, self.batches, out, store_micro_batch)
        self.guard = Guard(config.guard, job.source)
        writer = JsonlWriter(out / "metrics.jsonl", group.is_main)
        on_log = partial(self.hooks.call, "on_log")
        self.logger = MetricsLogger(writer, self.guard, self.batches, on_log)
        self.best = BestModelTracker(job.task, config.patience)
        self.checkpoints = CheckpointManager(
            out,
            self.stepper,
            job.model_config,
            job.model_files,
            job.frozen_prefix,
            config.keep_checkpoints,
            check_lock,
        )
        self.validator = Validator(
            self.stepper, self.best, self.checkpoints, job.inspect, job.calibrate, job.variants
        )
        self.fusion = Fusion()
        # The keys are stored in state.json.
        self._parts: dict[str, Stateful] = {
            "fusion": self.fusion,
            "guard": self.guard,
            "journal": writer,
            "seconds": self.logger,
            "selection": self.best,
        }
        if self.stepper.scale is not None:
            self._parts["loss_scale"] = self.stepper.scale

    @property
    def is_finished(self) -> bool:
        return self.progress.step >= self.progress.steps or self.best.is_out_of_patience

    def restore(self, extend: bool) -> None:
        """Resume from the newest intact checkpoint, if there is one."""
        self.progress.step = self.checkpoints.restore(self._parts)
        self.fusion.is_on |= self.progress.step == 0
        self.stepper.buffers.snapshot()
        if extend and self.best.is_out_of_patience:
            self.best.without_gain = 0

    def run(self) -> None:
        """Train to the end, or until `stop` is set."""
        with ExitStack() as stack:
            stack.enter_context(catching_signals(self._on_signal, force_quit=self.group.size == 1))
            stack.enter_context(choosing_kernels(self.config.deterministic))
            stack.enter_context(closing(self.loader))
            stack.enter_context(fused_kernels(self.fusion.is_on))
            stack.enter_context(closing(self.batches))
            stack.enter_context(closing(self.logger.writer))
            stack.callback(self.checkpoints.writer.wait)
            self._start()
            if self.stop:
                return
            self.hooks.call("on_start")
            stack.callback(self.hooks.call, "on_end")

            if self.progress.step == 0 and self.job.score_start:
                self._validate(resolved(self.job.evaluator))
            while not (self.is_finished or self.stop):
                self._step()

            self.checkpoints.save(self.progress.step, self._parts)
            self.checkpoints.save_last()
            if self.is_finished and self.best.best_step is None:
                if self.job.evaluator is not None:
                    raise RunError("No evaluation gave finite scores. Try a lower --lr.")
                self.validator.save_unvalidated()
            if self.is_finished and self.job.conclude is not None:
                started = time.perf_counter()
                with self.checkpoints.best_applied():
                    self.job.conclude(self._evaluate)
                self.logger.seconds["evaluation"] += time.perf_counter() - started
            # A signal since the last step must still end the search that this run is a trial of.
            self.stop = next(filter(None, self.group.gather(self._signalled)), self.stop)

    def _start(self) -> None:
        self.logger.writer.open()
        self.checkpoints.restore_best_folder()
        if self.job.prepare is not None:
            started = time.perf_counter()
            # A finished run has only its ending left, which a stop would record as complete.
            stops = (lambda: False) if self.is_finished else self._is_stopping
            self.job.prepare(self.progress.step, stops)
            self.logger.seconds["model"] += time.perf_counter() - started
            if self.stop:
                return
            # It may have set weights.
            self.stepper.buffers.snapshot()
            if self.stepper.ema is not None and self.progress.step == 0:
                self.stepper.ema.reset()
        if self.is_finished:
            return
        self.batches.source = self.job.source.on_device(self.group.device)
        self._announce_passes()
        self.job.task.start_step(self.progress.step, self.progress.steps)
        self.oom_retry.prepare(self.progress.step)
        if self.config.compile:
            self.strategy.forward = torch.compile(self.strategy.forward)  # type: ignore[assignment]

    def _announce_passes(self) -> None:
        """So that the same workers can be started for training and validation."""
        batches, evaluator = self.batches, self.job.evaluator
        samples = (self.progress.steps - self.progress.step) * batches.local_batch_size
        self.loader.expect(batches.source, samples // batches.micro_batch)
        if evaluator is not None and evaluator.workers:
            count = len(self._fitting(evaluator).starts(self.group))
            self.loader.expect(evaluator.source, count)

    def _step(self) -> None:
        started, done = time.perf_counter(), self.progress.step
        lr = self.job.schedule(done)
        self.job.task.start_step(done, self.progress.steps)
        metrics = self.oom_retry.step(done, lr)
        step = self.progress.step = done + 1
        self.logger.add(step, metrics, time.perf_counter() - started)
        self.hooks.call("on_step")

        log_due = self.is_finished or step % self.config.log_every == 0
        eval_due = self.is_finished or step % resolved(self.config.eval_every) == 0
        save_due = self.config.save_every > 0 and step % self.config.save_every == 0
        epoch_ended = int(self._epoch(step)) > int(self._epoch(done))
        # A single process stops now. Several ranks stop at the next step where they synchronise.
        urgent = self.group.size == 1 and self._local_stop() is not None
        if not (log_due or eval_due or save_due or epoch_ended or urgent):
            return

        self.logger.fetch()
        if log_due:
            self.logger.write_training(step, self._epoch(step), lr)
        if epoch_ended:
            self.logger.write_epoch(step, int(self._epoch(step)))
        if eval_due and self.job.evaluator is not None:
            self._validate(self.job.evaluator)
        save_due_by_time = self._sync_ranks()
        # Diverged weights must not replace the last good checkpoint.
        if (save_due or save_due_by_time) and not self.guard.skips_in_a_row:
            self.checkpoints.save(step, self._parts)

    def _validate(self, evaluator: Evaluator) -> None:
        started, step = time.perf_counter(), self.progress.step
        metrics = self.validator.run(self._fitting(evaluator), step, self.is_finished)
        self.logger.seconds["evaluation"] += time.perf_counter() - started
        self.logger.write({"step": step, "epoch": self._epoch(step), **metrics})

    def _evaluate(self, task: Task, source: BatchDataset) -> Scores:
        evaluator = self._fitting(resolved(self.job.evaluator))
        return replace(evaluator, task=task, source=source)(self.strategy)

    def _fitting(self, evaluator: Evaluator) -> Evaluator:
        """With the run's workers. FSDP cannot retry out of memory, so gets a size known to fit."""
        most = self.batches.micro_batch if self.strategy.is_sharded else evaluator.batch_size
        return replace(evaluator, batch_size=min(evaluator.batch_size, most), loader=self.loader)

    def _sync_ranks(self) -> bool:
        """Agree on stopping and on the micro-batch. Return whether `save_minutes` have passed."""
        self.checkpoints.check_lock()
        self.checkpoints.writer.check()
        save = 0 < 60 * self.config.save_minutes <= time.monotonic() - self.checkpoints.saved_at
        unreadable, self.batches.unreadable = self.batches.unreadable, {}
        statuses = self.group.gather(
            _RankStatus(self._local_stop(), save, self.batches.micro_batch, unreadable)
        )
        for status in statuses:
            self.guard.record_unreadable(status.unreadable)
            self.stop = self.stop or status.stop
        self.oom_retry.set_micro_batch(min(status.micro_batch for status in statuses))
        return statuses[0].save

    def _is_stopping(self) -> bool:
        self.stop = next(filter(None, self.group.gather(self._local_stop())), None)
        return self.stop is not None

    def _local_stop(self) -> Stop | None:
        if self._signalled:
            return self._signalled
        if 0 < 60 * self.config.time_limit <= time.monotonic() - self._started:
            return OUT_OF_TIME
        return Stop("a hook") if self.progress.stop_requested else None

    def _on_signal(self, number: int) -> None:
        self._signalled = self._signalled or Stop(signal.Signals(number).name, number)

    def _epoch(self, step: int) -> float:
        return step * self.batches.batch_size / self.job.stream.count
