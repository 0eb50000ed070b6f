"""Pieces of a page. Each escapes the text that it is given."""

import base64
from collections.abc import Iterable, Sequence
from html import escape

_HEAD = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<link rel="icon" href="data:,">
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2430; background: #fff; max-width: 1040px; margin: 24px auto;
  padding: 0 20px; overflow-wrap: anywhere }
h1 { font-size: 24px; margin: 0 } h2 { font-size: 18px; margin: 22px 0 0 } h3 { font-size: 15px; margin: 14px 0 4px }
p, ul { margin: 4px 0 } ul { padding-left: 20px } small, footer, .quiet { color: #566070 }
header { border-left: 6px solid; padding: 10px 16px; border-radius: 4px }
.PASSED { border-color: #14733f; background: #e9f6ee } .FAILED { border-color: #b3261e; background: #fcecea }
.INCOMPLETE, .caution { border-color: #946200; background: #fdf4dd }
.labels span { display: inline-block; background: #fdf4dd; border-radius: 4px; padding: 2px 8px; margin: 2px 6px 2px 0;
  font-size: 13px }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(210px, 1fr)); gap: 8px; margin-top: 8px }
.cards div { border: 1px solid #dde2e8; border-radius: 4px; padding: 8px 12px; font-size: 13px }
.cards b { display: block; font-size: 21px } .cards small { font-size: 12px }
.plots { display: flex; flex-wrap: wrap; gap: 0 16px } figure { margin: 0; flex: 1 1 380px; max-width: 520px }
figure.wide { flex-basis: 100%; max-width: none }
img { width: 100%; max-height: 320px } table { border-collapse: collapse; margin-top: 6px }
pre { white-space: pre-wrap } td span { padding: 0 5px; border-radius: 3px }
th, td { text-align: left; padding: 3px 16px 3px 0; border-bottom: 1px solid #dde2e8 }
th, td:not(:first-child, :last-child) { overflow-wrap: normal } td:first-child { min-width: 2em }
footer { font-size: 12px; margin-top: 20px }
@page { margin: 12mm }
@media print { * { print-color-adjust: exact } body { font-size: 10px; margin: 0; padding: 0 } h1 { font-size: 18px }
  h2 { font-size: 13px } h3 { font-size: 11px } h2, h3 { break-after: avoid } figure, tr { break-inside: avoid }
  figure { flex: 0 1 48% } footer { font-size: 9px } }
</style>"""


def head(title: str) -> str:
    """Everything up to the body's first element."""
    return f"{_HEAD}\n{tag('title', title)}</head><body>"


def tag(name: str, text: str) -> str:
    """One element."""
    return f"<{name}>{escape(text)}</{name}>"


def bullets(items: Sequence[str]) -> str:
    """A list, or nothing for no items."""
    return f"<ul>{''.join(tag('li', item) for item in items)}</ul>" if items else ""


def table(rows: Sequence[Iterable[str]]) -> str:
    """The first row is the heading. A cell that is a verdict has its colour."""
    cells = ("".join(_cell(cell) if index else tag("th", cell) for cell in row) for index, row in enumerate(rows))
    return f"<table>{''.join(f'<tr>{row}</tr>' for row in cells)}</table>"


def _cell(text: str) -> str:
    is_verdict = text in ("PASSED", "FAILED", "INCOMPLETE")
    return f'<td><span class="{text}">{text}</span></td>' if is_verdict else tag("td", text)


def figure(title: str, svg: str, *, wide: bool) -> str:
    """A plot under its title."""
    source = f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"
    return f'<figure class="{"wide" * wide}">{tag("h3", title)}<img alt="{escape(title)}" src="{source}"></figure>'
