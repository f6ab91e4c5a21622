"""The module that is exported, and the check that a file answers as it does."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from foveal.errors import RunError
from foveal.inference.predictor import Predictor

Feed: TypeAlias = Mapping[str, NDArray[Any]]
Run: TypeAlias = Callable[[Feed], Sequence[NDArray[Any]]]
"""An opened file: from its inputs by name to its outputs in order."""

_TOLERANCE = 1e-4


class Deployed(nn.Module):
    """Takes RGB from 0 to 1 with channels first, and then the task's other inputs."""

    # Not "mean", which torch 2.9 also takes as the name of an operator's result.
    pixel_mean: Tensor
    pixel_std: Tensor

    def __init__(self, predictor: Predictor[Any]) -> None:
        super().__init__()
        self.model, self.spec = predictor.model.module, predictor.export_spec()
        self.preprocessing, self.task = predictor.model.preprocessing, predictor.spec.name
        self.register_buffer("pixel_mean", torch.tensor(self.preprocessing.mean)[:, None, None])
        self.register_buffer("pixel_std", torch.tensor(self.preprocessing.std)[:, None, None])
        self.eval()

    def forward(self, *inputs: Tensor) -> Tensor | tuple[Tensor, ...]:
        images = (inputs[0] - self.pixel_mean) / self.pixel_std
        return self.spec.forward(self.model, images, *inputs[1:])  # type: ignore[no-any-return]

    def examples(self, count: int) -> dict[str, Tensor]:
        generator = torch.Generator().manual_seed(count)
        coarse = torch.rand(count, 3, 8, 8, generator=generator)
        smooth = nn.functional.interpolate(coarse, self.preprocessing.shape, mode="bilinear")
        image = 0.9 * smooth + 0.1 * torch.rand(smooth.shape, generator=generator)
        return {"image": image, **self.spec.extra_inputs(count)}

    def feed(self, count: int) -> Feed:
        return {name: tensor.numpy() for name, tensor in self.examples(count).items()}

    def tracing_arguments(self) -> dict[str, Any]:
        """For either exporter: example inputs whose batch is dynamic."""
        inputs = tuple(self.examples(2).values())
        shapes = ({0: torch.export.Dim.DYNAMIC},) * len(inputs)
        return {"args": inputs, "dynamic_shapes": {"inputs": shapes}}


def as_run(module: nn.Module) -> Run:
    @torch.no_grad()
    def run(feed: Feed) -> list[NDArray[Any]]:
        outputs = module(*map(torch.from_numpy, feed.values()))
        return [each.numpy() for each in ([outputs] if isinstance(outputs, Tensor) else outputs)]

    return run


def verify(module: Deployed, run: Run) -> float:
    """Runs a file on other inputs and batch sizes than it was traced with.

    Returns its largest difference from the module, and raises if that is more than rounding.
    """
    differences = []
    for feed in map(module.feed, (1, 3)):
        expected, found = as_run(module)(feed), run(feed)
        if own := module.spec.difference:
            difference, scale = own(found, expected), 1
        else:
            ours, theirs = np.concatenate(found, None), np.concatenate(expected, None)
            difference, scale = np.abs(ours - theirs).max(), max(1, np.abs(theirs).max())
        differences.append(float(difference))
        if not difference <= _TOLERANCE * scale:
            raise RunError(
                f"The export differs from the model by {differences[-1]:.2g}, so it is not kept."
            )
    return max(differences)


@contextmanager
def quietly() -> Iterator[None]:
    """The exporters and the quantiser log advice that a user of foveal cannot act on."""
    root = logging.getLogger()
    handlers = root.handlers[:]  # `logging.warning`, which onnxruntime calls, adds one.
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(logging.NOTSET)
        root.handlers = handlers
