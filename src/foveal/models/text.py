"""Any Transformers text encoder, and its tokenizer."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from tokenizers import Tokenizer, models, normalizers, pre_tokenizers
from torch import Tensor

from foveal.errors import InputError, first_line
from foveal.models.transformers_parts import (
    fetch_config,
    fetching,
    instantiate,
    locate,
    parse_config,
)

BERT = "google-bert/bert-base-uncased"
WORDS = "words"
"""Names a tiny untrained BERT, whose vocabulary is the words of the training sentences."""

_PAD, _UNKNOWN, _MOST_WORDS = "[PAD]", "[UNK]", 30_000
_VOCABULARIES = (
    *("tokenizer.json", "vocab.txt", "vocab.json"),
    *("spiece.model", "sentencepiece.bpe.model", "spm.model", "tokenizer.model"),
)
_TOKENIZER_FILES = (
    *_VOCABULARIES,
    *("merges.txt", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
)


def text_config(name: str) -> dict[str, Any]:
    """Fetches a text encoder's config. BERT's is Transformers' default, so needs no network."""
    if name in (BERT, BERT.partition("/")[2]):
        return {"model_type": "bert"}
    config = fetch_config(name)
    if "text_config" in config:  # The text half of a model such as CLIP.
        return {"model_type": f"{config['model_type']}_text_model", **config["text_config"]}
    return config


def build_text_encoder(source: str | Mapping[str, Any]) -> Any:
    config = parse_config(text_config(source) if isinstance(source, str) else source)
    return instantiate(_encoder_class(config), config)


def pretrained_text_tensors(name: str, encoder: Any) -> dict[str, Tensor]:
    return dict(instantiate(type(encoder), encoder.config, name).state_dict())


def fetch_tokenizer(name: str, length: int) -> Tokenizer:
    """Fetches a tokenizer that pads or truncates to `length`, keeping the end token."""
    with fetching(name) as library:
        folder = locate(name, _VOCABULARIES, _TOKENIZER_FILES)
        wrapper = library.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    tokenizer: Tokenizer | None = getattr(wrapper, "backend_tokenizer", None)
    # Without its files, Transformers makes one that knows nothing but its special tokens.
    if tokenizer is None or tokenizer.get_vocab_size() <= len(wrapper.all_special_ids):
        raise InputError(f"'{name}' has no tokenizer that can be stored as tokenizer.json.")
    padding = wrapper.pad_token or wrapper.eos_token
    tokenizer.enable_padding(pad_id=tokenizer.token_to_id(padding), pad_token=padding)
    return with_length(tokenizer, length)


def word_encoder(sentences: Iterable[str], length: int) -> tuple[dict[str, Any], Tokenizer]:
    """The config and the tokenizer of WORDS."""
    lower, split = normalizers.Lowercase(), pre_tokenizers.Whitespace()
    counts = Counter(
        word for text in sentences for word, _ in split.pre_tokenize_str(lower.normalize_str(text))
    )
    words = [_PAD, _UNKNOWN, *sorted(word for word, _ in counts.most_common(_MOST_WORDS))]
    tokenizer = Tokenizer(models.WordLevel({word: n for n, word in enumerate(words)}, _UNKNOWN))
    tokenizer.normalizer, tokenizer.pre_tokenizer = lower, split
    tokenizer.enable_padding(pad_id=0, pad_token=_PAD)
    config = {
        "model_type": "bert",
        "vocab_size": len(words),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "hidden_dropout_prob": 0.0,
        "attention_probs_dropout_prob": 0.0,
    }
    return config, with_length(tokenizer, length)


def parse_tokenizer(text: str, origin: object) -> Tokenizer:
    try:
        return Tokenizer.from_str(text)
    except Exception as error:  # The library raises nothing narrower.
        raise InputError(f"{origin} is damaged: {first_line(error)}") from error


def with_length(tokenizer: Tokenizer, length: int) -> Tokenizer:
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(**(tokenizer.padding or {}) | {"length": length})
    return tokenizer


def _encoder_class(config: Any) -> Any:
    from transformers import MODEL_FOR_TEXT_ENCODING_MAPPING, MODEL_MAPPING

    known: list[Any] = [
        m for m in (MODEL_FOR_TEXT_ENCODING_MAPPING, MODEL_MAPPING) if type(config) in m
    ]
    if not known or known[0][type(config)].main_input_name != "input_ids":
        raise InputError(f"A model of type '{config.model_type}' does not encode text.")
    return known[0][type(config)]
