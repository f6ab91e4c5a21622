"""Records in a model's card which downloads and which Transformers it was made with."""

from collections.abc import Iterable
from importlib.metadata import version

from torch import nn

from foveal.models.config import ModelConfig
from foveal.models.hub import revisions


def with_origin(
    card: ModelConfig, model: nn.Module, earlier: ModelConfig | None, sources: Iterable[str | None]
) -> ModelConfig:
    """Adds the commits of the `sources` that are on the hub to those of the `earlier` card."""
    locations = [name.removeprefix("hf:") for name in sources if name and name.startswith("hf:")]
    commits = (earlier.revisions if earlier else {}) | revisions(locations)
    uses_transformers = any(hasattr(module, "stored_names") for module in model.modules())
    used = version("transformers") if uses_transformers else None
    return card.model_copy(update={"revisions": commits, "transformers_version": used})
