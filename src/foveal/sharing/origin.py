"""Where a model's starting weights came from, and the licences that those places state."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from foveal.config.fields import Fields
from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import RECIPE
from foveal.errors import InputError
from foveal.model_folder import find_model_folder
from foveal.models.config import ModelConfig
from foveal.models.hub import reaching_hub
from foveal.models.text import WORDS
from foveal.models.variants import VARIANTS


class Source(NamedTuple):
    repository: str
    licence: str | None = None
    says: str | None = None
    """Who states the licence, or that there is none. None if nobody could be asked."""


class Origin(NamedTuple):
    sources: list[Source]
    is_complete: bool
    """False if some weights came from the user's files, or if no record says."""


def find_origin(folder: Path, config: ModelConfig) -> Origin:
    """config.json lists the hub's repositories, but for timm's, of which only a recipe tells."""
    *_, first = {}, *_recipes(folder)
    sources = [_source(name, commit) for name, commit in config.revisions.items()]
    model, weights = (str(first.get(name)) for name in ("model", "weights"))
    args = first["model_args"] if isinstance(first.get("model_args"), dict) else {}
    if weights == "pretrained" and (published := _timm_weights(model, args)):
        source = _source(published.hf_hub_id, None)
        if source.licence is None and published.license:
            source = Source(source.repository, published.license, "timm")
        sources.insert(0, source)
    text = str(args.get("text_encoder", WORDS)).removeprefix("hf:")
    is_published = bool(sources) and (weights == "pretrained" or weights.startswith("hf:"))
    return Origin(
        sources, weights == "none" or (is_published and text in (WORDS, *config.revisions))
    )


def _recipes(folder: Path) -> Iterator[Fields]:
    """That of the folder's run, then that of the run whose weights it began from, and so on."""
    seen, model = set[Path](), folder.resolve()
    with suppress(InputError, OSError):
        while model not in seen and (model.parent / RECIPE).is_file():
            if model.name not in ("best", "last"):
                return
            seen.add(model)
            yield (recipe := read_recipe(model.parent / RECIPE))
            weights = Path(str(recipe.get("weights")))
            if not weights.is_absolute():
                return
            model = find_model_folder(weights) or weights.parent


def _timm_weights(model: str, args: dict[str, Any]) -> Any:
    import timm

    if variant := VARIANTS.get(model):
        model = str({**variant.options, **args}.get("backbone"))
    with suppress(RuntimeError):  # This version of timm lacks the tag.
        published = ":" not in model and timm.get_pretrained_cfg(model)
        return published if published and published.hf_hub_id else None
    return None


def _source(repository: str, commit: str | None) -> Source:
    from huggingface_hub import HfApi, constants

    with suppress(InputError), reaching_hub(repository):
        info = HfApi().model_info(
            repository, revision=commit, timeout=constants.HF_HUB_ETAG_TIMEOUT
        )
        if info.card_data is not None:
            licence = info.card_data.get("license_name") or info.card_data.get("license")
            text = ", ".join(map(str, licence)) if isinstance(licence, list) else licence
            return Source(repository, text and str(text), "its model card")
    return Source(repository)
