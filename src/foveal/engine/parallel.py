"""Parallel strategies behind one interface: a single device, DDP and FSDP2."""

import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from foveal.distributed import DistContext
from foveal.engine.blocks import find_blocks
from foveal.engine.config import ParallelConfig
from foveal.engine.precision import DTYPES
from foveal.errors import InputError, listing


def distribute(
    model: nn.Module, config: ParallelConfig, group: DistContext, second_order: bool
) -> "SingleDevice":
    """Broadcast rank 0's weights, move the model to the device, and choose the strategy.

    DDP cannot keep a gradient's graph, so `second_order` training all-reduces without it.
    """
    if group.size == 1:
        return SingleDevice(model.to(group.device), group)
    for tensor in model.state_dict().values():
        tensor.copy_(group.broadcast_(tensor.to(group.device).contiguous()))
    if second_order:
        return SingleDevice(model.to(group.device), group)
    if config.sync_batchnorm:
        # torch's converter would drop the activation that timm's norm layers carry.
        from timm.layers import convert_sync_batchnorm

        model = convert_sync_batchnorm(model).train(model.training)
    if config.strategy == "fsdp":
        return FSDPStrategy(model, config, group)
    return DDPStrategy(model.to(group.device), config, group)


class SingleDevice:
    """A model without gradient synchronisation. The base class of the other strategies."""

    is_sharded = False

    def __init__(self, model: nn.Module, group: DistContext) -> None:
        self.model = model
        self.group = group
        self.forward: nn.Module = model
        """The module that training calls: the model, or its DDP or compiled wrapper."""

    def wrap(self, unused_parameters: bool) -> None:
        """Wrap the model, so that later backward passes all-reduce their gradients."""

    def micro_batch(self, is_last: bool) -> AbstractContextManager[Any]:
        """Enclose one forward and backward pass. Gradients are all-reduced after the last."""
        return nullcontext()

    def can_retry(self) -> bool:
        """Return whether this rank can redo its passes without hanging the others."""
        return True

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        """Return the norm of the full gradient, given this rank's shards of it."""
        return torch.linalg.vector_norm(torch.stack(torch._foreach_norm(list(tensors))))  # type: ignore[no-any-return]

    def reshard(self) -> None:
        """Free the parameters that a forward pass without a backward pass has all-gathered."""


class DDPStrategy(SingleDevice):
    """DistributedDataParallel: a full copy of the model on each rank."""

    def __init__(self, model: nn.Module, config: ParallelConfig, group: DistContext) -> None:
        super().__init__(model, group)
        self._config = config
        self._ddp: DistributedDataParallel | None = None
        self._all_reducing = False

    def wrap(self, unused_parameters: bool) -> None:
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

        # BufferGuard broadcasts buffers after the step, so a forward pass has no collective.
        renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
        no_buffers: dict[str, Any] = {
            "forward_sync_buffers" if renamed else "broadcast_buffers": False
        }
        self.forward = self._ddp = DistributedDataParallel(
            self.model,
            **no_buffers,
            gradient_as_bucket_view=True,
            find_unused_parameters=unused_parameters or self._config.unused_parameters,
        )
        if self._config.exchange != "fp32":
            compress = getattr(default_hooks, f"{self._config.exchange}_compress_hook")
            # Under its own name, torch refuses the bf16 hook on any build without NCCL.
            self._ddp.register_comm_hook(None, lambda state, bucket: compress(state, bucket))
        self._ddp.register_forward_hook(self._after_forward)

    @contextmanager
    def micro_batch(self, is_last: bool) -> Iterator[None]:
        with nullcontext() if is_last or self._ddp is None else self._ddp.no_sync():
            yield
        self._all_reducing = False

    def can_retry(self) -> bool:
        return not self._all_reducing and not self._config.sync_batchnorm

    def _after_forward(self, ddp: Any, *_: object) -> None:
        self._all_reducing = ddp.require_backward_grad_sync


class FSDPStrategy(SingleDevice):
    """FSDP2: a shard of every parameter on each rank.

    Gradients are reduced after every micro-batch, as keeping them unsharded would undo the saving.
    """

    is_sharded = True

    def __init__(self, model: nn.Module, config: ParallelConfig, group: DistContext) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        if scalars := [name for name, weight in model.named_parameters() if weight.ndim == 0]:
            raise InputError(f"fsdp cannot shard scalar parameters: {listing(scalars)}. Use ddp.")
        for parameter in model.parameters():
            parameter.data = parameter.data.contiguous()
        mesh = init_device_mesh(group.device.type, (group.size,))
        policy = MixedPrecisionPolicy(reduce_dtype=DTYPES[config.exchange])
        self._units = [
            fully_shard(unit, mesh=mesh, mp_policy=policy) for unit in (*find_blocks(model), model)
        ]
        super().__init__(model, group)

    def can_retry(self) -> bool:
        return False

    def norm(self, tensors: Sequence[Tensor]) -> Tensor:
        return self.group.sum_(super().norm(tensors).square()).sqrt()

    def reshard(self) -> None:
        for unit in self._units:
            unit.reshard()


def is_shard(tensor: Tensor) -> bool:
    # The module is slow to import, and no DTensor can exist until it has been imported.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def local_part(tensor: Any) -> Tensor:
    """Return this rank's shard of a tensor, sharing its memory."""
    return tensor.detach().to_local() if is_shard(tensor) else tensor  # type: ignore[no-any-return]
