"""The qrels and runs of trec_eval, and BEIR's qrels (Thakur et al., NeurIPS 2021)."""

import re
from collections.abc import Iterable, Iterator, Sequence

from nearkin.errors import InputError
from nearkin.evaluation.dataset_reader import (
    DatasetReader,
    InputFile,
    RankedLists,
    parse_number,
    sort_by_score,
)
from nearkin.evaluation.ground_truth import GroundTruth
from nearkin.evaluation.protocols import MAX_GRADE
from nearkin.formats.text_files import read_lines

_QRELS_LINE, _RUN_LINE = "query 0 item relevance", "query Q0 item rank score tag"
_ITERATION = re.compile(r"Q0|[\d.]+", re.IGNORECASE)
_NUMBER = re.compile(r"[-+\d.eE]+")


class Trec(DatasetReader):
    """Qrels give a whole-number relevance for pairs of a query and an item. A run gives scores."""

    columns = ("corpus_id", "query_id", "score")

    def read_truth(self, file: InputFile) -> GroundTruth | None:
        """Read qrels as lines, as BEIR's table, or as `{query: {item: relevance}}`."""
        head, document = _split_lines(file.head, 4), file.document
        if head and all(len(fields) == 4 and _ITERATION.fullmatch(fields[1]) for fields in head):
            lines = _iter_fields(file, _QRELS_LINE)
            return _parse_qrels(((query, item, relevance) for query, _, item, relevance in lines), file.name)
        if file.has_columns(*self.columns):
            columns = (file.columns[name] for name in ("query_id", "corpus_id", "score"))
            return _parse_qrels(zip(*columns, strict=True), file.name)
        if not isinstance(document, dict) or file.is_tabular:
            return None
        if document and all(isinstance(row, dict) for row in document.values()):
            return _parse_qrels(
                ((query, *pair) for query, row in document.items() for pair in row.items()), file.name
            )
        return None

    def read_ranking(self, file: InputFile) -> RankedLists | None:
        """Read a run. As in trec_eval, the order comes from the scores and never from the rank field."""
        head = _split_lines(file.head, 6)
        if not head or len(head[0]) != 6 or file.columns:
            return None
        # Six numbers on a line are a rank matrix, unless the second and the last are constant.
        if (
            all(map(_NUMBER.fullmatch, head[-1]))
            and len({(fields[1], fields[-1]) for fields in head if len(fields) > 1}) > 1
        ):
            return None
        lines = _iter_fields(file, _RUN_LINE)
        return sort_by_score(((query, item, score) for query, _, item, _, score, _ in lines), file.name)


def _split_lines(lines: Sequence[str], field_count: int) -> list[list[str]]:
    """Split at white space or, where that does not give `field_count` fields, as a spreadsheet saves them."""
    rows = []
    for line in lines:
        fields = line.split()
        if len(fields) != field_count:
            fields = [field.strip(' "') for field in re.split("[,;\t]", line)]
        if any(fields) and not line.startswith("#"):
            rows.append(fields)
    return rows


def _iter_fields(file: InputFile, line_format: str) -> Iterator[list[str]]:
    field_count = len(line_format.split())
    for fields in _split_lines(read_lines(file.path), field_count):
        if len(fields) != field_count:
            raise InputError(
                f"{file.name} has the line {' '.join(fields)[:80]!r}; give lines of `{line_format}`"
            )
        yield fields


def _parse_qrels(rows: Iterable[tuple[object, ...]], source: str) -> GroundTruth:
    """Parse (query, item, relevance) rows. An item of relevance below 1 is an ordinary negative."""
    relevances: dict[str, dict[str, float]] = {}
    for query, item, text in (map(str, row) for row in rows):
        relevance = parse_number({"True": "1", "False": "0"}.get(text, text))
        if not relevance.is_integer() or relevance > MAX_GRADE:
            raise InputError(
                f"{source} gives {item[:80]!r} the relevance {text[:40]!r}; give a whole number up to "
                f"{MAX_GRADE}"
            )
        if relevances.setdefault(query, {}).setdefault(item, relevance) != relevance:
            raise InputError(
                f"{source} judges {item[:80]!r} in two ways for the query {query[:80]!r}; keep one"
            )
    grades = {
        query: {item: int(relevance) for item, relevance in row.items() if relevance > 0}
        for query, row in relevances.items()
    }
    return GroundTruth.from_grades(source, "trec", grades)
