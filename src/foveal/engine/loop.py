"""The training loop. The step is its only clock."""

import logging
import signal
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from foveal.data.loading.dataset import BatchDataset
from foveal.data.loading.sampler import StepSampler
from foveal.distributed import DistContext
from foveal.engine.blocks import checkpoint_activations
from foveal.engine.checkpoint_manager import CheckpointManager, Stateful
from foveal.engine.config import EngineConfig
from foveal.engine.evaluation import Evaluator, Scores, evaluating
from foveal.engine.guard import Guard
from foveal.engine.hooks import Hooks
from foveal.engine.journal import JsonlWriter
from foveal.engine.kernels import choosing_kernels
from foveal.engine.metrics_log import MetricsLogger
from foveal.engine.micro_batches import MicroBatchIterator
from foveal.engine.oom import OomRetry
from foveal.engine.parallel import distribute
from foveal.engine.selection import BestModelTracker
from foveal.engine.signals import catching_signals
from foveal.engine.step import Stepper
from foveal.errors import RunError, listing
from foveal.optim.config import OptimConfig
from foveal.optim.groups import freeze
from foveal.optim.optimizers import SECOND_ORDER
from foveal.optim.schedule import Schedule
from foveal.protocols import Hook, Progress, Task
from foveal.settings import resolved

log = logging.getLogger(__name__)

# With more of the validation data gone, the rest is no fair sample to choose best/ by.
_MOST_SAMPLES_LOST = 0.25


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
    """What config.json should say of the model."""
    model_files: Mapping[str, str] = field(default_factory=dict)
    """The text of any other files that its folder should hold, by name."""
    inspect: Callable[[nn.Module, Mapping[str, Tensor]], None] | None = None
    """Called on every process with each new best model, and its unsummed validation rows."""
    score_start: bool = False
    """Whether the starting weights are trained, so are evaluated at step 0 and compete."""
    frozen_prefix: str | None = None
    """Tensors whose names begin so never change, and are stored once."""
    prepare: Callable[[], object] | None = None
    """Work for the model before the first step of every start, such as computing features."""


class Stop(NamedTuple):
    reason: str
    signal_number: int | None = None


OUT_OF_TIME = Stop("the time limit", signal.SIGTERM)


class _RankStatus(NamedTuple):
    """What one process knows and all must act on together."""

    stop: Stop | None
    save: bool
    micro_batch: int
    unreadable: dict[int, str]


class Loop:
    """Building one touches no file, so a refusal leaves nothing behind."""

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
        self.hooks = Hooks(hooks, self.progress)
        self.stop: Stop | None = None
        self._signalled: Stop | None = None
        self._started = time.monotonic()
        self._check_lock = check_lock
        self._skipped: list[int] = []

        if config.activation_checkpointing:
            checkpoint_activations(job.model)
        freeze(job.model.train(config.train_mode), optim)
        self.strategy = distribute(
            job.model, config.parallel, group, optim.optimizer == SECOND_ORDER
        )
        self.stepper = Stepper(
            self.strategy, job.task, optim, job.schedule.peak, resolved(config.precision)
        )
        self.feed = MicroBatchIterator(
            job.source,
            job.stream,
            group,
            steps=job.schedule.steps,
            batch_size=resolved(config.batch_size),
            micro_batch=resolved(config.micro_batch),
            workers=resolved(config.workers),
        )
        self.oom_retry = OomRetry(self.stepper, self.feed, out, store_micro_batch)
        self.guard = Guard(config.guard, job.source)
        self.journal = JsonlWriter(out / "metrics.jsonl", group.is_main)
        self.recorder = MetricsLogger(
            self.journal, self.guard, self.feed, partial(self.hooks.tell, "on_log")
        )
        self.selection = BestModelTracker(job.task, config.patience)
        self.checkpoints = CheckpointManager(
            out,
            self.stepper,
            job.model_config,
            job.model_files,
            job.frozen_prefix,
            config.keep_checkpoints,
            check_lock,
        )
        self._parts: dict[str, Stateful] = {
            "guard": self.guard,
            "journal": self.journal,
            "seconds": self.recorder,
            "selection": self.selection,
        }
        if self.stepper.scale is not None:
            self._parts["loss_scale"] = self.stepper.scale

    @property
    def is_finished(self) -> bool:
        return self.progress.step >= self.progress.steps or self.selection.is_out_of_patience

    def restore(self, extend: bool) -> None:
        """Take up the run at its newest whole checkpoint, if it has one."""
        self.progress.step = self.checkpoints.restore(self._parts)
        self.stepper.buffers.remember()
        if extend and self.selection.is_out_of_patience:
            self.selection.without_gain = 0

    def run(self) -> None:
        """Train until finished, or until `stop` says why not."""
        with ExitStack() as stack:
            stack.enter_context(catching_signals(self._on_signal, impatient=self.group.size == 1))
            stack.enter_context(choosing_kernels(self.config.deterministic))
            stack.enter_context(closing(self.feed))
            stack.enter_context(closing(self.journal))
            stack.callback(self.checkpoints.writer.wait)
            self._start()
            self.hooks.tell("on_start")
            stack.callback(self.hooks.tell, "on_end")

            if self.progress.step == 0 and self.job.score_start:
                self._evaluate(resolved(self.job.evaluator))
            while not (self.is_finished or self.stop):
                self._step()

            self.checkpoints.save(self.progress.step, self._parts)
            self.checkpoints.keep_as_last()
            if self.is_finished and self.selection.best_step is None:
                if self.job.evaluator is not None:
                    raise RunError("No evaluation gave finite scores. Try a lower --lr.")
                self._keep_as_best("raw" if self.stepper.average is None else "ema")

    def _start(self) -> None:
        self.journal.open()
        self.checkpoints.restore_best_folder()
        if self.is_finished:
            return
        if self.job.prepare is not None:
            started = time.perf_counter()
            self.job.prepare()
            self.recorder.seconds["model"] += time.perf_counter() - started
        self.job.task.start_step(self.progress.step, self.progress.steps)
        self.oom_retry.prepare(self.progress.step)
        if self.config.compile:
            self.strategy.forward = torch.compile(self.strategy.forward)  # type: ignore[assignment]

    def _step(self) -> None:
        started, done = time.perf_counter(), self.progress.step
        rate = self.job.schedule(done)
        self.job.task.start_step(done, self.progress.steps)
        figures = self.oom_retry.step(done, rate)
        step = self.progress.step = done + 1
        self.recorder.add(step, figures, time.perf_counter() - started)
        self.hooks.tell("on_step")

        log_due = self.is_finished or step % self.config.log_every == 0
        eval_due = self.is_finished or step % resolved(self.config.eval_every) == 0
        save_due = self.config.save_every > 0 and step % self.config.save_every == 0
        epoch_ended = int(self._epoch(step)) > int(self._epoch(done))
        # Alone, a process can stop at once; a group waits for a step when all of it confers.
        urgent = self.group.size == 1 and self._own_stop() is not None
        if not (log_due or eval_due or save_due or epoch_ended or urgent):
            return

        self.recorder.read()
        if log_due:
            self.recorder.write_training(step, self._epoch(step), rate)
        if epoch_ended:
            self.recorder.write_epoch(step, int(self._epoch(step)))
        if eval_due and self.job.evaluator is not None:
            self._evaluate(self.job.evaluator)
        clock_says_save = self._sync_ranks()
        # Weights that give nothing but bad steps must not push out the last good checkpoint.
        if (save_due or clock_says_save) and not self.guard.skips_in_a_row:
            self.checkpoints.save(step, self._parts)

    def _evaluate(self, evaluator: Evaluator) -> None:
        started, step = time.perf_counter(), self.progress.step
        if self.strategy.is_sharded:
            # Shards cannot retry in smaller pieces, so they take no more than training has proved.
            evaluator = replace(
                evaluator, batch_size=min(evaluator.batch_size, self.feed.micro_batch)
            )
        scores, line = {}, {"step": step, "epoch": self._epoch(step)}
        for name, applied in self._weights().items():
            with applied():
                scores[name] = evaluator(self.strategy)
            prefix = "val_" if name == "raw" else f"val_{name}_"
            line |= {prefix + metric: value for metric, value in scores[name].metrics.items()}
        self._check_lock()
        if self._is_comparable(evaluator, scores["raw"]):
            same = {n: s.metrics for n, s in scores.items() if s.skipped == self.selection.skipped}
            if winner := self.selection.offer(step, same):
                self._keep_as_best(winner)
                self._inspect(winner, scores[winner].rows)
        self.recorder.seconds["evaluation"] += time.perf_counter() - started
        self.recorder.write(line)

    def _is_comparable(self, evaluator: Evaluator, scores: Scores) -> bool:
        """Whether these scores and the best weights' are of the same samples.

        If a few files have gone or come back, the best weights are scored again to make them so.
        """
        selection, is_news = self.selection, scores.skipped != self._skipped
        self._skipped = scores.skipped
        if is_news and scores.unreadable:
            log.warning(f"Validation skips what cannot be read: {listing(scores.unreadable)}.")
        if selection.best_step is None:
            selection.skipped = scores.skipped
        if scores.skipped == selection.skipped:
            return True
        lost = len(scores.skipped) - selection.metrics["skipped"]
        if lost > _MOST_SAMPLES_LOST * selection.metrics["count"]:
            if is_news or self.is_finished:
                log.warning(
                    f"These scores are of {lost} fewer samples than those of best/, which stays "
                    f"at step {selection.best_step} until the files are back. last/ may be better."
                )
            return False
        with self.checkpoints.best_applied():
            best = evaluator(self.strategy)
        selection.metrics, selection.skipped = best.metrics, best.skipped
        return scores.skipped == selection.skipped

    def _weights(self) -> dict[str, Callable[[], AbstractContextManager[None]]]:
        """The weights that compete for best/, and how to put each into the model."""
        average = self.stepper.average
        return (
            {"raw": nullcontext}
            if average is None
            else {"raw": nullcontext, "ema": average.applied}
        )

    def _keep_as_best(self, weights: str) -> None:
        with self._weights()[weights]():
            self.checkpoints.keep_as_best()

    def _inspect(self, weights: str, rows: Mapping[str, Tensor]) -> None:
        if self.job.inspect is not None:
            with self._weights()[weights](), evaluating(self.strategy.model):
                self.job.inspect(self.strategy.model, rows)
                self.strategy.release()

    def _sync_ranks(self) -> bool:
        """Compare notes with the other processes. Returns whether it is time to save."""
        self._check_lock()
        self.checkpoints.writer.check()
        save = 0 < 60 * self.config.save_minutes <= time.monotonic() - self.checkpoints.saved_at
        unreadable, self.feed.unreadable = self.feed.unreadable, {}
        everyone = self.group.gather(
            _RankStatus(self._own_stop(), save, self.feed.micro_batch, unreadable)
        )
        for notes in everyone:
            self.guard.note_unreadable(notes.unreadable)
            self.stop = self.stop or notes.stop
        self.oom_retry.agree(min(notes.micro_batch for notes in everyone))
        return everyone[0].save

    def _own_stop(self) -> Stop | None:
        if self._signalled:
            return self._signalled
        if 0 < 60 * self.config.time_limit <= time.monotonic() - self._started:
            return OUT_OF_TIME
        return Stop("a hook") if self.progress.stop_requested else None

    def _on_signal(self, number: int) -> None:
        self._signalled = self._signalled or Stop(signal.Signals(number).name, number)

    def _epoch(self, step: int) -> float:
        return step * self.feed.batch_size / len(self.job.source)
