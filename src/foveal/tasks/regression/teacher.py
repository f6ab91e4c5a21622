"""A regressor as a teacher."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from foveal.config.labels import DistillConfig
from foveal.data.config import Preprocessing
from foveal.heads import main_output
from foveal.inference.predictor import LoadedModel
from foveal.inference.teacher import Teacher
from foveal.tasks.regression.scaling import Scaling


class NumberTeacher(Teacher):
    """Answers with its predictions, in the student's standardised units."""

    def __init__(
        self,
        teacher: LoadedModel,
        student: Preprocessing,
        names: Sequence[str],
        config: DistillConfig,
        scaling: Scaling,
    ) -> None:
        super().__init__(teacher, student, names, config)
        own, columns = Scaling.stored(teacher.task_args, len(teacher.classes)), self.columns.numpy()
        factor = np.take(own.scale, columns) / scaling.scale
        self.factor = nn.Buffer(torch.from_numpy(factor).float())
        self.shift = nn.Buffer(torch.from_numpy(scaling.standardize(np.take(own.center, columns))))
        self.limits = nn.Buffer(torch.from_numpy(scaling.standardize(own.limits[:, columns])))

    def answer(self, output: Any) -> Tensor:
        numbers: Tensor = main_output(output).float().index_select(1, self.columns)
        return (numbers * self.factor + self.shift).clamp(*self.limits)
