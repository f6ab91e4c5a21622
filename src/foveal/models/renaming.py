"""Renames stored tensors to a model's own keys, whatever the model was wrapped in."""

import re
from collections.abc import Container, Iterator
from contextlib import suppress

from torch import Tensor, nn

from foveal.errors import InputError
from foveal.heads import head_keys
from foveal.models.stored_names import with_own_names
from foveal.models.weight_sets import announce_choice, count_prefixes, under

_PREFIXES = ("module.", "_orig_mod.", "model.")
# torch.compile, activation checkpointing and FSDP can wrap a module at any depth.
_INNER_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")
_AVERAGED = re.compile(r"(?<![a-z])(ema|swa|avg|average|momentum|shadow)", re.IGNORECASE)
_MAY_DIFFER = ("pos_embed", "num_batches_tracked")


def in_own_layout(
    model: nn.Module, stored: dict[str, Tensor], origin: str | None = None
) -> dict[str, Tensor]:
    """Removes the prefix under which the model's tensors lie, and applies its `adapt_weights`.

    If they lie under several, one set is kept. With `origin`, a notice says which.
    """
    prefix, renamed = _best_reading(model, stored)
    taken = prefix or _usual_prefix(stored)
    others = _other_sets(model, stored, taken)
    if origin is not None:
        announce_choice(origin, taken, others)
    wanted = model.state_dict()
    return {k: v for k, v in renamed.items() if k in wanted or not k.startswith(others)}


def _best_reading(model: nn.Module, stored: dict[str, Tensor]) -> tuple[str, dict[str, Tensor]]:
    """The first prefix that gives the model all it needs, or else the one that gives it most."""
    wanted, head = model.state_dict(), head_keys(model)
    needed = [key for key in wanted if key not in head and not key.endswith(_MAY_DIFFER)]
    readings = {}
    for prefix, found in _readings(model, stored):
        if all(key in found and found[key].shape == wanted[key].shape for key in needed):
            return prefix, found
        readings[prefix] = found
    return max(readings.items(), key=lambda item: len(item[1].keys() & wanted.keys()))


def _readings(
    model: nn.Module, stored: dict[str, Tensor]
) -> Iterator[tuple[str, dict[str, Tensor]]]:
    """Yields the tensors as they are, then those under each prefix that has enough of them."""
    wanted, adapt = model.state_dict(), getattr(model, "adapt_weights", dict)
    whole = _unwrapped(stored, wanted)
    yield "", adapt(with_own_names(model, dict(whole)))
    # A wrapped backbone's head lies beside it.
    head = {key: whole[key] for key in head_keys(model) if key in whole}
    # A stored classifier may be only a part of the model, as it is of a CGFormer's backbone.
    common = [prefix for prefix, n in count_prefixes(stored).items() if 4 * n >= len(wanted)]
    for prefix in sorted(common, key=_preference):
        with suppress(InputError):  # The model refuses this part.
            inside = head | _unwrapped(under(stored, prefix), wanted)
            yield prefix, adapt(with_own_names(model, inside))


def _preference(prefix: str) -> tuple[bool, bool]:
    """Raw weights come before averaged ones, but a teacher first: it is what DINO publishes."""
    return "teacher" not in prefix, bool(_AVERAGED.search(prefix))


def _unwrapped(stored: dict[str, Tensor], wanted: Container[str]) -> dict[str, Tensor]:
    def strip(key: str) -> str:
        while key not in wanted and key.startswith(_PREFIXES):
            key = key.partition(".")[2]
        return key if key in wanted else _INNER_WRAPPERS.sub("", key)

    return {strip(key): tensor for key, tensor in stored.items()}


def _other_sets(model: nn.Module, stored: dict[str, Tensor], taken: str) -> tuple[str, ...]:
    """The prefixes under which the names of the set that was taken come again."""
    own, wanted = under(stored, taken), model.state_dict()
    spare = {key: tensor for key, tensor in stored.items() if key not in wanted}
    least = min(len(own), len([*model.parameters()])) // 2 + 1
    return tuple(
        prefix
        for prefix, count in count_prefixes(spare).items()
        if count >= least
        and prefix != taken
        and len(own.keys() & under(spare, prefix).keys()) >= least
    )


def _usual_prefix(stored: dict[str, Tensor]) -> str:
    """The wrappers that are removed from any key, as the first key to have some has them."""
    pattern = f"({'|'.join(map(re.escape, _PREFIXES))})+"
    return next((found[0] for key in stored if (found := re.match(pattern, key))), "")
