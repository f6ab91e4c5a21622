"""Gives a run of any task the length that the rest of the budget allows."""

import math
from collections.abc import Callable
from typing import Self

from foveal.config.fields import Fields
from foveal.config.run_folder import RunFolder
from foveal.errors import InputError, counted
from foveal.training.search.measuring import StepTimer, quietly
from foveal.training.search.trials import Trials

PILOT = "timing"
_ENDLESS = 10**7
_PILOT_SHARE, _LONGEST_PILOT = 0.03, 30
# A forward pass in fp32 against a training step in mixed precision, for each sample.
_EVALUATION_COST = 0.7
_STUDENTS_SHARE = 0.5
"""Of a step with a teacher, which evaluation does not run."""
_EVALUATING_SHARE, _MOST_EVALUATIONS = 0.15, 10
_LARGEST_PART = 0.5
"""A trial that would leave less time than it takes gets all, as no longer one could follow."""
_FILLED, _SPARED_BY_THE_STORE = 0.95, 0.8


class TooLittleTime(InputError):
    """It is pickled between ranks, so its constructor must take the message alone."""

    @classmethod
    def by(cls, trials: Trials, more_seconds: float) -> Self:
        least = (trials.budget or 0) + 1.25 * more_seconds / 60
        return cls(
            f"A budget of {counted(trials.budget or 0, 'minute')} is too small for any run of this "
            f"data on this device. The least is about --budget {math.ceil(10 * least) / 10:g}."
        )


def timed_trial(
    trials: Trials,
    name: str,
    title: str,
    fields: Fields,
    scoring: Callable[[Fields], tuple[float, float]],
    fewest_samples: int = 1,
    most_steps: int = _ENDLESS,
) -> bool:
    """Run it for as long as there is time, and return whether that was enough to begin.

    Args:
        scoring: From a run's settings, the work of one validation, and of the review and the test
            split at the end, counted in its training samples.

    Raises:
        TooLittleTime: It was not, and nothing else has been trained.
    """

    def choose_length() -> Fields | None:
        trials.discard(PILOT)
        timer = StepTimer(min(_LONGEST_PILOT, _PILOT_SHARE * trials.seconds_left))
        with quietly():
            pilot = trials.run(PILOT, fields | {"steps": _ENDLESS, "eval_every": _ENDLESS}, [timer])
        timings = trials.dist.on_main(lambda: RunFolder(pilot.path).summary()["timings"])
        trials.discard(PILOT)
        # Beyond its steps, a probe has spent its time on features, which are now in the store.
        stored = max(0, timings["model_seconds"] - timer.training_seconds)
        start = max(0, timer.start_seconds - _SPARED_BY_THE_STORE * stored)
        # All ranks must agree, or some would refuse the budget while the others wait.
        step, batch = max(trials.dist.gather(timer.step_seconds)), pilot.settings["batch_size"]
        cost = _EVALUATION_COST * (_STUDENTS_SHARE if "distill.teacher" in pilot.settings else 1)
        validation, test = (cost * n * step / batch for n in scoring(pilot.settings))
        evaluation = 1 + validation
        left = min(trials.dist.gather(_FILLED * trials.seconds_left - start)) - test
        most = _ENDLESS if most_steps * step > _LARGEST_PART * left else most_steps
        evaluating = _EVALUATING_SHARE * min(left, most * step)
        count = max(1, min(_MOST_EVALUATIONS, int(evaluating / evaluation)))
        if every := trials.record.given.get("eval_every"):
            steps = min(most, int((left - evaluation) / (step + evaluation / every)))
        else:
            every = max(0, int(min(most, (left - count * evaluation) / step) / count))
            steps = count * every
        if steps * batch >= fewest_samples:
            return {"steps": steps, "eval_every": every}
        if trials.leader:
            return None
        raise TooLittleTime.by(trials, max(1, evaluation + 10 * step - left))

    length = trials.decide(f"the length of {name}", choose_length, on_all_ranks=True)
    if length is not None:
        trials.trial(name, f"{title}, {counted(length['steps'], 'step')}", fields | length)
    return length is not None
