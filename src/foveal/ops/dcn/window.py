"""Where DCNv3 samples before any offset is added."""

from typing import NamedTuple


class Window(NamedTuple):
    """The kernel's geometry. All integers, so that a custom operator can take it as a list."""

    height: int
    width: int
    stride_y: int
    stride_x: int
    padding_y: int
    padding_x: int
    dilation_y: int
    dilation_x: int
    groups: int
    remove_center: int

    def point_count(self) -> int:
        return self.height * self.width - self.remove_center

    def output_size(self, height: int, width: int) -> tuple[int, int]:
        spare_y = height + 2 * self.padding_y - self.dilation_y * (self.height - 1) - 1
        spare_x = width + 2 * self.padding_x - self.dilation_x * (self.width - 1) - 1
        return spare_y // self.stride_y + 1, spare_x // self.stride_x + 1

    def points(self, offset_scale: float) -> list[tuple[float, float]]:
        """Each point's (x, y) for the first output pixel, column by column.

        The scale stretches the grid about its centre, as well as the offsets.
        """
        xs = _axis(self.width, self.dilation_x, self.padding_x, offset_scale)
        ys = _axis(self.height, self.dilation_y, self.padding_y, offset_scale)
        points = [(x, y) for x in xs for y in ys]
        if self.remove_center:
            del points[len(points) // 2]
        return points


def _axis(size: int, dilation: int, padding: int, scale: float) -> list[float]:
    centre = dilation * (size - 1) // 2
    return [centre - padding + scale * (index * dilation - centre) for index in range(size)]
