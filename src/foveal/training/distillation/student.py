"""The recipe with which `foveal distill` trains a student, made from its teacher's run."""

import logging
from pathlib import Path

from foveal.config.fields import Fields, override_recipe
from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import RECIPE, RunFolder
from foveal.data.config import DataConfig, Decoding, Preprocessing
from foveal.data.loading.image_dataset import LARGEST_SMALL_IMAGE
from foveal.data.reader import absolute_name
from foveal.errors import InputError
from foveal.model_folder import find_model_folder
from foveal.models.architectures import is_users_own
from foveal.models.config import ModelConfig
from foveal.registry import stored_spec
from foveal.spec import TaskSpec

log = logging.getLogger(__name__)

_DEFAULTS = {"model": "resnet18", "budget": 10.0}
_HELD_OUT = ("val_share", "val_by_group", "folds", "fold")
_STRIDE = 32


def student_fields(teacher: Path, given: Fields, factory: str | None = None) -> Fields:
    """The given fields, over the teacher's task, data and image size.

    Args:
        factory: The teacher's architecture, if it is the user's own.
    """
    folder = find_model_folder(teacher)
    if folder is None or (config := ModelConfig.read(folder)) is None:
        state = "holds no trained model" if teacher.exists() else "does not exist"
        raise InputError(f"{teacher} {state}. Give a run folder or a model folder.")
    if "out" in given and Path(given["out"]).expanduser().resolve() == teacher.resolve():
        raise InputError(f"{given['out']} holds the teacher. Choose another --out.")
    spec = stored_spec(config.task, teacher, given.get("task"))
    if "distill" not in spec.uses:
        raise InputError(f"{teacher} is a model for {spec.title}, which cannot be distilled.")
    if factory is None and is_users_own(config.architecture):
        raise InputError(
            f"{teacher} is a model of your own, and opening a folder never runs code. If you "
            f"trust that code, name it again: --teacher-model {config.architecture}"
        )
    fields = _DEFAULTS | {"task": spec.name} | _images(config.preprocessing)
    fields |= _data(teacher, spec, given)
    if spec.teaches_labelled or "distill.unlabelled" in given:
        fields["distill.teacher"] = factory or str(teacher)
        fields |= {"distill.weights": str(teacher)} if factory else {}
        fields |= {} if "distill.kind" in given else spec.student
    else:
        log.warning(
            f"In {spec.title} a teacher labels only --unlabelled images. Without any, the student "
            "learns from the labels alone."
        )
    return override_recipe(fields, given)


def _data(teacher: Path, spec: TaskSpec, given: Fields) -> Fields:
    """How the teacher's run read and split its data, unless the student has other data."""
    run = next((path for path in (teacher, teacher.parent) if RunFolder(path).holds_run), None)
    stored = read_recipe(run / RECIPE) if run else {}
    if "data" in given and absolute_name(given["data"]) != stored.get("data"):
        return {}
    if "data" not in stored:
        raise InputError(f"{teacher} is not a run with data of its own. Give --data.")
    if any(name in given and given[name] != stored.get(name) for name in _HELD_OUT):
        log.warning(
            "This holds out other images than the teacher's run did. If the teacher has trained "
            "on them, both models' scores will be too high."
        )
    own = spec.data_config.model_fields if spec.data_config else ()
    names = {"data", "val_data", "exclude", *_HELD_OUT, *(f"{spec.name}.{name}" for name in own)}
    names |= {*DataConfig.model_fields, *Decoding.model_fields}
    return {name: value for name, value in stored.items() if name in names}


def _images(teacher: Preprocessing) -> Fields:
    """As the teacher sees them: at its own usual size, a small model may be the slower one."""
    sides = [
        side if side <= LARGEST_SMALL_IMAGE else _STRIDE * -(-side // _STRIDE)
        for side in teacher.shape
    ]
    size = sides[0] if sides[0] == sides[1] else sides
    return {"image_size": size, "fit": teacher.fit, "crop_ratio": teacher.crop_ratio}
