"""Builds a trained model from a folder, or from a name and weights."""

import logging
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from torch import Tensor, nn

from foveal.config.fields import to_fields
from foveal.config.options import ModelOptions
from foveal.data.config import Preprocessing, TaskName
from foveal.errors import InputError
from foveal.heads import head_keys
from foveal.model_folder import CONFIG
from foveal.models.cgformer.parts import find_text
from foveal.models.create import load_into
from foveal.models.mae.key_maps import has_decoder
from foveal.models.probe import Probe
from foveal.models.ref import (
    ModelRef,
    count_outputs,
    is_mae,
    is_model_folder,
    segments,
    use_channels_last,
)
from foveal.models.weight_files import read_tensors
from foveal.models.weights import stored_class_count
from foveal.reporting.text import figures
from foveal.tasks.referring.config import ReferringConfig

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    module: nn.Module
    preprocessing: Preprocessing
    channels_last: bool
    classes: tuple[str, ...]
    knows_classes: bool = True
    titles: dict[str, str] = field(default_factory=dict)
    """Plain names for classes that are codes, as ImageNet's are."""
    task: TaskName = "classification"
    task_args: dict[str, Any] = field(default_factory=dict)
    tokenizer: Tokenizer | None = None

    @property
    def is_multi_label(self) -> bool:
        return bool(self.task_args.get("multi_label"))

    def title(self, label: int) -> str:
        return self.titles.get(self.classes[label], self.classes[label])

    def classes_for(self, found: tuple[str, ...]) -> tuple[str, ...]:
        """The names to match the data's classes against."""
        if self.knows_classes or set(found) <= set(self.classes) or len(found) != len(self.classes):
            return self.classes
        log.warning("The weights name no classes, so the data's are taken in alphabetical order.")
        return found


def load_model(source: str, options: ModelOptions) -> LoadedModel:
    choice = _choose(source, options).fetched()
    architecture, card = choice.architecture, choice.card
    stored = to_fields(choice.preprocessing() or Preprocessing())
    changes = {name: value for name, value in to_fields(options).items() if name in stored}
    preprocessing = Preprocessing.parse(stored | changes)
    size = preprocessing.image_size
    if choice.file is not None and card is None:
        log.info(
            f"The weights record no preprocessing, so it is: {figures(to_fields(preprocessing))}"
        )
    args = choice.stored_args() | architecture.size_options(size) | options.model_args

    masking = options.model_dump(include={"mask_ratio", "normalize_targets"}, exclude_none=True)
    if masking and not is_mae(architecture.name):
        raise InputError(f"{next(iter(masking))} has no effect on '{architecture.name}'.")
    if segments(architecture.name):
        return _open_segmenter(choice, args, preprocessing)
    if choice.file is None:
        module = architecture.build(args, pretrained=True)
    else:
        tensors = read_tensors(choice.file.path)
        module = _build_for(tensors, choice, args, size)
        load_into(module, architecture.name, tensors, choice.weights, head="required")
    if not head_keys(module) and is_mae(architecture.name):
        if card is None and has_decoder(module.state_dict()) and "normalize_targets" not in masking:
            log.warning(
                "The weights don't say what they predict, so it is taken to be plain pixels. "
                "Facebook's main weights need --normalize-targets."
            )
        task_args = (card.task_args if card else {}) | masking
        return LoadedModel(module, preprocessing, True, (), task="mae", task_args=task_args)
    if masking:
        raise InputError(f"{next(iter(masking))} has no effect on a classifier.")
    if choice.suits_channels_last:
        use_channels_last(module)

    outputs = count_outputs(module, architecture.name, size)
    titles = {} if card else architecture.pretrained_classes()
    classes = card.classes if card else tuple(titles)
    if len(classes) == outputs:
        return LoadedModel(
            module,
            preprocessing,
            choice.suits_channels_last,
            classes,
            titles=titles,
            task_args=card.task_args if card else {},
        )
    if choice.file is None:
        raise InputError(f"The pretrained '{source}' has no known classes. Train it on some first.")
    numbers = tuple(str(label) for label in range(outputs))
    return LoadedModel(
        module, preprocessing, choice.suits_channels_last, numbers, knows_classes=False
    )


def _open_segmenter(
    choice: ModelRef, args: dict[str, Any], preprocessing: Preprocessing
) -> LoadedModel:
    name, card = choice.architecture.name, choice.card
    if choice.file is None:
        raise InputError(f"Only the parts of '{name}' are pretrained. Train it on masks first.")
    if preprocessing.crop_ratio != 1:
        raise InputError("crop_ratio has no effect on masks, which cover the whole image.")
    if card and args["text_encoder"] != card.model_args["text_encoder"]:
        raise InputError(f"text_encoder has no effect, because {choice.weights} has its own.")
    config = ReferringConfig.parse(card.task_args if card else {})
    text = find_text(name, args, choice.file, config.text_length)
    module = choice.architecture.build(args | {"text_encoder": text.config})
    load_into(module, name, read_tensors(choice.file.path), choice.weights)
    use_channels_last(module)
    return LoadedModel(module, preprocessing, True, (), task="referring", tokenizer=text.tokenizer)


def _build_for(
    tensors: dict[str, Tensor], choice: ModelRef, args: dict[str, Any], size: int
) -> nn.Module:
    """The architecture, with the head or the decoder that these tensors have."""
    architecture, card = choice.architecture, choice.card
    if is_mae(architecture.name) and has_decoder(tensors):
        return architecture.build(args | {"decoder": True})
    if card and card.probe != "none":
        return Probe(
            architecture.build(args | {"num_classes": 0}), card.probe, size, len(card.classes)
        )
    args = {
        name: value
        for name, value in args.items()
        if not name.startswith("decoder") or not is_mae(architecture.name)
    }
    count = len(card.classes) if card else stored_class_count(architecture.build(args), tensors)
    if count is None and not is_mae(architecture.name):
        raise InputError(f"{choice.weights} has no classifier for '{architecture.name}'.")
    return architecture.build(args | {"num_classes": count or 0})


def _choose(source: str, options: ModelOptions) -> ModelRef:
    path = Path(source).expanduser()
    if source.startswith("hf:") and options.weights is None:
        return ModelRef.of(options.model, source)
    if is_model_folder(source) or (path / CONFIG).is_file() or path.is_file():
        if options.weights is not None:
            raise InputError(f"{source} has its own weights. With --weights, name an architecture.")
        return ModelRef.of(options.model, str(path))
    if options.weights in (None, "none") and (path.exists() or os.sep in source or "/" in source):
        state = "holds no trained model" if path.exists() else "does not exist"
        raise InputError(f"{source} {state}. Give a model folder or a run folder.")
    if options.model is not None:
        raise InputError(f"The model is named twice: '{source}' and '{options.model}'.")
    choice = ModelRef.of(source, options.weights)
    if choice.weights == "none":
        raise InputError(f"'{source}' is an untrained architecture. Give it --weights.")
    return choice
