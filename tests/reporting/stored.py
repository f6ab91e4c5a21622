"""Gives a real run folder the history that a test needs, and reads its report."""

import html
import json
import re
from pathlib import Path


def edit_summary(run, **changes):
    path = Path(run) / "summary.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def rewrite(run, evaluations, counts=None):
    """Each evaluation is a step, an accuracy and a loss."""
    lines = [
        {"step": step, "epoch": step, "val_count": count, "val_top1": top1, "val_loss": loss}
        for (step, top1, loss), count in zip(
            evaluations, counts or [12] * len(evaluations), strict=True
        )
    ]
    (Path(run) / "metrics.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in lines))
    step, top1, loss = max(evaluations, key=lambda each: each[1])
    metrics = {"count": 12, "top1": top1, "loss": loss}
    edit_summary(run, steps=evaluations[-1][0], best_step=step, metrics=metrics)


def page_of(cli, run):
    outcome = cli("report", run)
    assert outcome.status == 0, outcome.err
    return (Path(run) / "report.html").read_text(encoding="utf-8")


def commands_in(page):
    blocks = re.findall(r"<pre>(.*?)</pre>", page, re.DOTALL)
    return [html.unescape(re.sub(r"<.*?>", "", block)) for block in blocks]
