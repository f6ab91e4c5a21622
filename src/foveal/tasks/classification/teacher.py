"""A classifier as a teacher."""

from typing import Any

import torch
from torch import Tensor

from foveal.heads import main_output
from foveal.inference.teacher import Teacher


class ClassTeacher(Teacher):
    """Answers with logits, in the student's class order."""

    def answer(self, output: Any) -> Tensor:
        logits: Tensor = main_output(output)
        return logits.float().index_select(1, self.columns)


class MultiLabelTeacher(ClassTeacher):
    def divergence(self, student: Tensor, teacher: Tensor) -> Tensor:
        """Each label is a choice between two classes, of which "no" has the logit 0."""
        ours, theirs = (
            torch.stack([torch.zeros_like(logits), logits], 2).flatten(0, 1)
            for logits in (student, teacher)
        )
        return super().divergence(ours, theirs)
