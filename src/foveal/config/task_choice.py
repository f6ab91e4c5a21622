"""Which task a recipe is for, when it does not say."""

from pathlib import Path

from foveal.config.fields import Fields
from foveal.data.config import DataConfig
from foveal.data.layouts import has_masks
from foveal.model_folder import find_model_folder, read_config
from foveal.models.ref import segments


def implied_task(given: Fields) -> Fields:
    """A model that draws masks, or failing a model, data that holds them, means referring."""
    if "task" in given:
        return {}
    model, weights = given.get("model"), Path(str(given.get("weights", "none"))).expanduser()
    folder = find_model_folder(Path(str(model)).expanduser() if model else weights)
    if folder is not None:
        model = read_config(folder).get("architecture")
    if model is not None:
        return {"task": "referring"} if segments(str(model)) else {}
    config = DataConfig.parse({"columns": given.get("columns", {})})
    data = given.get("data")
    return {"task": "referring"} if isinstance(data, str) and has_masks(data, config) else {}
