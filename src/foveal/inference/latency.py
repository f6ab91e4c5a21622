"""How long a model takes for one image, without reading or resizing it."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

from foveal.inference.predictor import Predictor

_WARMUP_PASSES, _FEWEST_PASSES, _MOST_PASSES, _SECONDS = 2, 5, 100, 1.0


def one_image_latency(predictor: Predictor[Any]) -> float:
    """The median seconds of a pass in fp32 over one image or tile, on the predictor's device."""
    spec, model, device = predictor.export_spec(), predictor.model, predictor.dist.device
    shape = (1, *model.preprocessing.shape, 3)
    pixels = torch.randint(256, shape, generator=torch.Generator(), dtype=torch.uint8).to(device)
    others = [tensor.to(device) for tensor in spec.extra_inputs(1).values()]

    @torch.no_grad()
    def work() -> None:
        outputs = spec.forward(model.module, predictor.normalize(pixels), *others)
        (outputs[0] if isinstance(outputs, tuple) else outputs).cpu()  # Waits for the device.

    return median_seconds(work)[0]


def median_seconds(*works: Callable[[], object]) -> list[float]:
    """Times each for about a second. They take turns, so that other load slows all alike."""

    def timed(work: Callable[[], object]) -> float:
        started = time.perf_counter()
        work()
        return time.perf_counter() - started

    for work in works * _WARMUP_PASSES:
        work()
    rounds, end = list[list[float]](), time.perf_counter() + _SECONDS * len(works)
    while len(rounds) < (_MOST_PASSES if time.perf_counter() < end else _FEWEST_PASSES):
        rounds.append([*map(timed, works)])
    return [*map(statistics.median, zip(*rounds, strict=True))]
