"""Builds Transformers models without running code from a repository or a stored config."""

import inspect
import pickle
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from foveal.errors import InputError, first_line, listing
from foveal.files import read_json
from foveal.models.hub import WEIGHT_FILES, fetch, reaching_hub
from foveal.models.stored_names import add_stored_names

# Each can name code to fetch, or says where the config came from and not what it is.
_NOT_ARCHITECTURE = (
    *("_", "auto_map", "attn_implementation", "experts_implementation", "quantization_config"),
    *("custom_", "transformers_", "id2label", "label2id", "dtype", "torch_dtype"),
    *("trust_remote_code", "use_kernels", "kernel_config", "allow_all_kernels", "fusion_config"),
)
# Each has the library read another repository's config, which would escape the filter above.
_OTHER_REPOSITORY = ("backbone", "backbone_kwargs", "use_timm_backbone", "use_pretrained_backbone")
# A few models, such as RWKV, make these calls whatever `use_kernels` says.
_FETCHES_KERNELS = re.compile(r"\b(?:get_kernel|lazy_load_kernel)\(")


@contextmanager
def fetching(name: str) -> Iterator[Any]:
    """Yields `transformers` with its logs and bars off, and turns its errors into InputError."""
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
    except pickle.UnpicklingError as error:  # Its message advises to turn the safety off.
        raise InputError(f"'{name}' is damaged, or holds more than plain tensors.") from error
    except (ValueError, ImportError, KeyError) as error:
        raise InputError(f"Transformers cannot open '{name}': {first_line(error)}") from error
    finally:
        logs.set_verbosity(verbosity)
        if had_bars:
            logs.enable_progress_bar()


def fetch_config(name: str) -> dict[str, Any]:
    return dict(_architecture(_published_config(name).to_diff_dict()))


def fetch_labels(name: str) -> tuple[str, ...]:
    """The names of the model's classes. One that repeats, as N/A does, gets its number."""
    config = _published_config(name)
    names = [str(config.id2label.get(number, number)) for number in range(config.num_labels)]
    counts = Counter(names)
    return tuple(f"{each} {at}" if counts[each] > 1 else each for at, each in enumerate(names))


def parse_config(stored: Mapping[str, Any]) -> Any:
    from transformers import AutoConfig

    return AutoConfig.for_model(**_architecture(stored))


def is_architecture(key: str) -> bool:
    """Whether a config's entry describes the model. The others are dropped."""
    return not key.startswith(_NOT_ARCHITECTURE) and key not in _OTHER_REPOSITORY


def instantiate(kind: Any, config: Any, origin: str | None = None, **loading: Any) -> Any:
    """Builds the model without its pooler, with weights from `origin` or random ones.

    `loading` goes to `from_pretrained`.
    """
    _refuse_foreign_code(config.to_dict())
    has_pooler = "add_pooling_layer" in inspect.signature(kind.__init__).parameters
    options = {"add_pooling_layer": False} if has_pooler else {}
    build = partial(kind, config, **options)
    model = build() if origin is None else _load(kind, config, origin, options | loading)
    add_stored_names(model, build)
    return model


def locate(name: str, choices: Sequence[str], beside: Sequence[str] = ()) -> str:
    """Returns `name` if it is a folder, or else its cache folder after `fetch` of these files.

    Transformers is only ever handed folders: given a name, it asks the hub about every file.
    """
    path = Path(name.removeprefix("hf:")).expanduser()
    return str(path if path.is_dir() else fetch(name.removeprefix("hf:"), choices, beside).parent)


def _published_config(name: str) -> Any:
    with fetching(name) as library:
        folder = locate(name, ["config.json"])
        return library.AutoConfig.from_pretrained(folder, trust_remote_code=False)


def _load(kind: Any, config: Any, origin: str, options: Mapping[str, Any]) -> Any:
    with fetching(origin):
        model, report = kind.from_pretrained(
            _locate_weights(origin),
            config=config,
            output_loading_info=True,
            dtype="float32",
            # Kernels are code from the hub, and some have no backward pass.
            use_kernels=False,
            trust_remote_code=False,
            weights_only=True,
            **options,
        )
    if missing := sorted(report["missing_keys"]):
        raise InputError(f"'{origin}' has no weights for {listing(missing)}.")
    return model.train()


def _locate_weights(name: str) -> str:
    choices = [file + ending for file in WEIGHT_FILES for ending in ("", ".index.json")]
    folder = locate(name, choices)
    first = next((file for file in choices if Path(folder, file).is_file()), "")
    if first.endswith(".json"):
        for shard in sorted(set(read_json(Path(folder, first))["weight_map"].values())):
            locate(name, [shard])
    return folder


def _architecture(value: Any) -> Any:
    if isinstance(value, Mapping):
        own = {k: _architecture(item) for k, item in value.items() if is_architecture(str(k))}
        return own | {"backbone": value["backbone"]} if _is_plain_timm_backbone(value) else own
    return [_architecture(item) for item in value] if isinstance(value, list) else value


def _is_plain_timm_backbone(config: Mapping[str, Any]) -> bool:
    """Whether it names one of timm's own architectures, as DETR's does, and so no file."""
    name = config.get("backbone")
    is_plain = isinstance(name, str) and re.fullmatch(r"\w+", name) is not None
    return is_plain and config.get("model_type") == "timm_backbone"


def _refuse_foreign_code(config: Mapping[str, Any], is_part: bool = False) -> None:
    """Refuses a model that would fetch code or open files by itself, or that has such a part."""
    from transformers import CONFIG_MAPPING, MODEL_MAPPING

    name = config.get("model_type", "")
    # Their configs can name a pickle to load.
    if name in ("timm_wrapper", "timm_backbone") and not (
        is_part and _is_plain_timm_backbone(config)
    ):
        raise InputError("This model wraps one of timm's. Give --model its name in timm instead.")
    kind: Any = name in CONFIG_MAPPING and MODEL_MAPPING.get(CONFIG_MAPPING[name], None)
    module = inspect.getmodule(kind) if isinstance(kind, type) else None
    if module and _FETCHES_KERNELS.search(inspect.getsource(module)):
        raise InputError(
            f"A model of type '{name}' downloads kernels and runs them, and foveal runs no "
            "downloaded code. Choose another."
        )
    for part in config.values():
        if isinstance(part, Mapping):
            _refuse_foreign_code(part, is_part=True)
