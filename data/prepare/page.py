"""report.json as one self-contained HTML page."""

from html import escape
from typing import Any

STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 80em; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse } th, td { padding: .2em .8em; text-align: right; border-bottom: 1px solid #ddd }
th:first-child, td:first-child { text-align: left; padding-left: 0; overflow-wrap: anywhere; min-width: 7em }
td:has(.bars) { width: 60% }
pre { background: #f4f4f4; padding: .6em; margin: .2em 0 .8em; white-space: pre-wrap; overflow-wrap: anywhere }
.bars { display: flex; gap: 2px; align-items: end; font-size: 11px; text-align: center }
.bars > div { flex: 1; min-width: 0; max-width: 3.2em }
.bars i { display: block; background: #3b6ea5 } summary { cursor: pointer }
"""


def render(report: dict[str, Any]) -> str:
    totals = [
        [name, report.get(f"documents_{name}", ""), report[f"tokens_{name}"], report.get(f"bytes_{name}", "")]
        for name in ("in", "kept", "dropped", "cut", "held_out")
    ]
    sources = report["sources"]
    media = [[name.replace("_", " "), count] for name, count in report.get("media", {}).items()]
    lengths = [int(length) for source in sources.values() for length in source["tokens_by_length"]]
    powers = range(min(lengths).bit_length() - 1, max(lengths).bit_length())
    source_rows = [
        [name, row["documents_in"], row["documents_kept"], row["tokens_kept"], _bars(row["tokens_by_length"], powers)]
        for name, row in sources.items()
    ]
    body = f"""\
{table(["", "documents", "tokens", "bytes"], totals)}
{table(["media", ""], media) if media else ""}
<h2>Sources and lengths</h2>
{table(["source", "documents in", "kept", "tokens kept", "share of tokens, by document length up to"], source_rows)}
<h2>Dropped documents</h2>
{_removed(report["dropped"], "documents", "dropped.parquet")}
<h2>Segments cut out</h2>
{_removed(report["cuts"], "cuts", "cuts.parquet")}"""
    return document("Token store", body)


def document(title: str, body: str, style: str = "") -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f"<title>{escape(title)}</title><style>{STYLE}{style}</style>\n<h1>{escape(title)}</h1>\n{body}\n</html>\n"
    )


class Markup(str):
    """HTML that needs no escaping."""


def table(header: list[str], rows: list[list[Any]]) -> str:
    def cell(value: Any) -> str:
        return value if isinstance(value, Markup) else f"{value:,}" if isinstance(value, int) else escape(value)

    body = "".join("<tr>" + "".join(f"<td>{cell(value)}</td>" for value in row) + "</tr>\n" for row in rows)
    return f"<table><tr>{''.join(f'<th>{escape(name)}</th>' for name in header)}</tr>\n{body}</table>"


def _bars(histogram: dict[str, int], powers: range) -> Markup:
    bars = []
    for power in powers:
        share = histogram.get(str(1 << power), 0) / max(sum(histogram.values()), 1)
        label = f"{1 << power % 10}{' KMGT'[power // 10]}"
        bars.append(f'<div>{f"{share:.0%}" if share else ""}<i style="height:{50 * share:.1f}px"></i>{label}</div>')
    return Markup(f'<div class="bars">{"".join(bars)}</div>')


def _removed(reasons: dict[str, dict[str, Any]], unit: str, file: str) -> str:
    if not reasons:
        return "<p>None.</p>"
    rows = [[reason, row[unit], row["tokens"], row["bytes"]] for reason, row in reasons.items()]
    examples = "".join(
        f"<details open><summary>Examples of {reason}</summary>"
        + "".join(f"{escape(example['id'])}<pre>{escape(example['text'])}</pre>" for example in row["examples"])
        + "</details>\n"
        for reason, row in reasons.items()
    )
    return f"{table(['reason', unit, 'tokens', 'bytes'], rows)}<p>{file} lists them all.</p>{examples}"
