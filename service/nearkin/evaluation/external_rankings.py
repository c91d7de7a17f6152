"""Reading and scoring rankings that were made elsewhere."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from nearkin.core import Doubles, Mask, Metadata, Offsets, ProgressCallback, Rows
from nearkin.errors import InputError
from nearkin.evaluation.dataset_reader import MATRIX_SUFFIXES, InputFile, RankedLists
from nearkin.evaluation.datasets import list_readers
from nearkin.evaluation.gallery_evaluation import merge_tied_neighbours
from nearkin.evaluation.ground_truth import GroundTruth
from nearkin.evaluation.id_resolution import (
    ABSENT,
    IdResolver,
    RankedIdResolver,
    RowNumberResolver,
    create_gallery_resolver,
    validate_unique_ids,
)
from nearkin.evaluation.inputs import EvaluationInputs, RankingSource, convert_array, convert_column
from nearkin.evaluation.item_matching import Match
from nearkin.evaluation.label_columns import format_cell
from nearkin.evaluation.matching import match_ground_truth
from nearkin.evaluation.metrics import Integers
from nearkin.evaluation.rank_matrices import PADDING, RankMatrix, validate_row_numbers
from nearkin.evaluation.scoring import TaskScores, score_task
from nearkin.evaluation.task import ProvidedQueries, Task
from nearkin.evaluation.truth_files import open_input, to_lists
from nearkin.formats.vectors import VectorFile, read_matrix, read_vectors
from nearkin.gallery.snapshot import Snapshot
from nearkin.models.evaluation import TruthOptions

_MATRIX_NAMES = ("ranks", "ranking", "rank", "indices", "I", "ids", "neighbors", "neighbours")
_NUMERIC_LINE = re.compile(r'[-+.eE\s,;|"]*\d[-+\d.eE\s,;|"]*')
_FORMATS_HINT = (
    "give lines of `query Q0 item rank score tag`, a table whose header is id,images, a directory with a "
    ".txt list for each query, or a matrix of row numbers"
)


@dataclass(frozen=True)
class NamedRanking:
    """A ranked list of item ids for each named query."""

    source: str
    lists: RankedLists


class ListRanker:
    """A `RankSource` over given lists of rows. A row that its list lacks has the rank ABSENT."""

    chunk_size = 1024

    def __init__(self, lists: Sequence[Rows], scores: Sequence[Doubles] | None, is_removed: Mask) -> None:
        self._lists, self._scores = lists, scores
        # ABSENT indexes the extra element: a listed id without a row still takes a rank.
        self._is_removed = np.append(is_removed, False)
        self._row_ranks = np.full(len(self._is_removed), ABSENT, np.int32)

    def compute_ranks(self, start: int, stop: int, offsets: Offsets, targets: Rows) -> NDArray[np.int32]:
        """Return the index of each target in the list of its query."""
        ranks = np.empty((1, len(targets)), np.int32)
        for query, rows in enumerate(self._lists[start:stop]):
            distinct_rows, first_ranks = np.unique(rows[~self._is_removed[rows]], return_index=True)
            self._row_ranks[distinct_rows] = first_ranks
            entries = slice(offsets[query], offsets[query + 1])
            ranks[0, entries] = self._row_ranks[targets[entries]]
            self._row_ranks[distinct_rows] = ABSENT
        return ranks

    def find_nearest_pairs(self, count: int) -> list[tuple[Integers, Integers, Doubles]]:
        """Return all the listed pairs, whatever `count`, with their negated scores."""
        if self._scores is None:
            raise InputError(
                "micro-AP compares scores across queries, and this ranking has none; give a table of "
                "query_id, reference_id and score, or --protocol trec for the other scores"
            )
        queries = np.repeat(np.arange(len(self._lists)), [*map(len, self._lists)])
        rows = np.concatenate(self._lists).astype(np.int64)
        is_kept = ~self._is_removed[rows]
        return [
            (queries[is_kept], rows[is_kept] % len(self._is_removed), -np.concatenate(self._scores)[is_kept])
        ]


def read_ranking(source: RankingSource) -> NamedRanking | RankMatrix:
    """Read the ranked lists at a path, in a mapping from query ids, or in a matrix of row numbers."""
    if isinstance(source, Mapping):
        lists = {
            format_cell(to_lists(query_id)): [*map(format_cell, convert_column(ids, "each list of ranking"))]
            for query_id, ids in source.items()
        }
        return _create_ranking("ranking", lists)
    if not isinstance(source, Path | str):
        return RankMatrix("ranking", validate_row_numbers(convert_array(source, "ranking"), "ranking"))

    file = open_input(source, "ranking", TruthOptions())
    suffix = file.path.suffix.lower()
    if suffix in (*MATRIX_SUFFIXES, ".mat"):
        matrix = validate_row_numbers(read_matrix(file.path, _MATRIX_NAMES), file.name)
        return RankMatrix(file.name, matrix, default_count_from=None if suffix == ".mat" else 0)
    if file.text_files:
        lines = {
            name[: -len(".txt")]: map(str.strip, text.splitlines()) for name, text in file.text_files.items()
        }
        return _create_ranking(file.name, {query_id: [*filter(None, ids)] for query_id, ids in lines.items()})
    for reader in list_readers():
        if (ranked_lists := reader.read_ranking(file)) is not None:
            return _create_ranking(file.name, ranked_lists)
    return _read_text_matrix(file)


def _create_ranking(source: str, lists: RankedLists) -> NamedRanking:
    if not any(lists.values()):
        raise InputError(f"{source} ranks no items; {_FORMATS_HINT}")
    return NamedRanking(source, lists)


def _read_text_matrix(file: InputFile) -> RankMatrix:
    """Text leaves it open whether a first column numbers the queries or holds their first hits."""
    if 2 * sum(bool(_NUMERIC_LINE.fullmatch(line)) for line in file.head) <= len(file.head):
        raise InputError(f"{file.name} is not a ranking; {_FORMATS_HINT}")
    table = read_vectors(file.path, layout="rows")
    matrix = validate_row_numbers(table.vectors, file.name)
    if table.metadata or table.ids is not None or (len(matrix) > 2 and (np.diff(matrix[:, 0]) == 1).all()):
        raise InputError(
            f"{file.name} may have a column of query numbers, or of something other than row numbers; "
            "save the bare matrix as .npy, or give a table of id and images"
        )
    return RankMatrix(file.name, matrix)


def score_ranking(
    ranking: NamedRanking | RankMatrix, inputs: EvaluationInputs, progress: ProgressCallback
) -> tuple[Task, TaskScores]:
    """Score the lists of `ranking` in their given order."""
    if inputs.options.views_by or inputs.options.protocol == "open_set":
        raise InputError("a ranking has neither views nor scores to threshold; evaluate the vectors instead")
    is_matrix = isinstance(ranking, RankMatrix)
    # The layout and the first row number that the user states apply to a matrix, and to nothing else.
    other_inputs = replace(inputs.with_options(count_from=None), layout=None) if is_matrix else inputs
    truth, snapshot, file = other_inputs.read_truth(), None, None
    # Lists of ids need a gallery only in place of ground truth.
    if inputs.gallery is not None and (is_matrix or truth is None):
        gallery = other_inputs.open_gallery(None, progress)
        snapshot = gallery.get_snapshot()
        if inputs.queries is not None or gallery.source_queries is not None:
            file = other_inputs.read_queries(gallery)
        truth = truth or other_inputs.get_neighbour_truth(file)

    scores = None
    if isinstance(ranking, RankMatrix):
        task, lists = _match_matrix(ranking, truth, snapshot, file, inputs)
    else:
        task, lists = _match_names(ranking, truth, snapshot, file, inputs.options)
        scores = [np.array([*ids.values()]) for ids in ranking.lists.values() if isinstance(ids, Mapping)]
    trial_scores = []
    for trial in task.list_trials():
        sources = trial.sources[trial.sources != ABSENT].tolist()
        source_scores = [scores[source] for source in sources] if scores else None
        ranker = ListRanker(
            [lists[source] for source in sources], source_scores, trial.hidden | trial.excluded
        )
        trial_scores.append(score_task(trial, ranker, 1, progress))
    return task, TaskScores.concatenate(trial_scores)


def _match_names(
    ranking: NamedRanking,
    truth: GroundTruth | None,
    snapshot: Snapshot | None,
    file: VectorFile | None,
    options: TruthOptions,
) -> tuple[Task, Mapping[int, Rows]]:
    """Return the task, and the ranked rows for each of its sources."""
    query_ids, ids = [*ranking.lists], [*dict.fromkeys(chain.from_iterable(ranking.lists.values()))]
    items: IdResolver = RankedIdResolver.from_ids(ids, "the ranked ids")
    lists = [*map(items.find_exact, ranking.lists.values())]
    provided = ProvidedQueries(len(query_ids), query_ids)
    if snapshot is not None:
        items = create_gallery_resolver(snapshot)
        rows = items.find_ids(ids)
        if (rows == ABSENT).all():
            raise items.create_mismatch_error(f"the ids in {ranking.source}", ids[0])
        lists, provided = (
            [rows[indexes] for indexes in lists],
            _add_metadata(query_ids, file, items, snapshot),
        )
    elif truth is not None and truth.judgments is None:
        # If any list ranks a query, the queries were in the gallery, and are positives for one another.
        is_unranked = items.find_names(query_ids) == ABSENT
        if not is_unranked.all():
            items = RankedIdResolver.from_ids([*ids, *compress(query_ids, is_unranked)], items.description)
            provided = replace(provided, copy_rows=items.find_exact(query_ids))

    if truth is not None and truth.judgments is not None:
        options = options.model_copy(update={"missing": options.missing and "count"})
    match = match_ground_truth(truth, items, snapshot, provided, options)
    match.validate_spelling(options)
    match.describe_surplus(options)
    if truth is None and snapshot is None:
        match.task.notes.append("Without a gallery or ground truth, only ranked items are known positives.")
    elif truth is not None and (unranked_ids := match.unanswered_ids):
        all_queries = ProvidedQueries(len(query_ids) + len(unranked_ids), [*query_ids, *unranked_ids])
        match = match_ground_truth(truth, items, snapshot, all_queries, options)
        match.task.sources[len(query_ids) :] = ABSENT
        match.task.notes.append(
            f"{len(unranked_ids):,} queries have no ranking (such as {unranked_ids[0]!r}) and score 0."
        )
    return replace(_get_list_task(match), missing_count=0), dict(enumerate(lists))


def _add_metadata(
    query_ids: Sequence[str], file: VectorFile | None, items: IdResolver, snapshot: Snapshot
) -> ProvidedQueries:
    """Give each query the metadata that it has among the gallery's queries, or else among its items."""
    if file is not None and file.metadata is not None:
        file_ids = file.ids or [*map(str, range(len(file.vectors)))]
        indexes = IdResolver.from_ids(file_ids, "the queries' ids").find_names(query_ids).tolist()
        if max(indexes) != ABSENT:
            metadata: list[Metadata] = [{} if index == ABSENT else file.metadata[index] for index in indexes]
            return ProvidedQueries(len(query_ids), query_ids, metadata)
    rows = items.find_ids(query_ids)
    metadata = [{} if row == ABSENT else snapshot.get_metadata(row) for row in rows.tolist()]
    return ProvidedQueries(len(query_ids), query_ids, metadata, rows)


def _match_matrix(
    matrix: RankMatrix,
    truth: GroundTruth | None,
    snapshot: Snapshot | None,
    file: VectorFile | None,
    inputs: EvaluationInputs,
) -> tuple[Task, Mapping[int, Rows]]:
    """Like `_match_names`. The numbers count the gallery's items, the given ids, or the rows of `truth`."""
    items, provided = _get_matrix_items(truth, snapshot, inputs), _get_matrix_queries(truth, file, inputs)
    item_count = items.item_count if items else len(truth.gallery_ids if truth else ())
    lists = matrix.to_lists(
        inputs.layout, inputs.options.count_from, provided.count if provided else None, item_count
    )
    if provided is not None:
        _validate_list_count(matrix.source, len(lists), provided.count)
    options = inputs.with_options(count_from=None).options
    if items is None:
        numbers = np.unique(lists[lists != PADDING])
        ranked_numbers = RowNumberResolver.from_ids([*map(str, numbers.tolist())], "the ranked row numbers")
        match = match_ground_truth(
            truth, ranked_numbers, None, provided, options.model_copy(update={"missing": None})
        )
        match.describe_surplus(options)
        rows = np.where(lists == PADDING, ABSENT, np.searchsorted(numbers, lists))
        return replace(_get_list_task(match), missing_count=0), dict(enumerate(rows))
    if lists.max() >= item_count:
        raise InputError(f"{matrix.source} ranks row {lists.max():,}, but there are {item_count:,} items")

    match = match_ground_truth(truth, items, snapshot, provided, options)
    match.validate_coverage(options)
    if surplus := match.describe_surplus(options):
        raise InputError(surplus)
    task = match.exclude_query_images()
    if task.protocol.name == "knn" and snapshot is not None and file is not None:
        task = merge_tied_neighbours(task, snapshot, snapshot.prepare_queries(file.vectors)) or task
    rows = _convert_positions(lists, items, task.excluded)
    if provided is not None:
        return task, dict(enumerate(rows))
    if len(rows) == items.row_count:
        rows = rows[task.sources]
    _validate_list_count(matrix.source, len(rows), len(task.sources))
    return task, {row: ranked[ranked != row] for row, ranked in zip(task.sources.tolist(), rows, strict=True)}


def _get_matrix_items(
    truth: GroundTruth | None, snapshot: Snapshot | None, inputs: EvaluationInputs
) -> IdResolver | None:
    """Return the items that a matrix counts. Return None if they are only known by their numbers."""
    if snapshot is not None:
        return create_gallery_resolver(snapshot)
    if inputs.queries is not None:
        raise InputError("a rank matrix is scored as it stands; name its queries with --query-ids alone")
    if inputs.build.get("ids") is not None:
        ids = inputs.read_ids(inputs.build["ids"])
        validate_unique_ids(ids, "the list of ids")
        return IdResolver.from_ids(ids, "the given ids")
    if truth is None:
        raise InputError("a rank matrix has no labels; give --truth, or a gallery, or names with --ids")
    return None if truth.judgments else RowNumberResolver.from_ids([*map(str, range(len(truth)))], "the rows")


def _get_matrix_queries(
    truth: GroundTruth | None, file: VectorFile | None, inputs: EvaluationInputs
) -> ProvidedQueries | None:
    """Return the queries that a matrix has lists for. Return None if they are labelled gallery items."""
    if file is not None:
        return ProvidedQueries(len(file.vectors), file.ids, file.metadata)
    ids = None if inputs.query_ids is None else inputs.read_ids(inputs.query_ids)
    metadata = inputs.read_query_metadata()
    if ids and metadata and len(ids) != len(metadata):
        raise InputError(f"there are {len(metadata):,} query labels for {len(ids):,} ids; give one for each")
    queries = ids or metadata or (truth.judgments if truth else None)
    return ProvidedQueries(len(queries), ids, metadata) if queries else None


def _get_list_task(match: Match) -> Task:
    """The official scorers of the other protocols take a list as it stands."""
    return match.exclude_query_images() if match.task.protocol.queries_are_images else match.task


def _validate_list_count(source: str, list_count: int, query_count: int) -> None:
    if list_count != query_count:
        raise InputError(
            f"{source} has {list_count:,} lists, for {query_count:,} queries; give one for each, in order, "
            "or name their queries with --query-ids"
        )


def _convert_positions(lists: Rows, items: IdResolver, excluded: Mask) -> Rows:
    """Convert positions to rows. Lists that would hold an excluded item count within the gallery's split."""
    rows, split_rows = items.live_rows, items.live_rows[~excluded[items.live_rows]]
    if lists.max() < len(split_rows) and excluded[rows[lists[lists != PADDING]]].any():
        rows = split_rows
    return np.append(rows, ABSENT)[lists].astype(np.int32)
