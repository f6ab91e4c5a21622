"""A run's outcome in plain words."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from foveal.reporting.class_scores import accuracy_interval
from foveal.reporting.findings import Findings
from foveal.reporting.text import number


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


def remarks(
    summary: Mapping[str, Any],
    lines: Sequence[Mapping[str, Any]],
    findings: Findings,
    is_probe: bool,
) -> Iterator[str]:
    metrics = summary["metrics"]
    if summary["status"] == "failed":
        yield f"The run failed: {summary.get('reason')}"
    elif summary["status"] != "finished":
        yield f"The run is not finished: this is how it stood at step {summary['steps']:,}."
    if "top1" in metrics and findings.per_class:
        yield from _on_accuracy(metrics, findings)
    if "prec@50" in metrics:
        yield f"{metrics['prec@50']:.0f}% of the masks have an IoU above 0.5."
    if is_probe and metrics.get("top1", 100) < 95:
        yield (
            "Only the head was trained. If the images are unlike everyday photos, fine-tuning "
            "should do better: train again, with this run's folder as --weights."
        )
    if summary["status"] == "finished" and summary.get("best_step") is not None:
        yield from _on_length(summary, [line for line in lines if line.get("val_loss") is not None])
    if unreadable := len(summary.get("unreadable", ())) + metrics.get("skipped", 0):
        yield f"{unreadable:,} samples could not be read. foveal check lists them."
    if skipped := summary.get("skipped_steps"):
        yield f"{skipped:,} steps were skipped for a loss or a gradient that was not finite."
    seconds = summary["timings"]
    if seconds.get("data_seconds", 0) > max(10, seconds.get("model_seconds", 0) / 2):
        yield "Much of the time went on waiting for data. More --workers or --cache would help."


def _on_accuracy(metrics: Mapping[str, Any], findings: Findings) -> Iterator[str]:
    low, high = accuracy_interval(metrics)
    yield (
        f"On more images like these, expect {low:.1f}% to {high:.1f}% (a 95% interval), or a "
        "little less, because these images chose the best weights."
    )
    scored = [each for each in findings.per_class if each.recall is not None]
    commonest = 100 * max(each.images for each in scored) / metrics["count"]
    weakest = min(scored, key=lambda each: each.recall or 0)
    if low <= commonest:
        yield f"That is not clearly above the share of the commonest class, {commonest:.0f}%."
    elif weakest.recall != 100:
        yield f"The weakest class is “{weakest.name}”, with a recall of {weakest.recall:.0f}%."


def _on_length(summary: Mapping[str, Any], scored: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    if len(scored) < 3:
        return
    losses = [line["val_loss"] for line in scored]
    if summary["best_step"] < 0.7 * summary["steps"] and losses[-1] > 1.1 * min(losses):
        yield (
            f"The best weights are from step {summary['best_step']:,} of {summary['steps']:,}, and "
            "the validation loss has risen since. More data would help more than more training."
        )
    elif losses[-1] == min(losses) < 0.97 * losses[-2]:
        yield "The validation loss was still falling at the end, so a longer run may do better."
