"""How large and in how many views a frozen backbone sees the images."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from foveal.config.fields import Fields

PIXELS = {"cpu": 64e6, "mps": 256e6, "cuda": 512e6}
"""How many pixels the backbone may see without a budget."""
STORED_BYTES = 16
"""What a pixel takes in the token store, under the default backbone."""
LEAST_AREA = 224**2

_MOST_VIEWS = 3


class Plan(NamedTuple):
    area: float
    """Of a typical image, once it is scaled."""
    views: int


class Planner(ABC):
    """What a task has measured of its training data. No clock is read."""

    @abstractmethod
    def needed_area(self, zoom: float) -> float:
        """At which a typical image shows the small things, at `zoom` times their least size."""

    @abstractmethod
    def pixels_of(self, plan: Plan) -> float:
        """How many the backbone has to see."""

    @abstractmethod
    def size_fields(self, plan: Plan) -> Fields: ...

    @abstractmethod
    def steps(self, pixels: float) -> int:
        """The length that suits a light head on the features of so many pixels."""

    def plan(self, pixels: float, most_views: int = _MOST_VIEWS, zoom: float = 1) -> Plan:
        """Large enough to show the small things, if so many pixels allow; the rest buys views."""
        needed = max(LEAST_AREA, self.needed_area(zoom))
        affordable = pixels / self.pixels_of(Plan(needed, 1)) * needed
        area = min(needed, max(affordable, needed / 4, LEAST_AREA))
        return Plan(area, max(1, min(most_views, int(pixels / self.pixels_of(Plan(area, 1))))))
