"""The plan that is shown before a run starts."""

import logging
import textwrap
from collections.abc import Mapping
from typing import Any

from torch import nn

from foveal.errors import counted
from foveal.reporting.console import console
from foveal.reporting.text import number

log = logging.getLogger(__name__)

# "" stands for every other topic, or field.
_TOPICS = ("task", "data", "classes", "objects", "images", "model", "", "run", "time", "chosen")
_FIELDS = ("image_size", "weights", "epochs", "lr", "optimizer", "loss", "", "micro_batch")
# Choices that another line gives, or that follow from the model and are seldom changed.
_LEFT_TO_THE_RECIPE = {
    *("task", "data", "model", "steps", "batch_size", "device", "precision", "val_share"),
    *("mean", "std", "interpolation", "crop_ratio", "channels_last", "calibrate", "eval_every"),
}


def describe_model(name: str, model: nn.Module) -> str:
    return f"{name}, {counted(sum(each.numel() for each in model.parameters()), 'parameter')}"


def describe_run(steps: int, batch_size: int, device: str, processes: int, precision: str) -> str:
    if device == "cpu":
        where = "the CPU" + f" with {processes} processes" * (processes > 1)
    else:
        where = "the GPU" if processes == 1 else f"{processes} GPUs"
    return f"{counted(steps, 'step')}, batch size {batch_size:,}, on {where} in {precision}"


def show_plan(facts: Mapping[str, str], chosen: Mapping[str, Any]) -> None:
    names = sorted(chosen.keys() - _LEFT_TO_THE_RECIPE, key=lambda n: (_place(n, _FIELDS), n))
    topics = {**facts, "chosen": " ".join(f"{name}={number(chosen[name])}" for name in names)}
    for topic in sorted(topics, key=lambda topic: _place(topic, _TOPICS)):
        show_topic(topic, topics[topic])


def show_topic(topic: str, text: str) -> None:
    """Show the topic in the margin, and wrap the text beside it."""
    width = max(40, console.width - 8)
    wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
    for index, line in enumerate(line for part in text.split("\n") for line in wrapper.wrap(part)):
        log.info(f"{'' if index else topic:8}{line}")


def _place(name: str, order: tuple[str, ...]) -> int:
    return order.index(name if name in order else "")
