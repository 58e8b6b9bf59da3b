"""Writes report.json, report.html and perfetto.json."""

import json
from pathlib import Path

import jinja2

from legato import __version__
from legato.doctor import charts, perfetto, prose
from legato.doctor.findings.finding import duration, size
from legato.doctor.report import Report
from legato.doctor.traces import Run
from legato.files import atomic
from legato.trace.events import read_events

PAGE = "report.html"


def write_report(folder: Path, report: Report, run: Run | None, source: Path | None = None) -> None:
    """`source` is the run's own folder, if the report goes elsewhere."""
    _write(folder / "report.json", json.dumps(report, indent=2, ensure_ascii=False) + "\n")
    path = (source or folder) / "metrics.jsonl"
    metrics = list(read_events(path)) if run and run.own and path.is_file() else []
    _write(folder / PAGE, render(report, run or Run([], [], []), metrics))
    if run is not None:
        _write(
            folder / "perfetto.json", json.dumps({"traceEvents": perfetto.events(run)}, separators=(",", ":"))
        )


def _write(path: Path, text: str) -> None:
    """A path that is not UTF-8 has lone surrogates, which no file can hold, so they are replaced."""
    with atomic(path) as temporary:
        temporary.write_text(text, "utf-8", errors="replace")


def render(report: Report, run: Run, metrics: list[Report]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"duration": duration, "size": size, "percent": "{:.0%}".format}
    return templates.get_template("page.html").render(
        report=report,
        prose=prose,
        version=__version__,
        charts=charts.charts(run, metrics),
        width=charts.WIDTH,
        height=charts.HEIGHT,
        timeline=charts.timeline(run),
        validation=next((row for row in reversed(metrics) if row.get("samples")), None),
    )
