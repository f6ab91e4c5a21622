"""`foveal check`."""

from foveal.config.options import CheckOptions
from foveal.data.check import Checked, check
from foveal.data.config import DataConfig
from foveal.data.layouts import find_data, has_masks


def check_data(data: str, options: CheckOptions) -> Checked:
    config = DataConfig.parse(options.model_dump(exclude={"task"}))
    task = options.task or ("referring" if has_masks(data, config) else "classification")
    return check(find_data(data, task, config), are_labels_shared=task == "classification")
