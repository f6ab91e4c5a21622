"""A model's repeated blocks: the unit of sharding and of activation checkpointing."""

from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from torch import nn
from torch.utils.checkpoint import checkpoint

from foveal.errors import InputError

_CONTAINERS = (nn.Sequential, nn.ModuleList)


def find_blocks(module: nn.Module) -> list[nn.Module]:
    """The innermost members of a Sequential or ModuleList that have several layers."""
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
        # Replacing the method, where a wrapper module would rename the weights.
        block.forward = partial(
            checkpoint,
            partial(type(block).forward, block),
            use_reentrant=False,
            context_fn=partial(_contexts, block),
        )


def _is_composite(module: nn.Module) -> bool:
    callable_whole = not isinstance(module, nn.ModuleList | nn.ModuleDict)
    return (
        callable_whole
        and sum(any(True for _ in child.parameters()) for child in module.children()) > 1
    )


def _contexts(block: nn.Module) -> tuple[AbstractContextManager[Any], ...]:
    return nullcontext(), _ScratchBuffers(block)


class _ScratchBuffers:
    """Keeps the second pass from counting its batch in BatchNorm's statistics again."""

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
