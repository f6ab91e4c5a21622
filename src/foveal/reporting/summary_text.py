"""A run's outcome in plain words, and what to try next."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from foveal.errors import counted
from foveal.reporting import commands
from foveal.reporting.class_scores import ClassScore, accuracy_interval
from foveal.reporting.record import Record
from foveal.reporting.text import number
from foveal.spec import Metric

NO_BETTER = "Training did not improve on the starting weights, so best/ holds those."
NO_BETTER_YET = "Training has not yet improved on the starting weights, so best/ holds those."

_FIELD = re.compile(r"\{(value|count)(?::(,?(?:\.\d[fg])?))?\}")
_PLURAL = re.compile(r"(\{count:?,?\} (?:validation )?(?:image|sample|sentence))s")


class Remark(NamedTuple):
    text: str
    commands: Sequence[str] = ()
    is_general: bool = False
    """Whether it would be said however the run went. The terminal leaves those out."""


def headline(run: Record) -> str:
    metrics = run.summary.metrics
    if "count" not in metrics:
        return "Nothing has been scored on validation data."
    samples = counted(metrics["count"], "validation sample")
    plain = f"The loss is {number(metrics.get('loss'))} on {samples}."
    return next(sentences(run.history.metrics, metrics), plain)


def sentences(metrics: Sequence[Metric], scores: Mapping[str, Any]) -> Iterator[str]:
    """Each metric in words. A stored sentence is data, so only its two fields are filled in."""
    values = {"count": 0, **scores}
    for metric in metrics:
        if metric.sentence and metric.key in values:
            numbers = {"value": values[metric.key], "count": values["count"]}
            text = _PLURAL.sub(r"\1", metric.sentence) if values["count"] == 1 else metric.sentence
            yield _FIELD.sub(lambda m: format(numbers[m[1]], m[2] or ""), text)  # noqa: B023


def remarks(run: Record) -> Iterator[Remark]:
    summary, metrics = run.summary, run.summary.metrics
    if summary.status == "failed":
        yield Remark(f"The run failed: {summary.reason}")
    elif summary.status != "finished":
        yield Remark(
            f"The run is not finished: this is how it stood at step {summary.steps:,}.",
            commands.resume(run) if summary.status == "stopped" else (),
        )
    yield from _on_accuracy(metrics, run.data.per_class)
    yield from map(Remark, [*sentences(run.history.metrics, metrics)][1:] + run.data.remarks)
    if run.suspects:
        yield Remark(
            f"{run.suspects.name} lists images that may be mislabelled, duplicated or out of "
            "place. Delete the rows of those that are fine, and train again with --exclude.",
            commands.train_without_suspects(run),
        )
    first = _first_metric(run)
    can_improve = first is not None and not (first.is_percent and metrics[first.key] >= 95)
    if (
        run.settings.get("probe", "none") != "none"
        and can_improve
        and not run.settings.get("unfreeze")
    ):
        yield Remark(
            "Only the head was trained. If the images are unlike everyday photos, fine-tuning "
            "should do better.",
            commands.fine_tune(run),
        )
    yield from _on_progress(run)
    if unreadable := len(summary.unreadable) + metrics.get("skipped", 0):
        yield Remark(
            f"{counted(unreadable, 'sample')} could not be read.", commands.check_data(run)
        )
    if skipped := summary.skipped_steps:
        yield Remark(
            f"{counted(skipped, 'step was', 'steps were')} skipped, because the loss or a gradient "
            "was NaN or infinite."
        )
    seconds = summary.timings
    if seconds.get("data_seconds", 0) > max(10, seconds.get("model_seconds", 0) / 2):
        yield Remark(
            "Much of the time went on waiting for data. A cache of decoded images, or more loader "
            "workers, would help.",
            commands.load_faster(run),
        )
    if run.lacks_audit and not unreadable:  # Those have a check of their own, above.
        text = "foveal check --deep looks for wrong labels and near-duplicates."
        yield Remark(text, commands.check_deeply(run), is_general=True)


def _on_accuracy(metrics: Mapping[str, Any], classes: Sequence[ClassScore]) -> Iterator[Remark]:
    scored = [each for each in classes if each.recall is not None]
    if not (scored and 0 <= metrics.get("top1", -1) <= 100 and metrics.get("count", 0) >= 1):
        return
    low, high = accuracy_interval(metrics)
    yield Remark(
        f"On more images like these, expect {low:.1f}% to {high:.1f}% (a 95% interval), or a "
        "little less, because these images chose the best weights."
    )
    commonest = 100 * max(each.images for each in scored) / metrics["count"]
    weakest = min(scored, key=lambda each: each.recall or 0)
    if low <= commonest:
        yield Remark(
            f"That is not clearly above the share of the commonest class, {commonest:.0f}%."
        )
    elif weakest.recall != 100:
        yield Remark(
            f"The weakest class is “{weakest.name}”, with a recall of {weakest.recall:.0f}%."
        )


def _on_progress(run: Record) -> Iterator[Remark]:
    summary, counts = run.summary, run.history.counts
    is_finished = summary.status == "finished"
    if len(counts) > 1:
        yield Remark(
            f"The evaluations scored from {min(counts):,} to {max(counts):,} samples, because some "
            "could not always be read. Scores on different samples cannot be compared."
        )
    elif summary.best_step == 0 and is_finished:
        yield Remark(
            f"{NO_BETTER} A lower learning rate may do better.", commands.train_gently(run)
        )
    elif summary.best_step == 0 and summary.steps:
        yield Remark(NO_BETTER_YET)
    elif summary.best_step and is_finished:
        yield from _on_length(run, summary.best_step)


def _on_length(run: Record, best_step: int) -> Iterator[Remark]:
    steps, prefix = run.summary.steps, "val_ema_" if run.summary.best_weights == "ema" else "val_"
    losses = [loss for _, loss in run.history.curve(f"{prefix}loss")]
    if len(losses) < 3:
        return
    metric = _first_metric(run)
    is_percent = metric is not None and metric.is_percent and metric.maximize
    scores = (
        [score for _, score in run.history.curve(prefix + metric.key)]
        if metric and is_percent
        else []
    )
    if best_step < 0.7 * steps and losses[-1] > 1.1 * min(losses):
        yield Remark(
            f"The best weights are from step {best_step:,} of {steps:,}, and the validation loss "
            "has risen since. More data would help more than more training."
        )
    elif 100 in scores:
        return
    elif best_step >= 0.8 * steps and _late_gain(scores) >= 0.5:
        advice = "The score was still rising at the end: train longer."
        yield Remark(advice, commands.train_longer(run))
    elif _late_gain([-loss for loss in losses]) > 0.03 * abs(losses[-1]):
        advice = "The validation loss was still falling at the end: train longer."
        yield Remark(advice, commands.train_longer(run))


def _first_metric(run: Record) -> Metric | None:
    charted = (metric for metric in run.history.metrics if metric.title)
    return next((metric for metric in charted if metric.key in run.summary.metrics), None)


def _late_gain(values: Sequence[float]) -> float:
    """Returns how far the last value lies above all of the first three quarters."""
    return values[-1] - max(values[: len(values) * 3 // 4]) if len(values) > 1 else 0.0
