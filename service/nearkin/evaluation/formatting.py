"""Reports as terminal tables, CSV, Markdown and LaTeX, and search results in the formats of other scorers."""

import csv
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TextIO, cast
from urllib.parse import quote

import numpy as np
from rich import box
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from nearkin.evaluation.reports import (
    Change,
    ComparedRow,
    Comparison,
    EvaluatedGallery,
    OpenSet,
    Report,
    RerankSettings,
    Scores,
    Tuning,
)
from nearkin.rerank.settings import Rerank

type SearchResults = Iterable[tuple[str, Sequence[tuple[str, float]]]]
"""Each query's name, and its hits as (id, distance), best first."""

_FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
_SAFE_NEGATIVE = re.compile(r"-[\w./-]*")
_NAME_COLUMN_COUNT = 2
_LATEX_ESCAPES = {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
_LATEX_ESCAPES |= {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "]": "{]}",
    "*": "{*}",
}
_LATEX_ESCAPES |= {character: "\\" + character for character in "&%$#_{}"}


def describe_settings(rerank: RerankSettings) -> str:
    """Name a method with its settings, such as `gallery k1=20 k2=6 lambda=0.3`."""
    settings = (f"{name}={str(value).lower()}" for name, value in rerank.items() if name != "method")
    return " ".join([rerank["method"], *settings])


def render_report(report: Report) -> RenderableType:
    """Lay a report out for `rich.print`, in per cent."""
    names = _list_score_names(report)
    table = _create_table(["", "", *names, "queries"], text_column_count=2)
    for subset in report.baseline:
        for index, (side, scores) in enumerate(_list_sides(report.baseline, report.reranked, subset)):
            label = "ranking" if report.gallery is None else side
            cells = [_format_percent(scores[name]) for name in names]
            table.add_row("" if index else subset, label, *cells, f"{scores['queries']:,}")
    header_lines = [f"Protocol: {report.protocol}"]
    if report.metric:
        header_lines[0] += f", metric {report.metric}"
    files = [f"{role.replace('_', ' ')} {name}" for role, name in report.files if name]
    if files:
        header_lines.append(f"Files: {', '.join(files)}")
    if report.labels_from:
        header_lines.append(f"Labels: from {report.labels_from}")
    if any(name.startswith("map") for name in names):
        header_lines.append(f"AP: {report.ap_formula}")
    if report.gallery is not None:
        header_lines += [
            *_describe_gallery(report.gallery),
            f"Re-ranking: {describe_settings(report.rerank)}",
        ]
    footer_lines = [
        f"{subset}: {_describe_change(change)}" for subset, change in (report.change or {}).items()
    ]
    if report.change is None:
        footer_lines = [
            f"{subset}: {count:,} skipped (no positives)" for subset, count in report.skipped.items() if count
        ]
    if report.open_set is not None:
        footer_lines = _describe_open_set(report.open_set)
    parts: list[RenderableType] = [
        *map(_create_text, header_lines),
        table,
        *map(_create_text, footer_lines),
        *(_create_text(note, "yellow") for note in report.notes),
    ]
    if report.per_query:
        parts.append(_create_query_table(report))
    return Group(*parts)


def render_tuning(tuning: Tuning) -> RenderableType:
    """Lay a tuning out for `rich.print`: the grid, then the result, where the terminal leaves it in view."""
    table = _create_table(["settings", tuning.score, "fold 1", "fold 2", "to best"], text_column_count=1)
    for trial in tuning.grid:
        cells = [
            _format_percent(value) for value in (trial.score, *trial.folds, trial.score - tuning.best.score)
        ]
        label = describe_settings(trial.rerank) + " (default)" * (trial == tuning.default)
        table.add_row(label, *cells, style="bold" if trial == tuning.best else None)
    header_lines = [
        f"Protocol: {tuning.protocol} ({tuning.subset}), metric {tuning.metric}",
        *_describe_gallery(tuning.gallery),
    ]
    folds = [
        f"Fold {number} ({fold.queries:,} queries, split by {tuning.split}): "
        f"{_format_percent(fold.baseline)} to {_format_percent(fold.score)} with the other fold's winner, "
        f"{describe_settings(fold.rerank)}"
        for number, fold in enumerate(tuning.folds, 1)
    ]
    headline = (
        f"Held-out {tuning.score}: {_format_percent(tuning.held_out)}, against "
        f"{_format_percent(tuning.baseline)} without re-ranking and {_format_percent(tuning.default.score)} "
        "with the default"
    )
    outcome = "now the gallery's default" if tuning.applied else "--apply makes it the gallery's default"
    return Group(
        *map(_create_text, header_lines),
        table,
        *map(_create_text, folds),
        _create_text(headline, "bold"),
        _create_text(_describe_change(tuning.change)),
        _create_text(f"Winner: {describe_settings(tuning.best.rerank)} ({outcome})", "bold"),
        *(_create_text(note, "yellow") for note in tuning.notes),
    )


def write_report_csv(out: TextIO, report: Report) -> None:
    """Write a row of means for each subset and side, and then each query's, if the report has them."""
    names = _list_score_names(report)
    rows: list[list[Any]] = [["protocol", "query", "subset", "ranking", "rerank", *names, "queries"]]
    parts = [("", report.baseline, report.reranked)]
    parts += [(query.name, query.baseline, query.reranked) for query in report.per_query or []]
    for name, baseline, reranked in parts:
        for subset in baseline:
            for side, scores in _list_sides(baseline, reranked, subset):
                rerank = "none" if side == "baseline" else describe_settings(report.rerank)
                values = [scores[score] for score in names]
                rows.append([report.protocol, name, subset, side, rerank, *values, scores.get("queries", 1)])
    _write_csv(out, rows)


def write_tuning_csv(out: TextIO, tuning: Tuning) -> None:
    """Write the grid, best first."""
    keys = [field.alias or name for name, field in Rerank.model_fields.items()]
    rows = [[*map(trial.rerank.get, keys), trial.score, *trial.folds] for trial in tuning.grid]
    _write_csv(out, [[*keys, tuning.score, "fold_1", "fold_2"], *rows])


def write_submission(out: TextIO, results: SearchResults) -> None:
    """Write a Google Landmarks submission."""
    rows = ([_escape_token(query), " ".join(_escape_token(id) for id, _ in hits)] for query, hits in results)
    writer = csv.writer(out, lineterminator="\n")
    writer.writerow(["id", "images"])
    writer.writerows(rows)


def write_trec_run(out: TextIO, results: SearchResults, tag: str = "nearkin") -> None:
    """Write a TREC run, whose score is minus the distance.

    trec_eval orders by score alone, may read it as a float32, and breaks ties by name. So a score that would
    not fall below the one before is lowered to the next float32.
    """
    for query, hits in results:
        ceiling = np.float32(np.inf)
        for rank, (id, distance) in enumerate(hits, 1):
            ceiling = min(np.float32(0 - distance), np.nextafter(ceiling, np.float32(-np.inf)))
            out.write(f"{_escape_token(query)} Q0 {_escape_token(id)} {rank} {ceiling:.9g} {tag}\n")


def _escape_token(name: str) -> str:
    """Escape a name into one word that starts no formula and no comment. Matching names undoes that."""
    is_unsafe = name.startswith((*_FORMULA_PREFIXES, "#")) and not _SAFE_NEGATIVE.fullmatch(name)
    if not is_unsafe and len(name.split()) == 1 and name == name.strip():
        return name
    return re.sub(r"^[-=+@#]|[\s%]", lambda match: quote(match[0]).replace("-", "%2D"), name)


def _write_csv(out: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    """Write rows as CSV. Text that starts like a formula gets an apostrophe, so no spreadsheet runs it."""
    csv.writer(out, lineterminator="\n").writerows(
        [f"'{cell}" if isinstance(cell, str) and cell.startswith(_FORMULA_PREFIXES) else cell for cell in row]
        for row in rows
    )


def _list_score_names(report: Report) -> list[str]:
    return [name for name in next(iter(report.baseline.values())) if name != "queries"]


def _list_sides(
    baseline: Mapping[str, Scores], reranked: Mapping[str, Scores] | None, subset: str
) -> list[tuple[str, dict[str, Any]]]:
    sides = (("baseline", baseline), ("reranked", reranked))
    return [(side, cast(dict[str, Any], scores[subset])) for side, scores in sides if scores is not None]


def _create_query_table(report: Report) -> Table:
    name = _list_score_names(report)[0]
    sides = ["baseline"]
    if report.reranked:
        sides.append("reranked")
    table = _create_table(["query", "subset", *(f"{side} {name}" for side in sides)], text_column_count=2)
    for query in report.per_query or []:
        for subset in query.baseline:
            cells = (
                _format_percent(scores[name])
                for _, scores in _list_sides(query.baseline, query.reranked, subset)
            )
            table.add_row(_create_text(query.name), subset, *cells)
    return table


def _create_table(headers: Sequence[str], text_column_count: int) -> Table:
    """Make an empty table whose first `text_column_count` columns are text, and the others numbers."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, padding=(0, 0, 0, 1))
    for index, header in enumerate(headers):
        table.add_column(
            _create_text(header), justify="left" if index < text_column_count else "right", overflow="fold"
        )
    return table


def _describe_gallery(gallery: EvaluatedGallery) -> list[str]:
    return [
        f"Gallery: {gallery.size:,} items, version {gallery.version}, "
        f"served recall@10 {gallery.served_recall:.3f}",
        f"Its default: {describe_settings(gallery.defaults)} ({gallery.reason})",
    ]


def _describe_open_set(open_set: OpenSet) -> list[str]:
    served = (
        f"The served threshold for {rate.asked:.0%} false alarms gave {_format_percent(rate.false_alarms)}%, "
        f"and found {_format_percent(rate.found)}%"
        for rate in open_set.served
    )
    counts = f"{open_set.known:,} known queries and {open_set.strangers:,} impostors"
    return [f"{open_set.identities:,} identities are enrolled; {counts}", *served]


def _describe_change(change: Change) -> str:
    return (
        f"{change.score} {100 * change.difference:+.2f} (95% interval {100 * change.low:+.2f} to "
        f"{100 * change.high:+.2f}); {change.gained:,} queries gained, {change.lost:,} lost, "
        f"{change.skipped:,} skipped"
    )


def _format_percent(value: float | None) -> str:
    """Show a fraction in per cent, to two places."""
    if value is None:
        return "-"
    return f"{100 * value:.2f}"


def _create_text(text: str, style: str = "") -> Text:
    """Wrap users' text so that it is not read as markup, and sends no control codes to the terminal."""
    return Text("".join(character if character.isprintable() else "�" for character in text), style)


class _Cell(NamedTuple):
    text: str
    is_best: bool = False


def render_comparison(comparison: Comparison) -> RenderableType:
    """Make a table for `rich.print`, in per cent, with the best of each score in bold."""
    header, rows = _create_cells(comparison)
    table = _create_table(header, text_column_count=_NAME_COLUMN_COUNT)
    for row in rows:
        table.add_row(*(_create_text(cell.text, "bold" if cell.is_best else "") for cell in row))
    notes = (_create_text(note, "yellow") for note in comparison.notes)
    return Group(table, _create_text(_create_caption(comparison)), *notes)


def write_markdown(out: TextIO, comparison: Comparison) -> None:
    """Write a GitHub-flavoured table, with its caption and notes below."""
    header, rows = _create_cells(comparison)
    alignment = ["---"] * _NAME_COLUMN_COUNT + ["---:"] * (len(header) - _NAME_COLUMN_COUNT)
    body = [_format_cells(row, _escape_markdown, "**{}**") for row in rows]
    for cells in ([*map(_escape_markdown, header)], alignment, *body):
        out.write(f"| {' | '.join(cells)} |\n")
    out.write(f"\n{_escape_markdown(' '.join([_create_caption(comparison), *comparison.notes]))}\n")


def write_latex(out: TextIO, comparison: Comparison) -> None:
    """Write a `tabular` with the rules of the booktabs package, and its caption and notes as comments."""
    header, rows = _create_cells(comparison)
    columns = "l" * _NAME_COLUMN_COUNT + "r" * (len(header) - _NAME_COLUMN_COUNT)
    body = [_format_cells(row, _escape_latex, r"\textbf{{{}}}") for row in rows]
    head, *lines = (" & ".join(cells) + r" \\" for cells in ([*map(_escape_latex, header)], *body))
    comments = [f"% {_create_text(text)}" for text in (_create_caption(comparison), *comparison.notes)]
    table = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", head, r"\midrule", *lines, r"\bottomrule"]
    out.write("\n".join([*comments, *table, r"\end{tabular}", ""]))


def write_comparison_csv(out: TextIO, comparison: Comparison) -> None:
    """Write a line for each row and subset, with all scores as fractions."""
    names = list(_get_scores(comparison.rows[0], next(iter(comparison.rows[0].scores))))
    lines: list[list[Any]] = [["protocol", "name", "rerank", "subset", *names, "difference", "low", "high"]]
    for row in comparison.rows:
        for subset in row.scores:
            change = (row.change or {}).get(subset)
            interval: list[float | None] = [None] * 3
            if change is not None:
                interval = [change.difference, change.low, change.high]
            values = _get_scores(row, subset).values()
            lines.append([comparison.protocol, row.name, _describe_method(row), subset, *values, *interval])
    _write_csv(out, lines)


def _create_cells(comparison: Comparison) -> tuple[list[str], list[list[_Cell]]]:
    """All scores of a single subset, or else the main score of each subset, as papers give them."""
    subsets = [subset for subset, scores in comparison.rows[0].scores.items() if scores["queries"]]
    header = ["features", "re-ranking"]
    rows = [[_Cell(row.name), _Cell(_describe_method(row))] for row in comparison.rows]
    for subset in subsets:
        prefix, names = f"{subset} ", [comparison.score]
        if len(subsets) == 1:
            prefix, names = (
                "",
                [name for name in _get_scores(comparison.rows[0], subset) if name != "queries"],
            )
        for name in names:
            header.append(prefix + name)
            values = [_get_scores(row, subset)[name] for row in comparison.rows]
            for cells, value in zip(rows, values, strict=True):
                cells.append(
                    _Cell(_format_percent(value), _format_percent(value) == _format_percent(max(values)))
                )
            if name == comparison.score:
                header.append("change [95%]")
                for cells, row in zip(rows, comparison.rows, strict=True):
                    cells.append(_Cell(_format_interval(row, subset)))
    return header, rows


def _get_scores(row: ComparedRow, subset: str) -> dict[str, Any]:
    return cast(dict[str, Any], row.scores[subset])


def _describe_method(row: ComparedRow) -> str:
    if row.rerank is None:
        return "as ranked"
    return describe_settings(row.rerank)


def _format_interval(row: ComparedRow, subset: str) -> str:
    if row.change is None:
        return ""
    change = row.change[subset]
    return f"{100 * change.difference:+.2f} [{100 * change.low:+.2f}, {100 * change.high:+.2f}]"


def _create_caption(comparison: Comparison) -> str:
    queries = max(scores["queries"] for scores in comparison.rows[0].scores.values())
    return (
        f"Protocol {comparison.protocol}, {queries:,} queries, in per cent. "
        f"The change is in {comparison.score} from the first row, with its paired bootstrap interval."
    )


def _format_cells(row: list[_Cell], escape: Callable[[str], str], bold: str) -> list[str]:
    return [bold.format(escape(cell.text)) if cell.is_best else escape(cell.text) for cell in row]


def _escape_markdown(text: str) -> str:
    # A bracket is harmless unless a link's address follows, and so is an underscore within a word.
    return re.sub(r"[\\`*<>|&~$]|(?<=\])[(\[]|\b_|_\b", r"\\\g<0>", _create_text(text).plain)


def _escape_latex(text: str) -> str:
    escaped = "".join(_LATEX_ESCAPES.get(character, character) for character in _create_text(text).plain)
    return re.sub(r"-(?=\d+\.\d\d\b)", "$-$", escaped)
