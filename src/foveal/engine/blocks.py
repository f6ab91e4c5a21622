"""A model's repeated blocks: the unit of sharding and of activation checkpointing."""

from contextlib import nullcontext
from functools import partial

from torch import nn
from torch.utils.checkpoint import checkpoint

from foveal.errors import InputError

_CONTAINERS = (nn.Sequential, nn.ModuleList)


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """Return the innermost members of a Sequential or ModuleList that have several layers."""
    blocks: list[nn.Module] = []
    for child in module.children():
        inner = find_blocks(child)
        if inner:
            blocks += inner
        elif isinstance(module, _CONTAINERS) and _is_composite(child):
            blocks.append(child)
    return list(dict.fromkeys(blocks))


def checkpoint_activations(model: nn.Module) -> None:
    blocks = find_blocks(model)
    if not blocks:
        raise InputError(
            "activation_checkpointing found no blocks in the model. It looks for modules with "
            "layers of their own inside an nn.Sequential or nn.ModuleList."
        )
    for block in blocks:
        # Replace the method, because a wrapper module would change the state dict's keys.
        block.forward = partial(
            checkpoint,
            partial(type(block).forward, block),
            use_reentrant=False,
            context_fn=lambda block=block: (nullcontext(), _ScratchBuffers(block)),
        )


def _is_composite(module: nn.Module) -> bool:
    if isinstance(module, nn.ModuleList | nn.ModuleDict):
        return False
    return sum(any(True for _ in child.parameters()) for child in module.children()) > 1


class _ScratchBuffers:
    """Swaps in copies of the buffers, so that recomputation does not update BatchNorm twice."""

    def __init__(self, block: nn.Module) -> None:
        self._real = [
            (module, name, buffer)
            for module in block.modules()
            for name, buffer in module.named_buffers(recurse=False)
        ]

    def __enter__(self) -> None:
        for module, name, buffer in self._real:
            setattr(module, name, buffer.clone())

    def __exit__(self, *_: object) -> None:
        for module, name, buffer in self._real:
            setattr(module, name, buffer)
