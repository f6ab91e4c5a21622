"""Where a CGFormer's tokenizer, text encoder and backbone come from."""

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from tokenizers import Tokenizer

from foveal.errors import InputError
from foveal.files import read_text
from foveal.model_folder import TOKENIZER
from foveal.models.cgformer.model import CGFormer
from foveal.models.text import (
    BERT,
    WORDS,
    fetch_tokenizer,
    parse_tokenizer,
    pretrained_text_tensors,
    text_config,
    with_length,
    word_encoder,
)
from foveal.models.variants import VARIANTS
from foveal.models.weight_files import WeightFile, find_weights, read_tensors
from foveal.models.weights import create_pretrained_timm, load_weights


class Text(NamedTuple):
    config: dict[str, Any]
    tokenizer: Tokenizer


def find_text(
    variant: str,
    args: Mapping[str, Any],
    file: WeightFile | None,
    length: int,
    sentences: Iterable[str] = (),
) -> Text:
    """Reads the text encoder's config and tokenizer from a model folder, or fetches them."""
    if file is not None and file.card is not None and "text_encoder" in file.card.model_args:
        path = file.path.with_name(TOKENIZER)
        config = file.card.model_args["text_encoder"]
        tokenizer = with_length(parse_tokenizer(read_text(path), path), length)
    elif (name := _text_encoder(variant, args)) == WORDS:
        config, tokenizer = word_encoder(sentences, length)
    else:
        config, tokenizer = text_config(name), fetch_tokenizer(name, length)
    if length > (most := config.get("max_position_embeddings", length)):
        raise InputError(f"The text encoder takes {most} tokens at most. Lower text_length.")
    return Text(config, tokenizer)


def load_pretrained_parts(
    model: CGFormer, variant: str, args: Mapping[str, Any], backbone: WeightFile | None = None
) -> None:
    """Loads the text encoder and the backbone. The fusion layers and decoder stay untrained."""
    if (name := _text_encoder(variant, args)) != WORDS:
        model.text_encoder.load_state_dict(pretrained_text_tensors(name, model.text_encoder))
    if backbone is not None:
        origin, tensors = str(backbone.path), read_tensors(backbone.path, backbone.key)
    elif model.backbone_name != "swin":
        origin = model.backbone_name
        tensors = create_pretrained_timm(origin, {}).state_dict()
    else:
        origin = VARIANTS[variant].backbone_weights or ""
        if not origin:
            raise InputError("Name this Swin's weights with --weights.")
        tensors = read_tensors(find_weights(origin).path)
    load_weights(model.backbone, tensors, origin, "required")


def part_sources(variant: str, args: Mapping[str, Any], is_pretrained: bool) -> list[str | None]:
    """Returns the hub locations of the text encoder, and of the Swin if it is pretrained."""
    is_swin = {"backbone": "swin", **VARIANTS[variant].options, **args}["backbone"] == "swin"
    swin = VARIANTS[variant].backbone_weights if is_swin and is_pretrained else None
    text = _text_encoder(variant, args)
    return [None if text == WORDS else f"hf:{text.removeprefix('hf:')}", swin]


def _text_encoder(variant: str, args: Mapping[str, Any]) -> str:
    name = {"text_encoder": BERT, **VARIANTS[variant].options, **args}["text_encoder"]
    if not isinstance(name, str):
        raise InputError("text_encoder should be a Transformers model's name, or its folder.")
    return name
