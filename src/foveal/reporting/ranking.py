"""Ranks settings by their mean score over seeds and folds."""

import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean, stdev
from typing import Any, NamedTuple

from foveal.errors import counted, listing
from foveal.reporting.record import Record
from foveal.reporting.significance import Difference, over_folds, over_seeds
from foveal.reporting.text import number
from foveal.spec import Metric

REPEATS = ("seed", "fold")
"""The fields whose runs repeat a setting, and do not make another one."""

_LEVEL = 0.05
_LOSS = Metric("loss", "Loss", maximize=False, is_percent=False)


class Entry(NamedTuple):
    """A run, which may not have begun."""

    name: str
    values: Mapping[str, Any]
    """The fields that tell it from the others, with its seed and fold."""
    status: str
    record: Record | None = None
    error: str | None = None
    validation: str = ""
    """The same for runs that were validated on the same samples."""
    has_searched: bool = False
    training: str = ""
    """The same for runs that found the same training samples, before any were held out."""

    @property
    def metrics(self) -> Mapping[str, float]:
        return self.record.summary.metrics if self.record else {}

    def setting(self, name: str, default: Any = None) -> Any:
        return self.record.settings.get(name, default) if self.record else default


@dataclass(frozen=True)
class Setting:
    values: Mapping[str, Any]
    entries: Sequence[Entry]
    metric: Metric

    @property
    def title(self) -> str:
        words = (f"{name}={value_text(value)}" for name, value in self.values.items())
        return " ".join(words) or "all runs"

    @cached_property
    def scored(self) -> list[Entry]:
        return [e for e in self.entries if e.status == "finished" and self.metric.key in e.metrics]

    @cached_property
    def by_fold(self) -> dict[int, list[float]]:
        """The seeds' scores on each fold, or under 0 without folds. A seed counts only once."""
        cells = defaultdict[int, dict[str, float]](dict)
        for entry in self.scored:
            seed = str(entry.setting("seed", 0))
            cells[entry.setting("fold", 0)][seed] = entry.metrics[self.metric.key]
        return {fold: [*seeds.values()] for fold, seeds in cells.items()}

    @property
    def scores(self) -> list[float]:
        return [score for scores in self.by_fold.values() for score in scores]

    @property
    def fold_means(self) -> dict[int, float]:
        return {fold: fmean(scores) for fold, scores in self.by_fold.items()}

    @property
    def mean(self) -> float:
        return fmean(self.fold_means.values())

    @property
    def spread(self) -> float | None:
        return stdev(self.scores) if len(self.scores) > 1 else None

    @property
    def validations(self) -> dict[int, str]:
        return {entry.setting("fold", 0): entry.validation for entry in self.scored}


class Gap(NamedTuple):
    """How far a setting lies behind the leader."""

    size: float
    margin: float | None = None
    is_paired: bool = False

    @property
    def verdict(self) -> str:
        if self.margin is None:
            return "too few runs"
        if abs(self.size) <= self.margin:
            return "within the noise"
        return "worse" if self.size > 0 else "better so far"


class Ranking:
    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = entries
        self.metric = _shared_metric([entry for entry in entries if entry.status == "finished"])
        groups = defaultdict[str, list[Entry]](list)
        for entry in entries:
            groups[json.dumps(_setting_of(entry), sort_keys=True, default=str)].append(entry)
        settings = [Setting(_setting_of(own[0]), own, self.metric) for own in groups.values()]
        self._sign = 1 if self.metric.maximize else -1
        # A setting that lacks a hard fold must not lead by that.
        self.ranked = sorted(
            (setting for setting in settings if setting.scored),
            key=lambda setting: (-len(setting.by_fold), -self._sign * setting.mean),
        )
        self.unranked = [setting for setting in settings if not setting.scored]
        self.gaps = [self._gap(setting) for setting in self.ranked[1:]]

    def rows(self) -> list[list[str]]:
        """A header, and a row for each setting, the best first."""
        rows = [["setting", self.metric.key, "std", "runs", "behind by", "verdict"]]
        for setting, gap in zip(self.ranked, [None, *self.gaps], strict=False):
            spread = "-" if setting.spread is None else self.show(setting.spread)
            behind = "" if gap is None else self.show(gap.size)
            behind += f" ± {self.show(gap.margin)}" if gap and gap.margin is not None else ""
            verdict = gap.verdict if gap else "leads" * bool(self.gaps)
            rows.append(
                [setting.title, self.show(setting.mean), spread, _count(setting), behind, verdict]
            )
        for setting in self.unranked:
            states = ", ".join(dict.fromkeys(entry.status for entry in setting.entries))
            rows.append([setting.title, "-", "-", _count(setting), "", states])
        return rows

    def show(self, value: float) -> str:
        return f"{value:.2f}" if self.metric.is_percent else number(float(value))

    def headline(self) -> str:
        if not self.ranked:
            return "No run has finished with a score."
        leader = self.ranked[0]
        score = f"{self.metric.key} {self.show(leader.mean)}"
        if leader.spread is not None:
            score += f" ± {self.show(leader.spread)} over {len(leader.scores)} runs"
        if not self.gaps:
            return (
                f"{leader.title} scores {score}."
                if leader.values
                else f"The mean score is {score}."
            )
        verdicts = [gap.verdict for gap in self.gaps]
        if close := verdicts.count("within the noise"):
            others = counted(close, "other setting is", "other settings are")
            return f"{leader.title} leads with {score}, but {others} within the noise."
        if set(verdicts) == {"worse"}:
            return f"{leader.title} is the best, beyond the noise, with {score}."
        return f"{leader.title} leads with {score}, which may be luck."

    def remarks(self) -> Iterator[str]:
        scored = [entry for setting in self.ranked for entry in setting.scored]
        if any(setting.spread is None for setting in self.ranked):
            yield (
                "One run cannot show how much of a score is luck. Repeat each setting with "
                "more seeds or with folds: foveal sweep --over seed=0,1,2, or --folds 5."
            )
        if any(len(setting.scores) < len(setting.scored) for setting in self.ranked):
            yield "Of runs with the same settings and the same seed, only the last named counts."
        if any(gap.margin is not None for gap in self.gaps):
            yield _describe_test(self.gaps)
        if len({len(setting.by_fold) for setting in self.ranked}) > 1:
            yield "Settings that lack some folds are ranked last, and compared on those they have."
        kinds = {(entry.setting("fold", 0), entry.validation) for entry in scored}
        if len(kinds) > len({fold for fold, _ in kinds}):
            yield "The runs were not all validated on the same data, which may explain their gaps."
        sources = {(str(entry.setting("data")), entry.training) for entry in scored}
        if len(sources) > len({data for data, _ in sources}):
            yield "The runs found different training samples in the same data. Has it changed?"
        if any(entry.has_searched for entry in scored):
            yield (
                "Each run searched for its own method and picked it on its validation data, so "
                "the scores are a little high. Give --model to fix the method."
            )
        if chosen := _chosen_differently(self.ranked):
            yield f"These were not swept, but differ between the settings: {listing(chosen, 8)}."

    def _gap(self, setting: Setting) -> Gap:
        leader, difference = self.ranked[0], None
        least = _least_spread(leader)
        theirs = setting.validations
        shared = [fold for fold, own in leader.validations.items() if theirs.get(fold) == own]
        if is_paired := len(shared) > 1:
            means = {fold: leader.fold_means[fold] for fold in shared}
            folds = max(2, *(entry.setting("folds", 2) for entry in leader.scored))
            difference = over_folds(means, setting.fold_means, folds, least)
        elif shared:
            ours, others = leader.by_fold[shared[0]], setting.by_fold[shared[0]]
            difference = over_seeds(ours, others, least) or Difference(
                fmean(ours) - fmean(others), 0, 0
            )
        else:
            difference = over_seeds(leader.scores, setting.scores, least)
        if difference is None or not difference.freedom:
            size = difference.mean if difference else leader.mean - setting.mean
            return Gap(self._sign * size + 0.0)
        # Bonferroni's correction, or among many equal settings some would pass for worse.
        margin = difference.margin(_LEVEL / (len(self.ranked) - 1))
        return Gap(self._sign * difference.mean + 0.0, margin, is_paired)


def value_text(value: Any) -> str:
    """A field's value, much as it would be typed."""
    if value is None:
        return "unset"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":"), ensure_ascii=False, default=str)


def _setting_of(entry: Entry) -> dict[str, Any]:
    return {name: value for name, value in entry.values.items() if name not in REPEATS}


def _shared_metric(entries: Sequence[Entry]) -> Metric:
    """The one that selects the runs' best weights."""
    metrics = [metric for e in entries if e.record for metric in e.record.history.metrics]
    return next((m for m in metrics if any(m.key in e.metrics for e in entries)), _LOSS)


def _least_spread(setting: Setting) -> float:
    """Half of what one sample adds to a percentage. A few seeds often agree by chance."""
    count = min(entry.metrics.get("count", 0) for entry in setting.scored)
    return 50 / count if setting.metric.is_percent and count > 0 else 0


def _count(setting: Setting) -> str:
    done, planned = len(setting.scored), len(setting.entries)
    return str(done) if done == planned else f"{done} of {planned}"


def _describe_test(gaps: Sequence[Gap]) -> str:
    if any(gap.is_paired for gap in gaps):
        test = "a t-test that pairs the folds and allows for their overlap"
        scope = ""
    else:
        test = "Welch's t-test over the runs"
        scope = (
            " It measures the luck of training, not that of the validation split; folds do both."
        )
    several = f", widened for {len(gaps)} comparisons" * (len(gaps) > 1)
    return f"The ± after a gap is its 95% interval, by {test}{several}.{scope}"


def _chosen_differently(settings: Sequence[Setting]) -> list[str]:
    """Fields that were not swept, but followed a swept one, as image_size follows the model."""
    seen = defaultdict[tuple[str, str], list[Entry]](list)
    for entry in (entry for setting in settings for entry in setting.scored):
        seen[str(entry.setting("seed")), str(entry.setting("fold"))].append(entry)
    swept = {name for setting in settings for name in setting.values}
    return [
        name
        for name in ("model", "weights", "probe", "image_size", "epochs", "batch_size", "lr")
        if name not in swept
        and any(len({str(entry.setting(name)) for entry in own}) > 1 for own in seen.values())
    ]
