"""The engine's settings: length, batch size, device, logging, saving and parallelism."""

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
    """Training on several processes."""

    strategy: Literal["ddp", "fsdp"] = "ddp"
    """ddp gives each process the whole model; fsdp shards it, for models that don't fit."""

    exchange: Precision = "fp32"
    """The precision of the gradient all-reduce."""

    sync_batchnorm: bool = False
    """Use SyncBatchNorm, which computes its statistics over all processes. Needs CUDA."""

    unused_parameters: bool = False
    """DDP's find_unused_parameters, for a model whose used parameters vary between steps."""

    timeout: PositiveFloat = 600
    """Seconds to wait for a process that does not respond."""

    @model_validator(mode="after")
    def _check_strategy(self) -> Self:
        if self.strategy == "fsdp":
            self.refuse_unused("with fsdp", "unused_parameters")
        return self


class GuardConfig(Settings):
    """Handling of non-finite steps and unreadable samples."""

    non_finite: Literal["skip", "stop"] = "skip"
    """Skip a step whose loss or gradient is not finite, or fail the run."""

    max_skips: PositiveInt = 20
    """This many skipped steps in a row fail the run."""

    max_unreadable: Share = 0.05
    """The run fails if more than this fraction of the training samples is unreadable."""

    @model_validator(mode="after")
    def _check_policy(self) -> Self:
        if self.non_finite == "stop":
            self.refuse_unused("when the first bad step stops the run", "max_skips")
        return self


class EngineConfig(Settings):
    """The settings of the training loop."""

    epochs: PositiveFloat | None = None
    """The number of passes over the training data."""

    steps: PositiveInt | None = None
    """The length of the run in optimizer steps."""

    batch_size: PositiveInt | None = None
    """The samples in one optimizer step, over all devices."""

    micro_batch: PositiveInt | None = None
    """The samples in one forward pass; gradients accumulate. Halved when out of memory."""

    seed: NonNegativeInt = 0
    """The random seed. It sets the initial weights, the data order and every other random draw."""

    device: str | None = None
    """cpu, cuda, cuda:N or mps. Default: a GPU if there is one."""

    precision: Precision | None = None
    """The precision of training. Validation runs in fp32."""

    workers: NonNegativeInt | None = None
    """The processes that load images, for each device."""

    compile: bool = False
    """Use torch.compile."""

    activation_checkpointing: bool = False
    """Save memory by recomputing each block's activations in the backward pass."""

    deterministic: bool = False
    """Use only deterministic kernels. On the CPU the default ones already are."""

    train_mode: bool = True
    """If off, train in eval mode: no dropout, and BatchNorm's statistics stay fixed."""

    patience: NonNegativeInt = 0
    """Stop early after N evaluations without improvement. 0 disables early stopping."""

    log_every: PositiveInt = 10
    """Steps between log lines."""

    eval_every: PositiveInt | None = None
    """Steps between evaluations. Default: one epoch."""

    save_every: NonNegativeInt = 0
    """Steps between checkpoints; 0 to save by time only."""

    save_minutes: NonNegativeFloat = 10
    """Minutes between checkpoints; 0 to save by steps only."""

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
