"""One vector for each image, from any model."""

from collections.abc import Iterator
from contextlib import contextmanager
from inspect import ismethod

from torch import Tensor, nn

from foveal.heads import head_layers, main_output


def embed(model: nn.Module, images: Tensor) -> Tensor:
    """Returns the input of the model's head. A model with no head may define `embed`."""
    if not head_layers(model) and ismethod(own := getattr(model, "embed", None)):
        return own(images)  # type: ignore[no-any-return]
    with recording_embeddings(model) as passes:
        model(images)
    return passes[0]


@contextmanager
def recording_embeddings(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yields a list that gains the embeddings of each forward pass."""
    passes, seen = list[Tensor](), list[Tensor]()

    def record(_model: nn.Module, _inputs: object, output: object) -> None:
        features = seen[0] if seen else main_output(output)
        # A few heads are convolutions that come before the pooling.
        passes.append(features.flatten(2).mean(2) if features.ndim > 2 else features)
        seen.clear()

    head = next(iter(head_layers(model)), nn.Identity())
    with (
        head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])),
        model.register_forward_hook(record),
    ):
        yield passes
