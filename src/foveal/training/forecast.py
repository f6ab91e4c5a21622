"""Estimates how long a run will take, from a few passes of its model."""

import time
from copy import deepcopy

import torch
from torch import nn

from foveal.config.fields import to_fields
from foveal.config.recipe import Recipe
from foveal.data.config import as_shape
from foveal.engine.loop import TrainJob
from foveal.engine.memory import is_out_of_memory
from foveal.engine.precision import autocast
from foveal.errors import counted
from foveal.heads import main_output
from foveal.settings import resolved
from foveal.training.pooled_defaults import evaluated_views

_SECONDS_TO_MEASURE = 0.2
# A backward pass has twice the arithmetic of a forward one, and the optimizer adds a little.
_FORWARDS_IN_A_STEP = 3.5
_LARGEST_COPY = 500_000_000


def forecast(
    job: TrainJob, recipe: Recipe, device: torch.device, processes: int, keeps_features: bool
) -> str | None:
    """It leaves out reading images, cosub and a teacher. The progress line soon knows better."""
    if device.type != "cpu" and sum(p.numel() for p in job.model.parameters()) > _LARGEST_COPY:
        return None
    try:
        model = job.model if device.type == "cpu" else deepcopy(job.model).to(device)
        each = _seconds_an_image(model, recipe, device)
    except (RuntimeError, MemoryError) as error:
        if is_out_of_memory(error):
            return None  # The run itself will find a micro-batch that fits.
        raise
    val = len(resolved(job.evaluator).source)
    if keeps_features:
        return _roughly(each * (len(job.source) * (recipe.views or 1) + val))
    steps, is_tuned = job.schedule.steps, recipe.probe == "none" or recipe.unfreeze
    forwards = steps * resolved(recipe.batch_size) * (_FORWARDS_IN_A_STEP if is_tuned else 1)
    forwards /= evaluated_views(to_fields(recipe))  # What was measured is evaluation.
    forwards += val * -(-steps // resolved(recipe.eval_every))
    return _roughly(each * forwards / (1 if device.type == "cpu" else processes))


@torch.no_grad()
def _seconds_an_image(model: nn.Module, recipe: Recipe, device: torch.device) -> float:
    shape, most = as_shape(resolved(recipe.image_size)), min(resolved(recipe.micro_batch), 64)

    def measure(count: int) -> float:
        images = torch.zeros(count, *shape, 3, device=device).permute(0, 3, 1, 2)
        started = time.perf_counter()
        with autocast(device, resolved(recipe.precision)):
            output = model.eval()(images if recipe.channels_last else images.contiguous())
            main_output(output).sum().item()
        return (time.perf_counter() - started) / count

    count = max(1, min(most, round(_SECONDS_TO_MEASURE / min(measure(1), measure(1)))))
    return min(measure(count), measure(count))


def _roughly(seconds: float) -> str:
    if seconds < 45:
        return "under a minute"
    units = (("day", 86400), ("hour", 3600), ("minute", 60))
    unit, length = next(pair for pair in units if seconds >= 2 * pair[1] or pair[1] == 60)
    count = round(float(f"{seconds / length:.2g}"))
    return f"about {counted(count, unit)}"
