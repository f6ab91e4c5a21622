"""Protects a model's buffers from non-finite steps, and keeps them equal on all ranks."""

import torch
from torch import Tensor, nn

from foveal.distributed import DistContext


class BufferGuard:
    """Rolls buffers back after a skipped step, whose NaNs have reached BatchNorm's statistics.

    The last good values are kept in flat tensors, so choosing between old and new takes a few
    kernels and no device synchronisation.
    """

    def __init__(self, model: nn.Module, group: DistContext) -> None:
        stored = model.state_dict().keys()
        slots: dict[torch.dtype, list[tuple[nn.Module, str]]] = {}
        for path, buffer in model.named_buffers():
            if path in stored:
                owner, _, name = path.rpartition(".")
                slots.setdefault(buffer.dtype, []).append((model.get_submodule(owner), name))
        self._buckets = [_Bucket(members) for members in slots.values()]
        self._group = group

    def live(self) -> list[Tensor]:
        return [buffer for bucket in self._buckets for buffer in bucket.live()]

    @torch.no_grad()
    def keep_if(self, finite: Tensor) -> None:
        """Take rank 0's new values if the step was finite, and roll back otherwise."""
        for bucket in self._buckets:
            live = bucket.live()
            torch._foreach_copy_(bucket.new_views, live)
            torch.where(finite, self._group.broadcast_(bucket.new), bucket.good, out=bucket.good)
            torch._foreach_copy_(live, bucket.good_views)

    @torch.no_grad()
    def snapshot(self) -> None:
        for bucket in self._buckets:
            torch._foreach_copy_(bucket.good_views, bucket.live())

    @torch.no_grad()
    def roll_back(self) -> None:
        for bucket in self._buckets:
            torch._foreach_copy_(bucket.live(), bucket.good_views)


class _Bucket:
    """The buffers of one dtype."""

    def __init__(self, slots: list[tuple[nn.Module, str]]) -> None:
        self._slots = slots
        self.good = torch.cat([buffer.detach().flatten() for buffer in self.live()])
        self.new = torch.empty_like(self.good)
        self.good_views, self.new_views = self._views(self.good), self._views(self.new)

    def live(self) -> list[Tensor]:
        # Looked up each time, because a module may assign a new tensor to its buffer.
        return [getattr(module, name) for module, name in self._slots]

    def _views(self, flat: Tensor) -> list[Tensor]:
        live = self.live()
        parts = flat.split([buffer.numel() for buffer in live])
        return [part.view(buffer.shape) for part, buffer in zip(parts, live, strict=True)]
