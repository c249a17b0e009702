"""The report: one page with no scripts, which fetches nothing."""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..core.steps import Scored
from ..tables.schema.schema import Target
from .charts import Series, bars, escape, plot, shorten
from .diagnostics import draw_diagnostics
from .timeline import draw_timeline

_MOST_BARS, _MOST_COLUMNS = 20, 500
_COLOURS = "#2f6fde", "#e8960c", "#1a9e77", "#c4459a", "#7a5cd6", "#17a2b8", "#8c6d31", "#74808f"
_KINDS = {f"c{i}": colour for i, colour in enumerate(_COLOURS)}
_KINDS |= {"idle": "#aab3bf", "lost": "#e05252", "mark": "var(--ink)"}
_STYLE = """
:root{color-scheme:light dark;--ink:#1c2430;--faint:#5d6878;--rule:#e0e4ea;--paper:#fff}
@media(prefers-color-scheme:dark){:root{--ink:#e4e8ee;--faint:#9aa5b4;--rule:#323a46;--paper:#161b22}}
body{font:15px/1.5 system-ui,sans-serif;color:var(--ink);background:var(--paper);max-width:980px;
margin:2em auto;padding:0 20px;overflow-wrap:anywhere}
h1{margin-bottom:0}h2{font-size:1.15em;margin-top:2em;border-bottom:1px solid var(--rule)}
p,dt,.legend{color:var(--faint)}dl{display:flex;flex-wrap:wrap;gap:8px 36px}
dd{margin:0;font-size:1.4em}
.charts{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(100%,420px),1fr));gap:24px}
figure{margin:0}.wide{grid-column:1/-1}figcaption{font-weight:600;margin-bottom:6px}
svg{width:100%;display:block}text{font-size:12px;fill:var(--faint)}rect{fill:var(--own)}
.grid{stroke:var(--rule)}.guide{stroke:var(--faint);stroke-dasharray:4 4}
.line{fill:none;stroke:var(--own);stroke-width:2;stroke-linejoin:round}
.point{stroke:var(--own);stroke-width:6;stroke-linecap:round}.dots{stroke-width:4;opacity:.4}
.legend{font-size:13px;text-align:center}.legend span{margin:0 8px;display:inline-block}
i{display:inline-block;width:10px;height:10px;margin-right:5px;background:var(--own)}
table{border-collapse:collapse;width:100%}th,td{text-align:left;padding:3px 14px 3px 0;
border-bottom:1px solid var(--rule);vertical-align:top;min-width:6em}
""" + "".join(f".{name}{{--own:{colour}}}" for name, colour in _KINDS.items())


def render_page(
    about: Mapping[str, Any],
    gains: Mapping[str, float],
    target: Target,
    scored: Sequence[Scored],
    events: Sequence[dict[str, Any]],
) -> str:
    """`about` is the model's `inspect()`."""
    title = f"Stampflow: {shorten(', '.join(label.name for label in target.labels), 80)}"
    table = {"valid": "validation", "train": "training"}[about["measured_on"]]
    n_shown, diagnostics = draw_diagnostics(target, scored)
    warnings = [[event["message"]] for event in events if event["event"] == "warning"]
    settings = [[name, _show(value)] for name, value in about["settings"].items()]
    sections = {
        "Warnings": _tabulate([], warnings),
        "Learning": _arrange([*_draw_curves(about, events), _draw_gains(gains)]),
        "Predictions": f"<p>From {n_shown:,} rows of the {table} table.</p>{_arrange(diagnostics)}",
        "Workers": _arrange([draw_timeline(events)]),
        "How the columns were read": _list_columns(about, events),
        "Settings": _tabulate([], settings),
    }
    body = "".join(f"<h2>{name}</h2>{own}" for name, own in sections.items() if own)
    return (
        '<!doctype html><html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width,initial-scale=1">'
        '<meta http-equiv="Content-Security-Policy" '
        "content=\"default-src 'none'; style-src 'unsafe-inline'\">"
        f"<title>{escape(title)}</title><style>{_STYLE}</style></head>"
        f"<body><h1>{escape(title)}</h1>{_summarize(about, table, events)}{body}</body></html>\n"
    )


def _summarize(about: Mapping[str, Any], table: str, events: Sequence[dict[str, Any]]) -> str:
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
    """There is a chart for each metric, since a network's two losses have different units."""
    curves: dict[str, dict[str, list[tuple[int, float]]]] = {}
    for event in events:
        if event["event"] == "measured":
            own = curves.setdefault(event["metric"], {}).setdefault(event["table"], [])
            own.append((event["step"], event["value"]))
    unit = "round" if "rounds" in about else "step"
    return [
        plot(
            f"Learning curve: {metric}",
            (unit, metric),
            [
                Series(table, [p[0] for p in own], [p[1] for p in own])
                for table, own in tables.items()
            ],
        )
        for metric, tables in curves.items()
    ]


def _draw_gains(gains: Mapping[str, float]) -> str:
    if not (total := sum(gains.values())):
        return ""
    names = sorted(filter(gains.__getitem__, gains), key=gains.__getitem__, reverse=True)
    title = "Share of the gain" + f", for the top {_MOST_BARS}" * (len(names) > _MOST_BARS)
    return bars(title, {name: gains[name] / total for name in names[:_MOST_BARS]})


def _list_columns(about: Mapping[str, Any], events: Sequence[dict[str, Any]]) -> str:
    """A job that goes on from a model reads by that model's columns, and has no event for them."""
    read = [event["columns"] for event in events if event["event"] == "columns"]
    columns = read[-1] if read else [{"role": "feature", **own} for own in about["features"]]
    keys = "name", "role", "kind", "notes"
    rows = [[_show(column.get(key) or "") for key in keys] for column in columns[:_MOST_COLUMNS]]
    more = f"<p>And {len(columns) - len(rows):,} more.</p>" * (len(columns) > len(rows))
    return _tabulate(["Column", "Role", "Read as", "Notes"], rows) + more


def _show(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "; ".join(value)
    return shorten(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), 300)


def _arrange(charts: Iterable[str]) -> str:
    joined = "".join(charts)
    return joined and f'<div class="charts">{joined}</div>'


def _tabulate(heads: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["".join(f"<th>{head}</th>" for head in heads)] if heads else []
    lines += ["".join(f"<td>{escape(cell)}</td>" for cell in row) for row in rows]
    return f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>" if rows else ""
