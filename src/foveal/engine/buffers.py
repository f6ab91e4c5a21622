"""Keeps a model's buffers clean, and equal on all processes."""

import torch
from torch import Tensor, nn

from foveal.distributed import DistContext


class BufferGuard:
    """A bad forward pass spoils BatchNorm's statistics before any gradient shows it.

    So the last good values are kept, flat, which makes choosing between old and new a few
    kernels with no read back to the host.
    """

    def __init__(self, model: nn.Module, group: DistContext) -> None:
        stored = model.state_dict().keys()
        slots: dict[torch.dtype, list[tuple[nn.Module, str]]] = {}
        for path, buffer in model.named_buffers():
            if path in stored:
                owner, _, name = path.rpartition(".")
                slots.setdefault(buffer.dtype, []).append((model.get_submodule(owner), name))
        self._banks = [_Bank(members) for members in slots.values()]
        self._group = group

    def live(self) -> list[Tensor]:
        return [buffer for bank in self._banks for buffer in bank.live()]

    @torch.no_grad()
    def keep_if(self, finite: Tensor) -> None:
        """Accept the main process's new values if the step was finite, else go back."""
        for bank in self._banks:
            live = bank.live()
            torch._foreach_copy_(bank.new_views, live)
            torch.where(finite, self._group.broadcast_(bank.new), bank.good, out=bank.good)
            torch._foreach_copy_(live, bank.good_views)

    @torch.no_grad()
    def remember(self) -> None:
        for bank in self._banks:
            torch._foreach_copy_(bank.good_views, bank.live())

    @torch.no_grad()
    def go_back(self) -> None:
        for bank in self._banks:
            torch._foreach_copy_(bank.live(), bank.good_views)


class _Bank:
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
