"""Transformers' models as parts of ours. Neither a repository nor a stored config runs code."""

import inspect
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from foveal.errors import InputError, first_line, listing
from foveal.models.hub import reaching_hub

# Each can name code to fetch, or says where the config came from and not what it is.
_NOT_ARCHITECTURE = (
    *("_", "auto_map", "attn_implementation", "experts_implementation", "quantization_config"),
    *("custom_", "transformers_", "id2label", "label2id", "dtype", "torch_dtype"),
)


@contextmanager
def fetching(name: str) -> Iterator[Any]:
    """Yields the library, without its progress bars and its reports on unused heads."""
    import transformers

    logs = transformers.logging
    verbosity, had_bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with reaching_hub(f"'{name}'"):
            yield transformers
    except InputError:
        raise
    except (ValueError, ImportError, KeyError) as error:
        raise InputError(f"Transformers cannot open '{name}': {first_line(error)}") from error
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


def fetch_config(name: str) -> dict[str, Any]:
    with fetching(name) as library:
        config = library.AutoConfig.from_pretrained(locate(name), trust_remote_code=False)
    return _architecture(config.to_diff_dict())


def parse_config(stored: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**_architecture(stored))


def instantiate(kind: Any, config: Any, origin: str | None = None) -> Any:
    """The model without its pooler, with all its weights from `origin` or with fresh ones."""
    has_pooler = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
    options = {"add_pooling_layer": False} if has_pooler else {}
    if origin is None:
        return kind(config, **options)
    with fetching(origin):
        model, report = kind.from_pretrained(
            locate(origin), config=config, output_loading_info=True, dtype="float32", **options
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"'{origin}' has no weights for {listing(missing)}.")
    return model.train()


def locate(name: str) -> str:
    path = Path(name.removeprefix("hf:")).expanduser()
    return str(path) if path.is_dir() else name.removeprefix("hf:")


def _architecture(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: _architecture(value) if isinstance(value, Mapping) else value
        for key, value in config.items()
        if not str(key).startswith(_NOT_ARCHITECTURE)
    }
