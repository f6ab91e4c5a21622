"""A run's outcome in plain words, and what to try next."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from foveal.reporting import commands
from foveal.reporting.class_scores import ClassScore, accuracy_interval
from foveal.reporting.history import SCORES
from foveal.reporting.record import Record
from foveal.reporting.text import number


class Remark(NamedTuple):
    text: str
    commands: Sequence[str] = ()


def headline(metrics: Mapping[str, Any]) -> str:
    count = metrics.get("count")
    if count is None:
        return "Nothing has been scored on validation data."
    if "top1" in metrics:
        return f"The model gets {metrics['top1']:.1f}% of {count:,} validation images right."
    if "map" in metrics:
        return (
            f"The mean average precision is {metrics['map']:.1f}% on {count:,} validation images."
        )
    if "miou" in metrics:
        return f"Masks overlap the truth by {metrics['miou']:.1f}% (mIoU) on {count:,} sentences."
    return f"The loss is {number(metrics.get('loss'))} on {count:,} validation samples."


def remarks(run: Record) -> Iterator[Remark]:
    summary, metrics = run.summary, run.summary.metrics
    if summary.status == "failed":
        yield Remark(f"The run failed: {summary.reason}")
    elif summary.status != "finished":
        yield Remark(
            f"The run is not finished: this is how it stood at step {summary.steps:,}.",
            commands.resume(run) if summary.status == "stopped" else (),
        )
    yield from _on_accuracy(metrics, run.findings.per_class)
    if "prec@50" in metrics:
        yield Remark(f"{metrics['prec@50']:.0f}% of the masks have an IoU above 0.5.")
    if run.settings.get("probe", "none") != "none" and metrics.get("top1", 100) < 95:
        yield Remark(
            "Only the head was trained. If the images are unlike everyday photos, fine-tuning "
            "should do better.",
            commands.fine_tune(run),
        )
    yield from _on_progress(run)
    if unreadable := len(summary.unreadable) + metrics.get("skipped", 0):
        yield Remark(f"{unreadable:,} samples could not be read.", commands.check_data(run))
    if skipped := summary.skipped_steps:
        yield Remark(
            f"{skipped:,} steps were skipped for a loss or a gradient that was not finite."
        )
    seconds = summary.timings
    if seconds.get("data_seconds", 0) > max(10, seconds.get("model_seconds", 0) / 2):
        yield Remark(
            "Much of the time went on waiting for data. A cache of decoded images, or more loader "
            "workers, would help.",
            commands.load_faster(run),
        )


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
            "Training did not improve on the starting weights, so best/ holds those. A lower "
            "learning rate may do better.",
            commands.train_gently(run),
        )
    elif summary.best_step == 0 and summary.steps:
        yield Remark("Training has not yet improved on the starting weights, so best/ holds those.")
    elif summary.best_step and is_finished:
        yield from _on_length(run, summary.best_step)


def _on_length(run: Record, best_step: int) -> Iterator[Remark]:
    steps, prefix = run.summary.steps, "val_ema_" if run.summary.best_weights == "ema" else "val_"
    losses = [loss for _, loss in run.history.curve(f"{prefix}loss")]
    if len(losses) < 3:
        return
    curves = (run.history.curve(prefix + name) for name in SCORES)
    scores = [score for _, score in next(filter(None, curves), [])]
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


def _late_gain(values: Sequence[float]) -> float:
    """Returns how far the last value lies above all of the first three quarters."""
    return values[-1] - max(values[: len(values) * 3 // 4]) if len(values) > 1 else 0.0
