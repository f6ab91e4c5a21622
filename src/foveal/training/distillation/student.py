"""The recipe with which `foveal distill` trains a student, made from its teacher's run."""

import logging
from pathlib import Path

from foveal.config.fields import Fields, overlay
from foveal.config.recipe_files import read_recipe
from foveal.config.run_folder import RECIPE, RunFolder
from foveal.data.config import DataConfig, Preprocessing
from foveal.data.loading.image_dataset import LARGEST_SMALL_IMAGE
from foveal.errors import InputError
from foveal.model_folder import find_model_folder
from foveal.models.config import ModelConfig
from foveal.registry import stored_spec
from foveal.settings import Settings
from foveal.spec import TaskSpec

log = logging.getLogger(__name__)

_DEFAULTS = {"model": "resnet18", "budget": 10.0}
_SPLIT = ("data", "val_data", "val_share", "val_by_group", "folds", "fold", "exclude")
_STRIDE = 32


def student_fields(teacher: Path, given: Fields) -> Fields:
    """The given fields, over the teacher's task, data and image size."""
    folder = find_model_folder(teacher)
    if folder is None or (config := ModelConfig.read(folder)) is None:
        state = "holds no trained model" if teacher.exists() else "does not exist"
        raise InputError(f"{teacher} {state}. Give a run folder or a model folder.")
    spec = stored_spec(config.task, teacher, given.get("task"))
    if "distill" not in spec.uses:
        raise InputError(f"{teacher} is a model for {spec.title}, which cannot be distilled.")
    run = next((path for path in (teacher, teacher.parent) if RunFolder(path).holds_run), None)
    stored = read_recipe(run / RECIPE) if run else {}
    fields = _DEFAULTS | {"task": spec.name} | _images(config.preprocessing)
    fields |= _section(spec, spec.predict_config, stored)
    if "data" not in given:
        if "data" not in stored:
            raise InputError(f"{teacher} is not a run with data of its own. Give --data.")
        fields |= {k: v for k, v in stored.items() if k in (*_SPLIT, *DataConfig.model_fields)}
        fields |= _section(spec, spec.data_config, stored)
    if spec.teaches_labelled or "distill.unlabelled" in given:
        fields["distill.teacher"] = str(teacher)
        fields |= {} if "distill.kind" in given else spec.student
    else:
        log.warning(
            f"In {spec.title} a teacher labels only --unlabelled images. Without any, the student "
            "learns from the labels alone."
        )
    return overlay(fields, given)


def _images(teacher: Preprocessing) -> Fields:
    """As the teacher sees them: at its own usual size, a small model may be the slower one."""
    sides = [
        side if side <= LARGEST_SMALL_IMAGE else _STRIDE * -(-side // _STRIDE)
        for side in teacher.shape
    ]
    size = sides[0] if sides[0] == sides[1] else sides
    return {"image_size": size, "fit": teacher.fit, "crop_ratio": teacher.crop_ratio}


def _section(spec: TaskSpec, config: type[Settings] | None, stored: Fields) -> Fields:
    names = (f"{spec.name}.{name}" for name in (config.model_fields if config else ()))
    return {name: stored[name] for name in names if name in stored}
