"""The settings of the optimizer, the learning rate schedule and the EMA."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from foveal.settings import PositiveShare, Settings, ShareBelowOne

# The Swin parts of CGFormer's backbone: all but its language fusion layers.
SWIN_PARTS = tuple(
    f"backbone.{name}"
    for name in ("patch_embed", "layers.*.blocks", "layers.*.downsample", "norm?")
)


class ScheduleConfig(Settings):
    """The learning rate schedule: a linear warm-up, then a decay."""

    shape: Literal["cosine", "polynomial", "linear", "step", "constant"] = "cosine"
    """The shape of the decay."""

    warmup_epochs: NonNegativeFloat | None = None
    """The length of the warm-up, in epochs."""

    warmup_steps: NonNegativeInt | None = None
    """The length of the warm-up, in steps."""

    warmup_lr: NonNegativeFloat = 0.0
    """The learning rate at which the warm-up starts."""

    floor: NonNegativeFloat = 0.0
    """The learning rate at which the decay ends."""

    from_start: bool = False
    """Time the decay from step 0, as timm does, and not from the end of the warm-up."""

    power: PositiveFloat = 0.9
    """The exponent of a polynomial decay."""

    step_epochs: PositiveFloat = 30
    """The epochs between the drops of a step decay."""

    step_factor: PositiveShare = 0.1
    """What each drop multiplies the learning rate by."""

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        self.refuse_both("warmup_epochs", "warmup_steps")
        if 0 in (self.warmup_epochs, self.warmup_steps):
            self.refuse_unused("without a warm-up", "warmup_lr", "from_start")
        shape = f"with shape '{self.shape}'"
        if self.shape != "polynomial":
            self.refuse_unused(shape, "power")
        if self.shape != "step":
            self.refuse_unused(shape, "step_epochs", "step_factor")
        if self.shape == "constant":
            self.refuse_unused(shape, "floor", "from_start")
        return self


class EmaConfig(Settings):
    """An exponential moving average (EMA) of the weights. It becomes best/ if it scores higher."""

    decay: ShareBelowOne = 0.0
    """The EMA's decay per step, such as 0.999; 0 disables the EMA."""

    warmup: bool = True
    """Begin with a lower decay, so that the initial weights are soon forgotten."""

    on_cpu: bool = False
    """Keep the EMA in CPU memory, at the cost of a transfer in every step."""

    @model_validator(mode="after")
    def _check_decay(self) -> Self:
        if not self.decay:
            self.refuse_unused("without a decay", "warmup", "on_cpu")
        return self


class OptimConfig(Settings):
    """The optimizer. A pattern, such as 'blocks.*.attn', names parameters or their modules."""

    optimizer: str | None = None
    """adamw, adam, sgd, adahessian, or any other of timm's optimizers."""

    lr: PositiveFloat | None = None
    """The peak learning rate."""

    lr_batch: NonNegativeInt = 0
    """The batch size that lr is for: the peak is lr x batch_size / lr_batch. 0 disables scaling."""

    weight_decay: NonNegativeFloat = 0.05
    """Weight decay, on matrices and kernels but not on biases, norms or position embeddings."""

    decay_all: bool = False
    """Apply weight decay to biases, norms and position embeddings too."""

    no_decay: tuple[str, ...] = ()
    """Patterns of further parameters to exclude from weight decay."""

    betas: tuple[ShareBelowOne, ...] | None = None
    """The optimizer's betas. Default: its own."""

    eps: PositiveFloat | None = None
    """The optimizer's epsilon. Default: its own."""

    momentum: ShareBelowOne | None = None
    """The momentum, for optimizers that have one. Default: 0.9."""

    nesterov: bool = False
    """Use Nesterov momentum."""

    amsgrad: bool = False
    """Use the AMSGrad variant of Adam or AdamW."""

    layer_decay: PositiveShare = 1.0
    """Layer-wise decay: each layer's learning rate is this fraction of the next layer's."""

    lr_multipliers: dict[str, PositiveFloat] = {}  # noqa: RUF012
    """A learning rate multiplier for each pattern. Those of all matching patterns apply."""

    offset_multiplier: PositiveFloat = 1.0
    """A learning rate multiplier for InternImage's offset layers and centre gates."""

    backbone_multiplier: PositiveFloat = 1.0
    """A learning rate multiplier for the backbone, without CGFormer's language fusion layers."""
    text_multiplier: PositiveFloat = 1.0
    """A learning rate multiplier for CGFormer's text encoder."""
    freeze: tuple[str, ...] = ()
    """Patterns of parameters not to train."""

    train_only: tuple[str, ...] = ()
    """Patterns of the only parameters to train."""

    attention_only: bool = False
    """Train only the attention layers, the position embedding and the head."""

    clip: NonNegativeFloat = 0.0
    """Clip the global gradient norm to this; 0 disables clipping."""

    schedule: ScheduleConfig = ScheduleConfig()
    ema: EmaConfig = EmaConfig()

    @model_validator(mode="after")
    def _check_decay(self) -> Self:
        if not self.weight_decay:
            self.refuse_unused("without weight decay", "decay_all", "no_decay")
        return self
