"""The task for labelled items: a query's positives are the gallery items with its label."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self
from unicodedata import normalize

import numpy as np

from nearkin.core import Mask, Rows
from nearkin.errors import InputError
from nearkin.evaluation.ground_truth import JUNK_IDENTITY, GroundTruth, select_texts
from nearkin.evaluation.id_resolution import ABSENT
from nearkin.evaluation.item_matching import Match, ResolvedTruth
from nearkin.evaluation.label_columns import CAMERA_COLUMNS, IDENTITY_COLUMNS, format_cell
from nearkin.evaluation.metrics import Integers, compute_offsets
from nearkin.evaluation.protocols import EASY, PROTOCOLS
from nearkin.evaluation.splits import Roles
from nearkin.evaluation.task import ProvidedQueries, TargetLists, Targets, Task
from nearkin.models.evaluation import TruthOptions, split_commas

_NO_VALUE = 0
"""The code of an empty label or camera."""


@dataclass(frozen=True)
class LabelledQueries:
    """The labels of the provided queries."""

    provided: ProvidedQueries
    table: GroundTruth
    """A row for each query."""
    entries: Rows
    """Each query's entry in the items' ground truth, or ABSENT."""
    is_unknown: Mask
    """The queries that have neither an entry nor labels of their own."""

    @classmethod
    def from_table(cls, provided: ProvidedQueries, table: GroundTruth) -> Self:
        """Label queries that have no entries with their own `table`."""
        return cls(provided, table, np.full(provided.count, ABSENT, np.int32), np.zeros(provided.count, bool))


def match_labels(
    resolved: ResolvedTruth,
    roles: Roles | None,
    queries: LabelledQueries | None,
    distractor_labels: set[str],
    options: TruthOptions,
) -> Match:
    """Create the task. Without `queries`, the queries are gallery items."""
    truth, items, rows, notes = resolved.truth, resolved.items, resolved.rows, resolved.notes
    protocol, is_present = PROTOCOLS[truth.protocol], resolved.is_present
    no_labels = {"", *distractor_labels}
    if truth.has_identities or protocol.has_identities:
        no_labels.add(JUNK_IDENTITY)
    is_gallery = np.ones(len(truth), bool) if roles is None else roles.is_gallery.copy()
    if queries is None:
        is_labelled = np.array([label not in no_labels for label in truth.labels])
        entries = _select_item_queries(resolved, roles, is_labelled | protocol.is_open_set)
        query_table, sources = truth.select_rows(entries.tolist()), rows[entries]
        query_ids = select_texts(items.ids, sources.tolist())
    else:
        entries, query_table = queries.entries, queries.table
        sources = np.arange(len(entries), dtype=np.int32)
        query_ids = [*(queries.provided.ids or map(str, sources))]
        # A query's own entry is a positive for the others only if it is a gallery item too.
        known_entries = entries[entries != ABSENT]
        is_gallery[known_entries] &= is_present[known_entries]

    all_labels = ["" if label in no_labels else label for label in (*truth.labels, *query_table.labels)]
    labels, query_labels = _encode_values(all_labels, resolved, "labels", options)
    if queries is not None and not (protocol.uses_cameras and truth.cameras):
        entries = _identify_gallery_items(resolved, queries, labels, query_labels)
    cameras, query_cameras = _encode_cameras(resolved, query_table, entries, options)
    is_member = is_expected = is_gallery & (labels != _NO_VALUE)
    if options.missing == "ignore" or protocol.is_open_set:
        is_member = is_expected & is_present
    is_positive = is_member & np.isin(labels, query_labels)
    unlisted_rows = items.list_other_rows(rows)
    hidden, excluded = _find_unranked_rows(resolved, is_gallery, is_member, unlisted_rows, options)

    view_groups = _group_views(query_table, queries, split_commas(options.views_by))
    for group in view_groups:
        # A query ignores the gallery items that are its own views, so all of them get one camera.
        view_entries = entries[group][entries[group] != ABSENT]
        if len(group) > 1 and (is_member & is_present)[view_entries].any():
            if (query_cameras[group] > 0).any() and len(set(query_cameras[group])) > 1:
                raise InputError(
                    f"the views of {query_ids[group[0]]!r} are gallery items from several cameras, so it "
                    "would find itself; add camera to --views-by, or give queries that are not in the gallery"
                )
            cameras[view_entries] = query_cameras[group] = cameras[view_entries[0]]

    members = np.flatnonzero(is_member)
    members = members[np.argsort(labels[members], kind="stable")]
    class_sizes = np.bincount(labels[members], minlength=max(labels.max(), query_labels.max(initial=0)) + 1)
    classes = Targets(compute_offsets(class_sizes), rows[members], np.full(len(members), EASY))
    task = Task(
        protocol,
        TargetLists(query_labels, classes, query_cameras, cameras[members]),
        query_ids,
        sources,
        sources_are_rows=queries is None,
        hidden=hidden,
        excluded=excluded,
        cameras=query_table.cameras,
        missing_count=int((is_positive & ~is_present).sum()),
        label_column=truth.label_column,
        notes=notes,
    )
    match = Match(
        _merge_views(task, view_groups), resolved, is_expected, int(is_positive.sum()), unlisted_rows
    )
    if queries is None:
        return match
    if (query_labels == _NO_VALUE).any():
        example = query_ids[query_labels.argmin()]
        notes.append(f"{(query_labels == _NO_VALUE).sum():,} queries (such as {example!r}) have no label.")
    if item_query_count := (is_present & is_gallery)[entries[entries != ABSENT]].sum():
        notes.append(f"{item_query_count:,} queries are gallery items, which their own rankings leave out.")
    return _add_unmatched_queries(match, roles, queries, query_ids, options)


def _encode_values(
    values: Sequence[str], resolved: ResolvedTruth, subject: str, options: TruthOptions
) -> list[Integers]:
    """Number the `values` of the entries followed by those of the queries, and return the two parts.

    Only the user can tell whether Cat is cat.
    """
    item_values = {value for value, is_item in zip(values, resolved.is_present, strict=False) if is_item}
    codes, first_spellings, similar_pairs = {"": _NO_VALUE}, dict[str, str](), []
    for value in filter(None, dict.fromkeys(values)):
        folded = " ".join(normalize("NFKC", value).casefold().split())
        other = first_spellings.setdefault(folded.removesuffix(".0").rstrip(". ").lstrip("0"), value)
        codes[value] = codes[other] if other != value and options.similar_labels == "same" else len(codes)
        if other != value and options.similar_labels is None:
            if other.lstrip("0") != value.lstrip("0") or not {other, value} <= item_values:
                raise InputError(
                    f"the {subject} {other!r} and {value!r} look alike; spell them in one way, "
                    "or give --similar-labels same or --similar-labels different"
                )
            similar_pairs.append(f"The {subject} {other!r} and {value!r} look alike, but count as different.")
    resolved.notes.extend(similar_pairs[:1])
    return np.split(np.fromiter(map(codes.__getitem__, values), np.int64, len(values)), [len(resolved.rows)])


def _encode_cameras(
    resolved: ResolvedTruth, query_table: GroundTruth, entries: Rows, options: TruthOptions
) -> tuple[Integers, Integers]:
    """Number the cameras of the entries and of the queries, whose own entries are `entries`.

    Without a camera, an item gets a negative code that only the item itself has as a query.
    """
    truth = resolved.truth
    cameras, query_cameras = -1 - np.arange(len(truth)), -1 - entries.astype(np.int64)
    if truth.cameras is None or not PROTOCOLS[truth.protocol].uses_cameras:
        return cameras, query_cameras
    if unknown_count := sum(
        bool(label) and not camera for label, camera in zip(truth.labels, truth.cameras, strict=True)
    ):
        resolved.notes.append(f"{unknown_count:,} items have no camera, so they count for every query.")
    all_cameras = [*truth.cameras, *(query_table.cameras or [""] * len(entries))]
    codes, query_codes = _encode_values(all_cameras, resolved, "cameras", options)
    return np.where(codes, codes, cameras), np.where(query_codes, query_codes, query_cameras)


def _find_unranked_rows(
    resolved: ResolvedTruth, is_gallery: Mask, is_member: Mask, unlisted_rows: Rows, options: TruthOptions
) -> tuple[Mask, Mask]:
    """Return the masks of the hidden and of the excluded rows, and note them and the distractors."""
    items, protocol = resolved.items, PROTOCOLS[resolved.truth.protocol]
    is_junk = np.array([label == JUNK_IDENTITY for label in resolved.truth.labels]) & protocol.uses_cameras
    hidden, excluded = (
        items.create_mask(resolved.rows[is_junk]),
        items.create_mask(resolved.rows[~is_gallery]),
    )
    if options.unlisted == "ignore" or (protocol.draw_count and not options.unlisted):
        excluded[unlisted_rows] = True
    distractor_count = items.item_count - (hidden | excluded).sum() - (is_member & resolved.is_present).sum()
    for count, remark in (
        (distractor_count, "have no label: they are distractors"),
        ((hidden & ~excluded).sum(), "have identity -1, and are left out of every ranking"),
        (excluded.sum(), "are not in the gallery's split, and take no part"),
    ):
        if count:
            resolved.notes.append(f"{count:,} of the {items.item_count:,} items {remark}.")
    return hidden, excluded


def _select_item_queries(resolved: ResolvedTruth, roles: Roles | None, is_eligible: Mask) -> Rows:
    """Return the entries of the gallery items that are the queries, in the gallery's order."""
    source, is_query = resolved.truth.source, resolved.is_present & is_eligible
    if roles is not None:
        is_query &= roles.is_query
        if not is_query.any():
            raise InputError(
                f"none of the queries of {source} is a gallery item; give their vectors with --queries, or "
                "make other items the queries with --query-split"
            )
    if PROTOCOLS[resolved.truth.protocol].draw_count and roles is None:
        resolved.notes.append(
            "No queries were given, so they are the items that a draw leaves out of the gallery."
        )
    elif roles is None or (is_query & roles.is_gallery).any():
        resolved.notes.append(
            "No queries were given, so each labelled gallery item is one, against all the others."
        )
    elif absent_count := (roles.is_query & ~resolved.is_present).sum():
        resolved.notes.append(f"{absent_count:,} queries of {source} have no vector, and are left out.")
    entries = np.flatnonzero(is_query).astype(np.int32)
    return entries[np.argsort(resolved.rows[entries])]


def _identify_gallery_items(
    resolved: ResolvedTruth, queries: LabelledQueries, labels: Integers, query_labels: Integers
) -> Rows:
    """Return each query's entry: a gallery item's if it has that item's label, and its id or vector."""
    provided, entries = queries.provided, queries.entries
    rows = np.full(provided.count, ABSENT, np.int32)
    if provided.ids is not None and resolved.items.has_names:
        rows = resolved.items.find_exact(provided.ids)
    if provided.copy_rows is not None:
        rows = np.where(rows == ABSENT, provided.copy_rows, rows)
    item_entries = resolved.find_entries(rows)
    is_same = (item_entries != ABSENT) & (labels[item_entries] == query_labels) & ~queries.is_unknown
    return np.where(is_same & ((entries == ABSENT) | ~resolved.is_present[entries]), item_entries, entries)


def _add_unmatched_queries(
    match: Match,
    roles: Roles | None,
    queries: LabelledQueries,
    query_ids: Sequence[str],
    options: TruthOptions,
) -> Match:
    """Record the provided queries that the table lacks, and the table's queries that were not provided."""
    resolved, known_entries = match.resolved, queries.entries[queries.entries != ABSENT]
    is_unanswered = np.ones(len(resolved.rows), bool) if roles is None else roles.is_query.copy()
    is_unanswered[known_entries] = False
    if (
        roles is not None
        and len(known_entries)
        and roles.is_query[known_entries].all()
        and not roles.is_query.all()
    ):
        unanswered = np.flatnonzero(is_unanswered & ~roles.is_gallery).tolist()
        match = replace(match, unanswered_ids=select_texts(resolved.ids, unanswered))
    if not queries.is_unknown.any():
        return match
    unused_entries = np.flatnonzero(is_unanswered & ~resolved.is_present)
    cause = (
        f"{queries.is_unknown.sum():,} of the {len(query_ids):,} queries are not in {resolved.truth.source} "
        f"(such as {query_ids[int(queries.is_unknown.argmax())]!r})"
    )
    if match.task.protocol.is_open_set:
        raise InputError(
            f"{cause}; give each query a row, and an impostor an identity that the gallery lacks, or none"
        )
    if len(unused_entries):
        cause += f", and {resolved.ids[unused_entries[0]]!r} there matches nothing"
    if not options.unlisted and (len(unused_entries) or queries.is_unknown.mean() > 0.5):
        return replace(match, query_error=f"{cause}; give --unlisted ignore to score the others")
    return match


def _group_views(
    table: GroundTruth, queries: LabelledQueries | None, names: Sequence[str]
) -> list[list[int]]:
    """Group the queries that have equal values in the columns `names`. One that lacks a value stays alone."""
    metadata = (queries.provided.metadata if queries else None) or ()
    columns = []
    for name in names:
        column = table.fields.get(name)
        if column is None and name in (table.label_column, "label", *IDENTITY_COLUMNS):
            column = table.labels
        if column is None and name in CAMERA_COLUMNS:
            column = table.cameras
        if column is None and any(name in fields for fields in metadata):
            column = [format_cell(fields.get(name)) for fields in metadata]
        if column is None:
            raise InputError(
                f"--views-by names {name!r:.80}, which neither the ground truth nor the queries have"
            )
        columns.append(column)
    groups: dict[tuple[str, ...] | int, list[int]] = {}
    for query, values in enumerate(zip(*columns, strict=True)):
        groups.setdefault(values if all(values) else query, []).append(query)
    if names and len(groups) == len(table):
        raise InputError(
            f"no two queries share their {' and '.join(names)}; name other columns with --views-by"
        )
    return [*groups.values()]


def _merge_views(task: Task, groups: list[list[int]]) -> Task:
    """Keep one query for each camera of each group, and give it all the views of its group."""
    if not groups:
        return task
    cameras = task.cameras if task.cameras and task.protocol.uses_cameras else [""] * len(task.sources)
    labels, kept_queries, views = task.targets.query_lists, [], []
    for group in groups:
        conflicts = [query for query in group if labels[query] != labels[group[0]]]
        if conflicts:
            raise InputError(
                f"the queries {task.query_ids[group[0]]!r} and {task.query_ids[conflicts[0]]!r} would be "
                "views of one query, but have different labels; add the identity or the camera to --views-by"
            )
        for query in sorted({cameras[query]: query for query in reversed(group)}.values()):
            kept_queries.append(query)
            views.append(task.sources[[query, *(other for other in group if other != query)]])
    mean_view_count = np.mean([*map(len, views)])
    task.notes.append(
        f"The {len(task.sources):,} views make {len(views):,} queries, of {mean_view_count:.1f} views on "
        "average."
    )
    if len(views) > len(groups):
        task.notes.append(
            "Views come from several cameras. Each group is a query once for each camera, and ignores only "
            "that camera's hits, so these scores are not those of the benchmark's own multi-query protocol."
        )
    return replace(task.select_queries(np.array(kept_queries)), views=views)
