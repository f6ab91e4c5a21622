"""A detector as a teacher, and the views of unlabelled images that it is shown."""

from collections.abc import Mapping, Sequence
from typing import cast

import torch
from torch import Tensor, nn

from foveal.config.labels import DistillConfig
from foveal.data.config import AugmentConfig, Preprocessing
from foveal.data.images.decode import Pixels
from foveal.data.images.lazy import LazyImage
from foveal.inference.predictor import LoadedModel
from foveal.inference.teacher import Teacher
from foveal.tasks.detection.models.detector import Detector
from foveal.tasks.detection.views import NO_OBJECT, Framing

_MOST_OBJECTS = 100


class BoxTeacher(Teacher):
    """Answers with padded targets: the boxes that reach its threshold, in the student's pixels."""

    def __init__(
        self,
        teacher: LoadedModel,
        student: Preprocessing,
        classes: Sequence[str],
        config: DistillConfig,
    ) -> None:
        super().__init__(teacher, student, classes, config)
        labels = torch.full((len(teacher.classes),), -1.0)
        labels[self.columns] = torch.arange(len(classes)).float()
        self.labels = nn.Buffer(labels)
        """The student's class for each of the teacher's, or -1."""
        zoom = torch.tensor(student.shape) / torch.tensor(self.shape)
        self.zoom = nn.Buffer(zoom.flip(0).repeat(2))
        self.sides = nn.Buffer(torch.tensor(student.shape).flip(0).repeat(2).float())
        self.padding = nn.Buffer(torch.tensor(NO_OBJECT))

    def answer(self, output: Mapping[str, Tensor]) -> Tensor:
        detector = cast(Detector, self.model)
        with torch.autocast(self.zoom.device.type, enabled=False):
            found = detector.select(output)[:, :_MOST_OBJECTS]
        boxes = (found[..., :4] * self.zoom).clamp(min=0).minimum(self.sides)
        labels = self.labels[found[..., 4:5].long()]
        has_area = (boxes[..., 2:] > boxes[..., :2]).all(2, keepdim=True)
        counts = (found[..., 5:] >= detector.threshold) & (labels >= 0) & has_area
        return torch.cat([boxes, labels], 2).where(counts, self.padding)


def random_view(
    image: LazyImage, preprocessing: Preprocessing, augment: AugmentConfig, key: int
) -> Pixels:
    return Framing(preprocessing).augmented(image.size, augment, key).image(image)
