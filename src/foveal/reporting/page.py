"""report.html: one file that needs no network and runs no script."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from foveal.reporting.charts import Chart, Points, draw_chart, draw_scatter
from foveal.reporting.ranking import Ranking
from foveal.reporting.record import Record
from foveal.reporting.report_data import Gallery
from foveal.reporting.summary_text import headline, remarks
from foveal.reporting.text import duration, number, printable, tenths
from foveal.spec import Metric

_TIMES = {"model": "computing", "data": "waiting for data", "evaluation": "evaluating"}


def score_charts(run: Record) -> list[Chart | None]:
    curve = run.history.curve
    charts = [draw_chart("Loss", {"training": curve("loss"), "validation": curve("val_loss")})]
    for metric in run.history.metrics:
        raw, ema = curve(f"val_{metric.key}"), curve(f"val_ema_{metric.key}")
        charts.append(metric_chart(metric, {"weights": raw, "their EMA": ema}))
    return charts


def run_page(run: Record) -> str:
    charts = [*score_charts(run), draw_chart("Learning rate", {"rate": run.history.curve("lr")})]
    findings = run.data
    return render(
        "run.html",
        charts,
        title=run.name,
        run=run,
        findings=findings,
        headline=headline(run),
        plots=[*map(draw_scatter, findings.plots)],
        curves=[(draw_chart(c.title, c.lines, 100), c.x_title) for c in findings.curves],
        remarks=list(remarks(run)),
        weakest_first=sorted(
            findings.per_class, key=lambda each: (not each.images, each.recall or 0)
        ),
        # Older runs stored no pictures of label errors, but most are among the mistakes.
        pictures={f.name: f.source for gallery in findings.galleries for f in gallery.figures},
        seconds={name: run.summary.timings.get(f"{k}_seconds", 0) for k, name in _TIMES.items()},
    )


def comparison_page(runs: Sequence[Record], ranking: Ranking | None = None) -> str:
    def curves(key: str) -> dict[str, Points]:
        return {run.name: run.history.curve(key) for run in runs}

    others = {"val_loss": "Validation loss", "loss": "Training loss", "lr": "Learning rate"}
    metrics = dict.fromkeys(metric for run in runs for metric in run.history.metrics)
    charts = [metric_chart(metric, curves(f"val_{metric.key}")) for metric in metrics]
    charts += [draw_chart(title, curves(key)) for key, title in others.items()]
    outcomes, settings = outcome_rows(runs), differing_settings(runs)
    return render(
        "comparison.html",
        charts,
        title="Runs compared",
        runs=runs,
        outcomes=outcomes,
        settings=settings,
        headlines=[headline(run) for run in runs],
        **(ranking_values(ranking) if ranking else {}),
    )


def ranking_values(ranking: Ranking) -> dict[str, Any]:
    """What ranking.html shows: the table, and each run's place on a strip 200 wide."""
    scores = [score for setting in ranking.ranked for score in setting.scores] or [0]
    low, high = min(scores), max(scores)

    def place(score: float) -> float:
        return round(200 * (score - low) / (high - low), 1) if high > low else 100

    strips = [
        {"scores": [*map(place, setting.scores)], "mean": place(setting.mean)}
        for setting in ranking.ranked
    ]
    scale = ranking.show(low), ranking.show(high)
    return {"ranking": ranking, "ranks": ranking.rows(), "strips": strips, "scale": scale}


def audit_page(data: str, lines: Sequence[str], galleries: Sequence[Gallery]) -> str:
    return render("audit.html", [], title=f"A check of {data}", lines=lines, galleries=galleries)


def outcome_rows(runs: Sequence[Record]) -> list[list[str]]:
    outcomes = [
        {
            **run.summary.metrics,
            "status": run.summary.status,
            "steps": run.summary.steps,
            "time": duration(sum(run.summary.timings.values())),
        }
        for run in runs
    ]
    return _rows(outcomes, list(dict.fromkeys(key for each in outcomes for key in each)))


def differing_settings(runs: Sequence[Record]) -> list[list[str]]:
    settings = [run.settings for run in runs]
    names = sorted({name for own in settings for name in own})
    return _rows(
        settings, [n for n in names if any(s.get(n) != settings[0].get(n) for s in settings)], str
    )


def metric_chart(metric: Metric, series: Mapping[str, Points]) -> Chart | None:
    ceiling = 100 if metric.is_percent else math.inf
    return draw_chart(metric.title, series, ceiling) if metric.title else None


def _rows(
    columns: Sequence[Mapping[str, Any]], keys: Sequence[str], show: Any = number
) -> list[list[str]]:
    return [[key, *(show(column.get(key, "-")) for column in columns)] for key in keys]


def render(template: str, charts: Sequence[Chart | None], **values: Any) -> str:
    page: str = _templates().get_template(template).render(charts=[*filter(None, charts)], **values)
    return page


@cache
def _templates() -> Any:
    import jinja2
    from markupsafe import Markup

    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda v: printable(v) if isinstance(v, str) and not isinstance(v, Markup) else v,
    )
    templates.filters |= {"duration": duration, "number": number, "tenths": tenths}
    return templates
