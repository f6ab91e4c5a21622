"""What a model folder's config.json says about its weights."""

from collections.abc import Iterable
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict
from torch import nn

from foveal.data.config import Preprocessing
from foveal.errors import InputError
from foveal.model_folder import CONFIG, read_config
from foveal.models.hub import revisions
from foveal.settings import Settings


class ModelConfig(Settings):
    model_config = ConfigDict(extra="ignore")

    task: str
    architecture: str
    model_args: dict[str, Any]
    classes: tuple[str, ...]
    preprocessing: Preprocessing
    task_args: dict[str, Any] = {}  # noqa: RUF012
    probe: Literal["none", "linear", "attentive", "fused"] = "none"
    calibration: dict[str, Any] = {}  # noqa: RUF012
    """What the task has fitted to the validation data, once the run had finished."""
    unfamiliar_above: float | None = None
    """The distance from the training images' embeddings beyond which an image is unfamiliar."""
    revisions: dict[str, str] = {}  # noqa: RUF012
    """The commit of each repository on the hub that the model began from."""
    transformers_version: str | None = None
    """The version that wrote the folder, if a part of the model is Transformers'."""

    @property
    def backbone_args(self) -> dict[str, Any]:
        """The arguments that still apply under a new head."""
        return {k: v for k, v in self.model_args.items() if not k.startswith("decoder")}

    def with_origin(
        self, model: nn.Module, earlier: Self | None, sources: Iterable[str | None]
    ) -> Self:
        """Add the commits of the `sources` that are on the hub to those of the `earlier` model."""
        on_hub = [name.removeprefix("hf:") for name in sources if name and name.startswith("hf:")]
        commits = (earlier.revisions if earlier else {}) | revisions(on_hub)
        uses_transformers = any(hasattr(module, "stored_names") for module in model.modules())
        used = version("transformers") if uses_transformers else None
        return self.model_copy(update={"revisions": commits, "transformers_version": used})

    def to_config(self) -> dict[str, Any]:
        """The entries of config.json."""
        optional = ("calibration", "unfamiliar_above", "revisions", "transformers_version")
        unused = {name for name in optional if not getattr(self, name)}
        return self.model_dump(exclude=unused)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        """None for the weights of a model that was handed to a Trainer, which has no name."""
        config = read_config(folder)
        if "architecture" not in config:
            return None
        try:
            return cls.parse(config)
        except InputError as error:
            raise InputError(f"{folder / CONFIG} is damaged. {error}") from None
