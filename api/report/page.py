"""The HTML report: one page with no scripts, which fetches nothing."""

import json
from collections.abc import Iterable, Mapping, Sequence
from html import escape
from typing import Any

from ..core.steps import Scored
from .charts import COLOURS, Chart, chart_style, render_figure, shorten
from .diagnostics import draw_diagnostics
from .timeline import draw_timeline

_MAX_BARS, _MAX_COLUMNS = 20, 500
_STYLE = """
:root{color-scheme:light dark;--ink:#1c2430;--faint:#5d6878;--rule:#e0e4ea;--paper:#fff}
@media(prefers-color-scheme:dark){:root{--ink:#e4e8ee;--faint:#9aa5b4;--rule:#323a46;--paper:#161b22}}
body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);background:var(--paper);max-width:980px;
margin:2em auto;padding:0 20px;overflow-wrap:anywhere}
h1{margin-bottom:0}h2{font-size:1.15em;margin-top:2em;border-bottom:1px solid var(--rule)}
p,dt,.legend{color:var(--faint)}dl{display:flex;flex-wrap:wrap;gap:8px 36px}
dd{margin:0;font-size:1.4em}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(100%,420px),1fr));gap:24px}
figure{margin:0}figcaption{font-weight:600;margin-bottom:6px}
svg{width:100%;height:auto;display:block}text{fill:var(--faint)}
.bars{display:grid;grid-template-columns:auto 1fr auto;gap:2px 8px;font-size:13px}
.legend{font-size:13px;text-align:center}.legend span{margin:0 8px;display:inline-block}
i{display:inline-block;width:10px;height:10px;margin-right:5px}
table{border-collapse:collapse;width:100%}th,td{text-align:left;padding:3px 14px 3px 0;
border-bottom:1px solid var(--rule);vertical-align:top;min-width:6em}
"""


def render_page(model: Any, scored: Sequence[Scored], events: Sequence[dict[str, Any]]) -> str:
    """Return the report of a trained `Model`, from a sample of its scores and the job's events."""
    about, target = model.inspect(), model._schema.target
    title = f"Stampflow: {shorten(', '.join(label.name for label in target.labels), 80)}"
    table = {"valid": "validation", "train": "training"}[about["measured_on"]]
    gains = model.importance("gain") if model._has_gains else {}
    n_rows = sum(sample.scores.shape[1] for sample in scored)
    warnings = [[event["message"]] for event in events if event["event"] == "warning"]
    settings = [[name, _format_value(value)] for name, value in about["settings"].items()]
    with chart_style():
        diagnostics = _render_grid(chart.to_html() for chart in draw_diagnostics(target, scored))
        sections = {
            "Warnings": _render_table([], warnings),
            "Learning": _render_grid([*_draw_curves(about, events), _draw_gains(gains)]),
            "What was tried": _render_search(about),
            "Predictions": f"<p>From {n_rows:,} rows of the {table} table.</p>{diagnostics}",
            "Workers": draw_timeline(events),
            "How the columns were read": _render_columns(about, events),
            "Settings": _render_table([], settings),
        }
    body = _render_summary(about, table, events)
    body += "".join(f"<h2>{name}</h2>{section}" for name, section in sections.items() if section)
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>"
        f"<body><h1>{escape(title)}</h1>{body}</body></html>\n"
    )


def _render_summary(about: Mapping[str, Any], table: str, events: Sequence[dict[str, Any]]) -> str:
    """Return the page's opening: the objective, the fingerprint and the headline figures."""
    unit = "rounds" if "rounds" in about else "steps"
    figures = {
        name: "undefined" if x is None else f"{x:.5g}" for name, x in about["metrics"].items()
    }
    figures |= {
        "rows": f"{about['rows']:,}",
        unit: f"{about[unit]:,}",
        "seconds": f"{events[-1]['time'] - events[0]['time']:.1f}",
        "recoveries": str(sum(event["event"] == "recovered" for event in events)),
    }
    cells = "".join(
        f"<div><dt>{escape(n)}</dt><dd>{escape(x)}</dd></div>" for n, x in figures.items()
    )
    resumed = [f" Resumed after step {e['step']}." for e in events if e["event"] == "resumed"]
    return (
        f"<p>{escape(about['model'].capitalize())}, {escape(about['objective'])}. Metrics are on "
        f"the {table} table.{''.join(resumed)}<br>Fingerprint {escape(about['fingerprint'])}</p>"
        f"<dl>{cells}</dl>"
    )


def _draw_curves(about: Mapping[str, Any], events: Sequence[dict[str, Any]]) -> list[str]:
    """Draw the learning curves. Each metric has a chart, since their units differ."""
    curves: dict[tuple[str, str], list[dict[str, Any]]] = {}
    for event in events:
        if event["event"] == "measured":
            curves.setdefault((event["metric"], event["table"]), []).append(event)
    unit = "round" if "rounds" in about else "step"
    charts: dict[str, Chart] = {}
    for (metric, table), points in curves.items():
        if metric not in charts:
            charts[metric] = Chart(f"Learning curve: {metric}", unit, metric)
        charts[metric].plot([p["step"] for p in points], [p["value"] for p in points], table)
    return [chart.to_html() for chart in charts.values()]


def _draw_gains(gains: Mapping[str, float]) -> str:
    """Draw the features with the most gain, as bars of HTML."""
    names = sorted((name for name in gains if gains[name]), key=lambda name: -gains[name])
    title = "Share of the gain" + f", for the top {_MAX_BARS}" * (len(names) > _MAX_BARS)
    bars = "".join(
        f"<span>{escape(shorten(name, 24))}</span>"
        f'<div title="{escape(name)}" style="background:{COLOURS[0]};'
        f'width:{gains[name] / gains[names[0]]:.1%}"></div>'
        f"<span>{gains[name] / sum(gains.values()):.1%}</span>"
        for name in names[:_MAX_BARS]
    )
    return bars and render_figure(title, f'<div class="bars">{bars}</div>', legend={})


def _render_search(about: Mapping[str, Any]) -> str:
    """List `Auto`'s trials, the members of its blend, and the features that it derived."""
    if "trials" not in about:
        return ""
    tables = [
        _render_table(
            [key.capitalize() for key in records[0]],
            [[_format_value(value) for value in record.values()] for record in records],
        )
        for records in (about["trials"], about["members"])
    ]
    derived = escape("; ".join(about["derived_features"]) or "none")
    return (
        f"<p>Trials, on {escape(about['validation'])}.</p>{tables[0]}"
        f"<p>The model.</p>{tables[1]}<p>Derived features: {derived}.</p>"
    )


def _render_columns(about: Mapping[str, Any], events: Sequence[dict[str, Any]]) -> str:
    """List how each column was read. A job that continues a model has no event for that."""
    read = [event["columns"] for event in events if event["event"] == "columns"]
    columns = (
        read[-1] if read else [{"role": "feature", **feature} for feature in about["features"]]
    )
    keys = "name", "role", "kind", "notes"
    rows = [
        [_format_value(column.get(key) or "") for key in keys] for column in columns[:_MAX_COLUMNS]
    ]
    more = f"<p>And {len(columns) - len(rows):,} more.</p>" * (len(columns) > len(rows))
    return _render_table(["Column", "Role", "Read as", "Notes"], rows) + more


def _format_value(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "; ".join(value)
    if isinstance(value, float):
        return f"{value:.6g}"
    return shorten(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 300)


def _render_grid(charts: Iterable[str]) -> str:
    joined = "".join(charts)
    return joined and f'<div class="charts">{joined}</div>'


def _render_table(headers: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["".join(f"<th>{header}</th>" for header in headers)] if headers else []
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>" if rows else ""
