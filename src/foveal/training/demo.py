"""A first try on built-in data. The usual default models are downloaded, and too slow for one."""

from collections.abc import Callable
from pathlib import Path

from foveal.config.fields import Fields, to_settings
from foveal.config.recipe import recipe_class
from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import default_folder
from foveal.data.reader import absolute_name
from foveal.spec import TaskSpec
from foveal.training.builder import default_data

# A demo's model is cut to its own image size, so another size needs the usual model too.
_MODEL_FIELDS = {"model", "model_args", "weights", "probe", "views", "image_size"}


def demo_recipe(spec: TaskSpec, given: Fields) -> Fields:
    """The task's demo, or nothing if the command chooses its own model or other data."""
    if spec.demo is None or given.keys() & _MODEL_FIELDS:
        return {}
    demo = read_recipe(spec.demo)
    return demo if given.get("data") in (None, demo.get("data")) else {}


def demo_folder(
    spec: TaskSpec, given: Fields, demo: Fields, stored_in: Callable[[str], Fields]
) -> Path:
    """Hashed without the demo's fields, so a command finds the run that it began before demos."""
    given = given | {"task": spec.name}
    to_settings(recipe_class(spec.name), given)  # A value of the wrong type may have no hash.
    data = default_data(spec, demo.get("data"))
    val_data = absolute_name(str(given["val_data"])) if "val_data" in given else None
    ours = [(name, val_data) for name in (data, default_data(spec, given.get("data")))]

    def has_our_data(run: Path) -> bool:
        stored = stored_in(str(run))
        return (stored.get("data"), stored.get("val_data")) in ours

    word = Path(data).name.rpartition(":")[2]
    return default_folder([word], given, has_our_data)
