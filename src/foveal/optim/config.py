"""How weights are updated."""

from typing import Literal, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from foveal.settings import PositiveShare, Settings, ShareBelowOne

# What CGFormer's backbone has from Swin, without the layers that hear the words.
SWIN_PARTS = tuple(
    f"backbone.{name}"
    for name in ("patch_embed", "layers.*.blocks", "layers.*.downsample", "norm?")
)


class ScheduleConfig(Settings):
    """The rate as a function of the step: a linear warm-up, then a decay."""

    shape: Literal["cosine", "polynomial", "linear", "step", "constant"] = "cosine"
    """The decay."""

    warmup_epochs: NonNegativeFloat | None = None
    """The length of the warm-up, in epochs."""

    warmup_steps: NonNegativeInt | None = None
    """The length of the warm-up, in steps."""

    warmup_lr: NonNegativeFloat = 0.0
    """The rate at which the warm-up starts."""

    floor: NonNegativeFloat = 0.0
    """The rate at which the decay ends."""

    from_start: bool = False
    """Time the decay from step 0, as timm does, and not from the end of the warm-up."""

    power: PositiveFloat = 0.9
    """The exponent of a polynomial decay."""

    step_epochs: PositiveFloat = 30
    """The epochs between the drops of a step decay."""

    step_factor: PositiveShare = 0.1
    """What each drop multiplies the rate by."""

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
    """An exponential moving average of the weights, which competes with them for best/."""

    decay: ShareBelowOne = 0.0
    """The share of the average that each step keeps; 0 for no average."""

    warmup: bool = True
    """Begin with a lower decay, so that the initial weights are soon forgotten."""

    on_cpu: bool = False
    """Hold the average in host memory, at the price of a transfer in every step."""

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
    """The batch that lr is meant for: the peak is lr x batch_size / lr_batch. 0 for just lr."""

    weight_decay: NonNegativeFloat = 0.05
    """Applied to matrices and kernels, not to biases, norms or position tables."""

    decay_all: bool = False
    """Apply weight decay to those too."""

    no_decay: tuple[str, ...] = ()
    """Patterns of further parameters to spare from weight decay."""

    betas: tuple[ShareBelowOne, ...] | None = None
    """The optimizer's own if open."""

    eps: PositiveFloat | None = None
    """The optimizer's own if open."""

    momentum: ShareBelowOne | None = None
    """0.9 if open, where the optimizer has one."""

    nesterov: bool = False
    """Nesterov's momentum."""

    amsgrad: bool = False
    """The AMSGrad form of Adam and AdamW."""

    layer_decay: PositiveShare = 1.0
    """Each layer's rate is this share of the next one's."""

    lr_multipliers: dict[str, PositiveFloat] = {}  # noqa: RUF012
    """A factor on the rate for each pattern. The factors of all matching patterns apply."""

    offset_multiplier: PositiveFloat = 1.0
    """A factor on the rate of InternImage's offset layers and centre gates."""

    backbone_multiplier: PositiveFloat = 1.0
    """A factor on the rate of CGFormer's backbone, but not of the layers that hear the words."""
    text_multiplier: PositiveFloat = 1.0
    """A factor on the rate of CGFormer's text encoder."""
    freeze: tuple[str, ...] = ()
    """Patterns of parameters not to train."""

    train_only: tuple[str, ...] = ()
    """Patterns of the only parameters to train."""

    attention_only: bool = False
    """Train only the attention layers, the position table and the head."""

    clip: NonNegativeFloat = 0.0
    """The largest norm of a step's whole gradient; 0 for no clipping."""

    schedule: ScheduleConfig = ScheduleConfig()
    ema: EmaConfig = EmaConfig()

    @model_validator(mode="after")
    def _check_decay(self) -> Self:
        if not self.weight_decay:
            self.refuse_unused("without weight decay", "decay_all", "no_decay")
        return self
