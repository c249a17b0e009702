"""A model's summary in HTML, for a notebook. It has no script, and takes the notebook's colours."""

from collections.abc import Iterable, Mapping
from html import escape
from typing import Any

_SHOWN = 10
_BAR = '<div style="background:#4878a8;height:0.8em;width:{:.1f}em"></div>'


def describe_model(about: Mapping[str, Any], size: str, gains: Mapping[str, float]) -> str:
    """Return the HTML for what `Model.inspect` gave. `gains` is by feature, or empty."""
    facts = {
        "Model": f"{about['objective']}, {size}",
        "Label": about["label"],
        "Classes": _list_some(about["classes"] or ()),
        "Features": _list_some([feature["name"] for feature in about["features"]]),
        "Training rows": "rows" in about and f"{about['rows']:,}",
        "Imported from": about.get("imported_from"),
        "Best round": about.get("best_round"),
    }
    for name, value in about.get("metrics", {}).items():
        facts[f"{name} on {about['measured_on']}"] = (
            "undefined" if value is None else f"{value:.6g}"
        )
    facts["Fingerprint"] = about["fingerprint"][:16]
    tables = _tabulate("stampflow.Model", ((k, escape(str(v))) for k, v in facts.items() if v))
    if total := sum(gains.values()):
        top = sorted(gains.items(), key=lambda pair: -pair[1])[:_SHOWN]
        rows = ((name, f"{x / total:.1%}", _BAR.format(10 * x / top[0][1])) for name, x in top)
        tables += _tabulate("Share of the gain", rows)
    return f'<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:start">{tables}</div>'


def _list_some(items: Any) -> str:
    more = f" and {len(items) - _SHOWN:,} more" * (len(items) > _SHOWN)
    return ", ".join(map(str, items[:_SHOWN])) + more


def _tabulate(caption: str, rows: Iterable[tuple[str, ...]]) -> str:
    """Return a table. Each row is a name as text, and then cells as HTML."""
    lines = (
        f"<tr><th>{escape(name)}</th>"
        + "".join(f'<td style="text-align:left">{cell}</td>' for cell in cells)
        + "</tr>"
        for name, *cells in rows
    )
    # Those two classes keep MathJax from reading a name with dollar signs as a formula.
    head = f'<table class="tex2jax_ignore mathjax_ignore"><caption>{caption}</caption>'
    return f"{head}{''.join(lines)}</table>"
