"""What a budget needs to know of boxes."""

from foveal.tasks.detection.data.samples import DetectionSamples
from foveal.tasks.detection.defaults import BoxStatistics
from foveal.tasks.detection.stored import CROP
from foveal.training.dense.ladder import DenseLadder


class DetectionLadder(DenseLadder[DetectionSamples]):
    summary = "a light dense head on a frozen DINOv2"
    chooses = frozenset({"head", "head_width"})
    crop = CROP
    first_pixels = 4  # Objects gain so much from size and views that a small trial is wasted.

    def measure(self) -> BoxStatistics:
        return BoxStatistics.of(self.train)
