"""How far an automatic batch grows beyond what suits one ordinary device."""

from foveal.inference.resources import power_of_two

_MOST_GROWTH = 32
_FEWEST_STEPS_IN_AN_EPOCH = 10
_FEWEST_STEPS = 300
# A shorter run is soon over on one large GPU anyway, and may as well keep its steps.
_FEWEST_STEPS_FOR_A_LARGE_GPU = 2000
_MOST_GROWTH_ON_ONE_GPU = 4


def batch_growth(steps_per_epoch: float, epochs: float | None, processes: int, room: int) -> int:
    """The factor by which the batch grows. It never leaves a run too few steps to learn in.

    Args:
        steps_per_epoch: Before any growth.
        epochs: None if the length is given in steps. Then each device keeps its usual share.
        room: How many times the usual batch would keep one of the devices busy.
    """
    most = min(_MOST_GROWTH, steps_per_epoch / _FEWEST_STEPS_IN_AN_EPOCH)
    if epochs is None:
        return _limited(processes, most)
    steps = epochs * steps_per_epoch
    growth = _limited(processes, min(most, steps / _FEWEST_STEPS))
    most = min(most, steps / _FEWEST_STEPS_FOR_A_LARGE_GPU) / growth
    return growth * power_of_two(min(room, _MOST_GROWTH_ON_ONE_GPU, most))


def _limited(wanted: int, most: float) -> int:
    return wanted if wanted <= most else power_of_two(most)
