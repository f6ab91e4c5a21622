"""The length, size and safety of a run."""

from typing import Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    model_validator,
)

from foveal.settings import Settings, Share

Precision = Literal["fp32", "bf16", "fp16"]


class ParallelConfig(Settings):
    """How several processes share the work."""

    strategy: Literal["ddp", "fsdp"] = "ddp"
    """ddp gives each process the whole model; fsdp shards it, for models that don't fit."""

    exchange: Precision = "fp32"
    """The precision in which gradients travel between processes."""

    sync_batchnorm: bool = False
    """Take BatchNorm's statistics over all processes. Needs CUDA."""

    unused_parameters: bool = False
    """Allow for a model that uses different parameters from one step to the next."""

    timeout: PositiveFloat = 600
    """Seconds to wait for a process that has gone silent."""

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        if self.strategy == "fsdp":
            self.refuse_unused("with fsdp", "unused_parameters")
        return self


class GuardConfig(Settings):
    """What to do when a step or a sample is bad."""

    non_finite: Literal["skip", "stop"] = "skip"
    """Skip a step whose loss or gradient is not finite, or fail the run."""

    max_skips: PositiveInt = 20
    """This many skipped steps in a row fail the run."""

    max_unreadable: Share = 0.05
    """The run fails once more than this share of the training samples has proved unreadable."""

    @model_validator(mode="after")
    def _check_policy(self) -> Self:
        if self.non_finite == "stop":
            self.refuse_unused("when the first bad step stops the run", "max_skips")
        return self


class EngineConfig(Settings):
    """The run."""

    epochs: PositiveFloat | None = None
    """The length of the run in passes over the training data."""

    steps: PositiveInt | None = None
    """The length of the run in optimizer steps."""

    batch_size: PositiveInt | None = None
    """The samples in one optimizer step, over all processes."""

    micro_batch: PositiveInt | None = None
    """The samples in one forward pass. It is halved if memory runs out."""

    seed: NonNegativeInt = 0
    """Decides the initial weights, the order of the data and every other random draw."""

    device: str | None = None
    """cpu, cuda, cuda:N or mps."""

    precision: Precision | None = None
    """The precision of training. Validation runs in fp32."""

    workers: NonNegativeInt | None = None
    """Loader processes for each training process."""

    compile: bool = False
    """Train through torch.compile."""

    activation_checkpointing: bool = False
    """Save memory by computing each block's activations again in the backward pass."""

    deterministic: bool = False
    """Use only kernels that give the same bits every time. On the CPU the usual ones do."""

    train_mode: bool = True
    """Off, the model trains in eval mode: no dropout, and BatchNorm's statistics stay fixed."""

    patience: NonNegativeInt = 0
    """Finish after this many evaluations in a row without a better score; 0 never to."""

    log_every: PositiveInt = 10
    """Steps between log lines."""

    eval_every: PositiveInt | None = None
    """Steps between evaluations; an epoch if open."""

    save_every: NonNegativeInt = 0
    """Steps between checkpoints; 0 to save by the clock alone."""

    save_minutes: NonNegativeFloat = 10
    """Minutes between checkpoints; 0 to save by steps alone."""

    keep_checkpoints: int = Field(default=2, ge=2)
    """How many checkpoints to keep."""

    time_limit: NonNegativeFloat = 0
    """Minutes of training after which to save and stop, as on SIGTERM; 0 for no limit."""

    guard: GuardConfig = GuardConfig()
    parallel: ParallelConfig = ParallelConfig()

    @model_validator(mode="after")
    def _check_length(self) -> Self:
        self.refuse_both("epochs", "steps")
        return self
