"""The methods that a search tries for a pooled model, from the cheapest to the costliest."""

import logging
from functools import cached_property
from typing import Any

from foveal.config.fields import Fields
from foveal.data.loading.image_dataset import LARGEST_SMALL_IMAGE
from foveal.data.run_data import typical_side
from foveal.data.samples import Samples
from foveal.data.token_store import capacity
from foveal.engine.memory import is_out_of_memory
from foveal.errors import FovealError, first_line
from foveal.reporting.search_record import Trial
from foveal.settings import resolved
from foveal.training.pooled_defaults import BACKBONE, FEW_PHOTOS, evaluated_views, fused_epochs
from foveal.training.search.ladder import BACKBONES, Ladder, short_name
from foveal.training.search.measuring import Pilots, Speed, are_flips_safe
from foveal.training.search.timed import TooLittleTime, timed_trial
from foveal.training.splitting import MOST_IMAGES_COMPARED

log = logging.getLogger(__name__)

SIZES = (112, 168, 224, 280, 336, 448)

# Without a budget no clock is read, so that the same command always gives the same model.
_LARGEST_UNASKED = {"cpu": 168, "mps": 224, "cuda": 224}
_SMALLEST_SIDE, _MOST_SMALL_IMAGES = 16, 5000
_BYTES_PER_PIXEL = 16
# A pilot's error against the last one's. The next size takes twice the time, so without a budget
# it must be far better.
_FAR_BETTER, _CLEARLY_BETTER, _NO_WORSE = 0.8, 0.97, 1.02
_NEARLY_PERFECT = 5
_CATCH_UP_POINTS = 5
# The most of the time left that each rung may take.
_FIRST_SHARE, _SIZE_SHARE, _VIEWS_SHARE, _BACKBONE_SHARE, _LAST_SHARE = 0.8, 0.4, 0.3, 0.6, 0.85
_MOST_VIEWS, _SHORT_EPOCHS, _START_SECONDS = 8, 6, 6
_AUDIT_SECONDS = 0.006
_AT_THE_END = 10**6
_OUT_OF_REACH = Speed(1e9, 1e9, 1e9, 0)
_CROPS = {"augment.crop": "resized", "augment.min_area": 0.7}


def fused_fields(model: str, size: int) -> Fields:
    return {
        "model": model,
        "probe": "fused",
        "image_size": size,
        "crop_ratio": 1.0,
        "fit": "squash",
    }


class PooledLadder(Ladder[Samples]):
    summary = "heads on a frozen DINOv2 at the best size, and for small images a CNN from scratch"
    further = "a larger size, more views, a larger backbone and fine-tuning"

    @classmethod
    def is_worth_climbing(cls, train: Samples, device: str) -> bool:
        """Whether a pass through a backbone is likely to pay, and has room."""
        side = typical_side(train.images)
        if side <= LARGEST_SMALL_IMAGE:
            return side >= _SMALLEST_SIDE and len(train) <= _MOST_SMALL_IMAGES
        needed = 1.25 * len(train) * _BYTES_PER_PIXEL * _LARGEST_UNASKED[device] ** 2
        return len(train) < FEW_PHOTOS[device] and needed <= max(capacity(), 2**28)

    @classmethod
    def first_fields(cls, train: Samples, device: str) -> Fields:
        is_small = typical_side(train.images) <= LARGEST_SMALL_IMAGE
        return {} if is_small else fused_fields(BACKBONE, _LARGEST_UNASKED[device])

    def climb(self) -> None:
        is_small = typical_side(self.train.images) <= LARGEST_SMALL_IMAGE
        short = self._short_scratch() if is_small else None
        if short and self.trials.record.maximize and self._error(short) <= _NEARLY_PERFECT:
            self._full_scratch(short)  # If it makes no mistake, the backbone is spared.
        if not self._is_perfect:
            self._first_probe(has_fallback=short is not None)
        if self.trials.leader is None:
            fields = {"model": BACKBONE, "image_size": SIZES[0], "crop_ratio": 1.0}
            timed_trial(self.trials, "tuned", "fine-tuning", fields, self.scoring)
            return
        if short and self._may_catch_up(short):
            self._full_scratch(short)
        rungs = (self._larger_size, self._more_views, self._larger_backbone, self._use_the_rest)
        for rung in rungs if self.trials.budget else ():
            if not self._is_perfect and (self._leads_probe or rung == self._use_the_rest):
                self.attempt(rung)

    def scoring(self, settings: Fields) -> tuple[float, float]:
        # A frozen fused probe validates each of its mixes, and then the best.
        is_mixed = settings.get("probe") == "fused" and "unfreeze" not in settings
        views, ending = evaluated_views(settings), self.trials.test_size + self.reviewed
        return views * len(self.val) * (4 if is_mixed else 1), views * ending

    def _short_scratch(self) -> Trial:
        def require_time() -> bool:
            if (lacking := _START_SECONDS - self.trials.seconds_left) > 0:
                raise TooLittleTime.by(self.trials, lacking)
            return True

        if self.trials.budget:
            self.trials.decide("time for a short run", require_time)
        fields = self._scratch_fields(flips=False) | {"eval_every": _AT_THE_END}
        if len(self.train) > _MOST_SMALL_IMAGES:  # Only a budget brings so many here.
            fields["steps"] = _SHORT_EPOCHS * _MOST_SMALL_IMAGES // 256
        else:
            fields["epochs"] = _SHORT_EPOCHS
        return self.trials.trial("scratch-short", "a small CNN from scratch, briefly", fields)

    def _may_catch_up(self, short: Trial) -> bool:
        """Whether a full run may win: it can halve the short run's error, or gain a few points."""
        error, to_beat = self._error(short), self._error(self._leader)
        is_close = self.trials.record.maximize and error <= to_beat + _CATCH_UP_POINTS
        return is_close or error <= 2 * to_beat

    def _full_scratch(self, short: Trial) -> None:
        def has_time() -> bool:
            is_few = len(self.train) <= _MOST_SMALL_IMAGES
            return not self.trials.budget or (
                is_few and 6 * short.seconds < self.trials.seconds_left
            )

        if not self._is_perfect and self.trials.decide("time for a full run", has_time):
            self.trials.trial(
                "scratch", "a small CNN from scratch", self._scratch_fields(flips=True)
            )

    def _first_probe(self, has_fallback: bool) -> None:
        def choose() -> int | None:
            try:
                return self._first_size(has_fallback)
            except TooLittleTime:
                raise
            except FovealError as error:
                if not has_fallback:
                    raise
                log.warning(f"No pretrained model is tried. {first_line(error)}")
                return None

        if size := self.trials.decide("the first size", choose):
            self._probe(BACKBONE, size)

    def _first_size(self, has_fallback: bool) -> int | None:
        sizes = [size for size in SIZES if size <= _LARGEST_UNASKED[self.trials.dist.device.type]]
        if not self.trials.budget:
            return self._best_size(BACKBONE, sizes, _FAR_BETTER)
        if sizes := [size for size in sizes if self._fits(BACKBONE, size, _FIRST_SHARE)]:
            return self._best_size(BACKBONE, sizes, _CLEARLY_BETTER)
        if has_fallback or len(self.train) > _MOST_SMALL_IMAGES:
            return None
        needed = self._seconds(BACKBONE, SIZES[0]) / _FIRST_SHARE
        raise TooLittleTime.by(self.trials, needed - self.trials.seconds_left)

    def _larger_size(self) -> None:
        model, size = self._leading_probe

        def choose() -> int:
            best = size
            for larger in (each for each in SIZES if each > size):
                if not self._fits(model, larger, _SIZE_SHARE):
                    break
                if self._best_size(model, [best, larger], _NO_WORSE) == best:
                    break
                best = larger
            return best

        if (larger := self.trials.decide("a larger size", choose)) != size:
            self._probe(model, larger)

    def _more_views(self, share: float = _VIEWS_SHARE) -> None:
        (model, size), stored = self._leading_probe, self._leader.fields.get("views", 1)

        def choose() -> int:
            counts = range(stored + 1, _MOST_VIEWS + 1)
            return max((n for n in counts if self._fits(model, size, share, n, stored)), default=0)

        if views := self.trials.decide(f"the views in {share:.0%} of the time", choose):
            self._probe(model, size, views)

    def _larger_backbone(self) -> None:
        for larger in BACKBONES[1:]:
            (model, size), name = self._leading_probe, f"the size for {larger}"
            own = self.trials.decide(name, lambda: self._size_for(larger, model, size))  # noqa: B023
            if not own or self._probe(larger, own) is not self._leader:
                return

    def _size_for(self, larger: str, model: str, size: int) -> int | None:
        """The size at which a larger backbone has time, if a pilot says that it would be better."""
        # Each has some three times the arithmetic of the last, which may spare a download.
        sizes = [s for s in SIZES if s <= size and self._fits(model, s, _BACKBONE_SHARE / 2.5)]
        try:
            own = next((s for s in reversed(sizes) if self._fits(larger, s, _BACKBONE_SHARE)), None)
        except FovealError as error:
            log.warning(f"{larger} is not tried. {first_line(error)}")
            return None
        is_better = own and self._pilot(larger, own) < _CLEARLY_BETTER * self._pilot(model, size)
        return own if is_better else None

    def _use_the_rest(self) -> None:
        trials, samples = self.trials, len(self.train)
        if not self._leads_probe:
            fields = self._scratch_fields(flips=True)
            timed_trial(
                trials, "scratch-long", "a small CNN from scratch", fields, self.scoring, samples
            )
            return
        model, size = self._leading_probe

        def has_time() -> bool:
            speed = self._speed(model, size)  # A backward pass costs two forward ones.
            epoch = 3.5 * speed.train_pass * samples / trials.dist.size
            scoring = speed.val_pass * (len(self.val) + trials.test_size)
            return trials.seconds_left > 1.5 * epoch + scoring + 3 * _START_SECONDS

        if not trials.decide("time for tuning", has_time):
            self._more_views(_LAST_SHARE)
            return
        weights = (trials.path_of(self._leader.name) / "best").resolve()
        fields = fused_fields(model, size) | {"weights": str(weights), "unfreeze": True}
        title = f"fine-tuning {short_name(model)} from there"
        timed_trial(trials, "tuned", title, fields | self._augmentation, self.scoring, samples)

    def _probe(self, model: str, size: int, views: int | None = None) -> Trial:
        name, title = (
            f"{short_name(model)}-{size}",
            f"{short_name(model)}, frozen, at {size} pixels",
        )
        if views is None:
            return self.trials.trial(name, title, fused_fields(model, size))
        fields = fused_fields(model, size) | self._augmentation | {"views": views}
        mirrored = ", some mirrored" * bool(fields["augment.flip"])
        return self.trials.trial(f"{name}-{views}", f"{title}, {views} views{mirrored}", fields)

    def _scratch_fields(self, flips: bool) -> Fields:
        side = typical_side(self.train.images)
        model = "whitened_cnn" if side >= _SMALLEST_SIDE else "small_cnn"
        return {"model": model, "weights": "none", "augment.flip": self._flip if flips else 0.0}

    def _best_size(self, model: str, sizes: list[int], gain: float) -> int:
        """Climbs for as long as the pilot's error falls by this factor."""
        best = sizes[0]
        for size in sizes[1:]:
            if self._pilot(model, size) > gain * self._pilot(model, best):
                break
            best = size
        return best

    def _fits(self, model: str, size: int, share: float, views: int = 1, stored: int = 0) -> bool:
        entries = views * len(self.train) + len(self.val)
        has_room = entries * self._speed(model, size).stored_bytes <= max(capacity(), 2**28)
        return (
            has_room
            and self._seconds(model, size, views, stored) <= share * self.trials.seconds_left
        )

    def _seconds(self, model: str, size: int, views: int = 1, stored: int = 0) -> float:
        """What a fused probe would take, if so many of its views are in the store already."""
        speed, samples = self._speed(model, size), len(self.train)
        passes = (views - stored) * samples * speed.train_pass
        passes += (len(self.val) * (not stored) + self.trials.test_size) * speed.val_pass
        epochs = (fused_epochs(views) * samples + 3 * len(self.val)) * speed.epoch
        audit = min(samples + len(self.val), MOST_IMAGES_COMPARED) * _AUDIT_SECONDS
        return _START_SECONDS + audit + (passes + epochs) / self.trials.dist.size

    def _speed(self, model: str, size: int) -> Speed:
        def measure() -> list[Any]:
            try:
                return [*self._pilots.speed(model, size)]
            except Exception as error:
                # Every resume would fail here again, with a good model already in hand.
                if not (is_out_of_memory(error) and self.trials.leader):
                    raise
                log.warning(f"{short_name(model)} at {size} pixels is not tried: out of memory.")
                return [*_OUT_OF_REACH]

        return Speed(*self.trials.measured(f"the speed of {model} at {size}", measure))

    def _pilot(self, model: str, size: int) -> float:
        def measure() -> float:
            error = self._pilots.error(model, size)
            log.info(f"pilot   {short_name(model)} at {size} pixels: error {error:.3f}")
            return error

        return self.trials.measured(f"the error of {model} at {size}", measure)

    @cached_property
    def _pilots(self) -> Pilots:
        return Pilots(self.train, self.recipe, self.trials.dist.device)

    @property
    def _augmentation(self) -> Fields:
        return _CROPS | {"augment.flip": self._flip}

    @property
    def _flip(self) -> float:
        trials = self.trials

        def measure() -> float:
            metric = next(each for each in trials.spec.metrics if each.key == trials.record.metric)
            run = trials.path_of(self._leader.name)
            is_safe = are_flips_safe(run, self.val, metric, trials.dist.device)
            log.info(f"pilot   mirrored images score {'as well' if is_safe else 'worse'}")
            return 0.5 * is_safe

        return trials.decide("the probability of a flip", measure)

    @property
    def _leader(self) -> Trial:
        return resolved(self.trials.leader)

    @property
    def _leads_probe(self) -> bool:
        return "probe" in self._leader.fields

    @property
    def _leading_probe(self) -> tuple[str, int]:
        return self._leader.fields["model"], self._leader.fields["image_size"]

    @property
    def _is_perfect(self) -> bool:
        return self.trials.leader is not None and self._error(self._leader) == 0

    def _error(self, trial: Trial) -> float:
        return 100 - trial.score if self.trials.record.maximize else trial.score
