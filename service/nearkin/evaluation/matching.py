"""From ground truth to a task. What a file or metadata states has precedence over directories and names."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nearkin.core import Metadata, Rows
from nearkin.errors import InputError
from nearkin.evaluation.dataset_reader import ParsedNames
from nearkin.evaluation.datasets import list_readers, parse_names
from nearkin.evaluation.ground_truth import JUNK_IDENTITY, GroundTruth, find_bijection, select_texts
from nearkin.evaluation.id_resolution import (
    ABSENT,
    IdResolver,
    get_stem,
    is_counting_sequence,
    validate_unique_ids,
)
from nearkin.evaluation.item_matching import Match, ResolvedTruth, resolve_items
from nearkin.evaluation.judgment_matching import match_judgments
from nearkin.evaluation.label_columns import parse_metadata
from nearkin.evaluation.label_matching import LabelledQueries, match_labels
from nearkin.evaluation.protocols import PROTOCOLS
from nearkin.evaluation.splits import Roles, assign_roles, find_directory_splits
from nearkin.evaluation.task import ProvidedQueries
from nearkin.evaluation.truth_files import apply_protocol
from nearkin.gallery.snapshot import Snapshot
from nearkin.models.evaluation import TruthOptions

_FROM_NAMES, _FROM_DIRECTORIES = "names", "directories"
"""The `label_column` of labels that no column states."""
_TRUTH_HINT = "give ground truth with --truth"


def match_ground_truth(
    truth: GroundTruth | None,
    items: IdResolver,
    snapshot: Snapshot | None,
    provided: ProvidedQueries | None,
    options: TruthOptions,
) -> Match:
    """Create the task. Without `truth`, it comes from the ids of `items` and the metadata of `snapshot`."""
    if truth is not None:
        return _match_file(truth, items, provided, options)
    metadata: list[Metadata] = [{}] * items.row_count
    if snapshot is not None and snapshot.catalogue.fields.get_names():
        for row in items.live_rows.tolist():
            metadata[row] = snapshot.get_metadata(row)
    return _match_metadata(items, metadata, provided, options)


def _match_file(
    truth: GroundTruth, items: IdResolver, provided: ProvidedQueries | None, options: TruthOptions
) -> Match:
    resolved = resolve_items(truth, items, provided, options)
    if truth.judgments is not None:
        return match_judgments(resolved, truth.judgments, provided, options)

    names = parse_names(resolved.ids, len(truth) / 2)
    truth = _add_name_cameras(truth, names, options, resolved.notes)
    item_ids = select_texts(items.ids, resolved.rows.tolist())
    splits = find_directory_splits(
        [item_id or id for item_id, id in zip(item_ids, resolved.ids, strict=True)]
    )
    if splits and (splits.has_queries or options.names_splits):
        truth = splits.add_to(truth)
    resolved = replace(resolved, truth=truth)
    roles = assign_roles(truth, resolved.is_present, provided is not None, options)
    queries = None
    if provided is not None:
        entries = _find_query_entries(resolved, roles, provided)
        queries = _find_query_labels(resolved, names, provided, entries, options)
        if queries is None and provided.ids and truth.ids and not is_counting_sequence(provided.ids):
            resolver = IdResolver.from_ids(resolved.ids, f"the ids of {truth.source}")
            raise resolver.create_mismatch_error("the queries", provided.ids[0])
        if queries is None:
            raise InputError(
                f"the {provided.count:,} queries cannot be found in {truth.source} without ids of their own; "
                "name them with --query-ids, and give the table an id column and a row for each"
            )
    # The labels that a file states have precedence over the conventions of its names.
    names = names if PROTOCOLS[truth.protocol].prefers_names else None
    return match_labels(
        resolved, roles, queries, _find_distractor_labels(truth, names, roles, queries, options), options
    )


def _match_metadata(
    items: IdResolver, metadata: Sequence[Metadata], provided: ProvidedQueries | None, options: TruthOptions
) -> Match:
    """Match the ground truth that the items carry: in their `metadata`, their directories or their names."""
    truth = _read_stated_labels(items, metadata, options)
    rows = np.where(items.create_mask(items.live_rows), np.arange(items.row_count, dtype=np.int32), ABSENT)
    needs_labels = PROTOCOLS[options.protocol].needs_labels if options.protocol else None
    if needs_labels is False or (needs_labels is None and truth.label_column in (None, _FROM_DIRECTORIES)):
        match = _match_inferred_judgments(ResolvedTruth(truth, items, items.ids, rows), provided, options)
        if match is not None:
            return match

    truth, names = _infer_labels(truth, items, options)
    if truth.label_column == _FROM_DIRECTORIES and any("label" in fields for fields in metadata):
        truth = replace(truth, label_column="label")
    resolved = ResolvedTruth(truth, items, items.ids, rows)
    if truth.protocol == "labels" and truth.cameras is not None and options.protocol is None:
        resolved.notes.append("Hits from a query's own camera count. --protocol reid ignores them.")
    roles = assign_roles(truth, resolved.is_present, provided is not None, options)
    queries = _find_query_labels(resolved, names, provided, None, options) if provided else None
    if provided and not queries:
        hint = f"name them like {names.reader.name_example} with --query-ids, or " if names else ""
        raise InputError(
            f"the gallery has labels but the queries have none; {hint}{_TRUTH_HINT}, with their ids"
        )
    return match_labels(
        resolved, roles, queries, _find_distractor_labels(truth, names, roles, queries, options), options
    )


def _match_inferred_judgments(
    stated: ResolvedTruth, provided: ProvidedQueries | None, options: TruthOptions
) -> Match | None:
    """Match the judgments that a data set's reader derives from the ids alone, if any reader does."""
    items, example = stated.items, [stated.items.example_id]
    reader = next(
        (reader for reader in list_readers() if reader.infer_truth(example, example) is not None), None
    )
    if reader is None:
        return None
    roles = assign_roles(stated.truth, stated.is_present, provided is not None, options)
    roles = roles or Roles(stated.is_present, stated.is_present)
    item_ids, query_ids = (
        select_texts(items.ids, np.flatnonzero(mask & stated.is_present).tolist())
        for mask in (roles.is_gallery, roles.is_query)
    )
    if provided is not None:
        query_ids = [*(provided.ids or ())]
    truth = reader.infer_truth(item_ids, query_ids) if item_ids and query_ids else None
    if truth is None:
        raise InputError(
            f"only some of the items and queries have ids like {example[0]!r}; name all of them so (the "
            f"queries with --query-ids), or {_TRUTH_HINT}"
        )
    match = _match_file(apply_protocol(truth, options.protocol), items, provided, options)
    return replace(match, task=replace(match.task, excluded=stated.is_present & ~roles.is_gallery))


def _find_query_entries(
    resolved: ResolvedTruth, roles: Roles | None, provided: ProvidedQueries
) -> Rows | None:
    """Find each query in the table: by id, or else by position among the rows that are marked as queries."""
    truth, items = resolved.truth, resolved.items
    is_numbered = provided.ids is None or is_counting_sequence(provided.ids)
    if provided.ids is not None and truth.ids:
        validate_unique_ids(provided.ids, "the list of query ids")
        # A gallery with ids has chosen the column, and knows the leading zeros that the table may have lost.
        pairs = zip(resolved.ids, select_texts(items.ids, resolved.rows.tolist()), strict=True)
        columns = [resolved.ids, *truth.id_columns.values()]
        if items.has_names:
            columns = [
                [item_id if item_id and get_stem(item_id) != get_stem(id) else id for id, item_id in pairs]
            ]
        for ids in columns:
            resolver = IdResolver.from_ids(ids, f"the ids of {truth.source}")
            entries = resolver.find_names(provided.ids, is_exact=resolved.is_present)
            found_entries = entries[entries != ABSENT]
            # Numbered queries are not the items with those numbers, unless they are their copies.
            is_coincidence = (
                is_numbered and provided.copy_rows is None and resolved.is_present[found_entries].any()
            )
            if len(found_entries) and not is_coincidence:
                return entries
    if (is_numbered or not truth.ids) and roles is not None and roles.is_query.sum() == provided.count:
        resolved.notes.append(f"The queries are matched to those of {truth.source} by position.")
        return np.flatnonzero(roles.is_query).astype(np.int32)
    return None


def _find_query_labels(
    resolved: ResolvedTruth,
    names: ParsedNames | None,
    provided: ProvidedQueries,
    entries: Rows | None,
    options: TruthOptions,
) -> LabelledQueries | None:
    """Label the queries by their `entries`, their own metadata or names, or else as copies of items."""
    if entries is None:
        table = _infer_query_labels(resolved.truth, names, provided, options)
        if table is not None:
            return LabelledQueries.from_table(provided, table)
        if provided.copy_rows is None or (provided.copy_rows == ABSENT).any():
            return None
        entries = resolved.find_entries(provided.copy_rows)
    return LabelledQueries(provided, resolved.truth.select_rows(entries.tolist()), entries, entries == ABSENT)


def _find_distractor_labels(
    truth: GroundTruth,
    names: ParsedNames | None,
    roles: Roles | None,
    queries: LabelledQueries | None,
    options: TruthOptions,
) -> set[str]:
    if names is None or find_bijection(names.individuals, truth.labels) is None:
        return set()
    query_labels = None
    if queries is not None:
        query_labels = set(queries.table.labels)
    elif roles is not None and not np.array_equal(roles.is_query, roles.is_gallery):
        query_labels = set(select_texts(truth.labels, np.flatnonzero(roles.is_query).tolist()))
    return names.reader.find_distractor_labels(names, truth, query_labels, options.protocol)


def _read_stated_labels(
    items: IdResolver, metadata: Sequence[Metadata], options: TruthOptions
) -> GroundTruth:
    """Return a row for each row of the gallery, from its `metadata` and the directories in its id."""
    truth = parse_metadata(metadata, "the gallery's metadata", options)
    directories = (id.rpartition("/")[0] for id in items.ids)
    # A build from images stores each image's directory as its label.
    if truth.label_column == "label" and not options.label_column:
        pairs = zip(metadata, directories, strict=True)
        if all(fields.get("label", "") == directory for fields, directory in pairs):
            truth = replace(truth, label_column=_FROM_DIRECTORIES)
    splits = find_directory_splits(items.ids)
    if splits is None:
        return truth
    if truth.label_column == _FROM_DIRECTORIES or (truth.label_column is None and splits.has_queries):
        label_column = _FROM_DIRECTORIES if any(splits.subdirectories) else None
        return replace(splits.add_to(truth), labels=splits.subdirectories, label_column=label_column)
    if truth.label_column is None or splits.has_queries or options.names_splits:
        return splits.add_to(truth)
    return truth


def _infer_labels(
    truth: GroundTruth, items: IdResolver, options: TruthOptions
) -> tuple[GroundTruth, ParsedNames | None]:
    """Complete the stated labels and cameras in `truth` with those in the items' names."""
    stated_protocol = PROTOCOLS.get(options.protocol or "")
    if stated_protocol and not stated_protocol.needs_labels:
        raise InputError(f"the protocol {stated_protocol.name} needs a file; {_TRUTH_HINT}")
    names = None
    if options.protocol != "labels":
        names = parse_names(
            items.ids, 0 if stated_protocol and stated_protocol.prefers_names else items.item_count / 2
        )
    # One directory, or one category for all, distinguishes no two items.
    is_constant = len(set(truth.labels) - {""}) == 1 and not (truth.has_identities or options.label_column)
    if is_constant and (names or truth.label_column == _FROM_DIRECTORIES):
        truth = replace(truth, labels=[""] * len(truth), label_column=None)
    if names and _should_use_names(truth, names, items.example_id, options):
        truth = _merge_names(truth, names, options)

    protocol = stated_protocol or PROTOCOLS[truth.protocol]
    if truth.label_column is None or (protocol.uses_cameras and truth.cameras is None):
        fields = "identity and camera" if protocol.uses_cameras else "label or identity"
        examples = " or ".join(reader.name_example for reader in list_readers() if reader.name_example)
        raise InputError(
            f"there is no ground truth: the items have no {fields} in their metadata, and ids such as "
            f"{items.example_id!r} are not like {examples}; {_TRUTH_HINT}, or name a field with "
            "--label-column"
        )
    return replace(truth, protocol=protocol.name), names


def _should_use_names(truth: GroundTruth, names: ParsedNames, example_id: str, options: TruthOptions) -> bool:
    """Return whether identities or cameras come from `names`. Reject an unresolved conflict."""
    column, name_protocol = truth.label_column, names.reader.name_protocol
    is_consistent = column is None or find_bijection(names.individuals, truth.labels) is not None
    if PROTOCOLS[options.protocol or "labels"].uses_cameras:
        return is_consistent or truth.cameras is None
    ambiguity = names.reader.describe_ambiguity(names)
    if ambiguity and column is None:
        raise InputError(
            f"ids such as {example_id!r} {ambiguity}; {_TRUTH_HINT}, or --protocol {name_protocol} if it is "
            "an identity"
        )
    if ambiguity or is_consistent:
        return not ambiguity
    if truth.has_identities or options.label_column or str(column).lower() == "label":
        return False
    raise InputError(
        f"the {column} and the names of items such as {example_id!r} give different labels; "
        f"give --protocol labels to use the {column}, or --protocol market to use the names"
    )


def _merge_names(truth: GroundTruth, names: ParsedNames, options: TruthOptions) -> GroundTruth:
    truth = replace(names.add_cameras(truth), protocol=names.reader.name_protocol)
    is_consistent = find_bijection(names.individuals, truth.labels) is not None
    is_stated = truth.has_identities or options.label_column
    is_overridden = PROTOCOLS[options.protocol or "labels"].prefers_names and not (is_consistent or is_stated)
    if (
        truth.label_column is None
        or is_overridden
        or (truth.label_column == _FROM_DIRECTORIES and is_consistent)
    ):
        return replace(truth, labels=names.identities, label_column=_FROM_NAMES)
    if not is_consistent:
        return truth
    pairs = zip(truth.labels, names.identities, strict=True)
    return replace(
        truth, labels=[identity if identity == JUNK_IDENTITY else label for label, identity in pairs]
    )


def _add_name_cameras(
    truth: GroundTruth, names: ParsedNames | None, options: TruthOptions, notes: list[str]
) -> GroundTruth:
    """Give a table without cameras those in its `names`, if the protocol needs them."""
    if truth.cameras is None and PROTOCOLS[truth.protocol].uses_cameras:
        if names is None:
            raise InputError(
                f"the protocol {truth.protocol} needs a table with identity and camera, but {truth.source} "
                "has no cameras; name their column with --camera-column"
            )
        return names.add_cameras(truth)
    is_unspecified = truth.cameras is None and truth.protocol == "labels" and options.protocol is None
    if is_unspecified and names and find_bijection(names.individuals, truth.labels):
        if truth.has_identities or names.reader.names_imply_cameras:
            raise InputError(
                f"{truth.source} has no cameras, but names such as {names.names[0]!r} do; give --protocol "
                "reid to ignore hits from the query's own camera, or --protocol labels to count them"
            )
        notes.append(
            f"Hits from a query's own camera count. --protocol {names.reader.name_protocol} ignores them."
        )
    return truth


def _infer_query_labels(
    truth: GroundTruth, names: ParsedNames | None, provided: ProvidedQueries, options: TruthOptions
) -> GroundTruth | None:
    """Return a row for each query, from its metadata or else its name. None if neither has a label.

    `names` are those of the rows of `truth`. A query's name is used only if they agree with the labels there.
    """
    queries = GroundTruth("the queries' metadata", truth.protocol, labels=[""] * provided.count)
    if provided.metadata is not None:
        queries = parse_metadata(
            provided.metadata, queries.source, options.model_copy(update={"split_column": None})
        )
    if names and provided.ids:
        query_names = names.reader.parse_names(provided.ids)
        is_complete = query_names.match_count == provided.count
        if truth.label_column == _FROM_NAMES and not is_complete:
            raise InputError(
                f"the queries include {provided.ids[query_names.identities.index('')]!r}; give names like "
                f"{names.reader.name_example} with --query-ids, or {_TRUTH_HINT}"
            )
        identities = find_bijection(names.individuals, truth.labels)
        if truth.label_column == _FROM_NAMES:
            queries = replace(queries, labels=query_names.identities)
        elif identities and is_complete and queries.label_column is None:
            # A reserved identity is left out of the bijection, but may be an individual in this data set.
            identities = dict(zip(names.identities, truth.labels, strict=True)) | identities
            queries = replace(queries, labels=_translate(query_names.identities, identities))
        cameras = find_bijection(names.cameras, truth.cameras or [""] * len(truth))
        if cameras and is_complete and (identities or truth.label_column == _FROM_NAMES):
            queries = replace(query_names, cameras=_translate(query_names.cameras, cameras)).add_cameras(
                queries
            )
    if not any(queries.labels):
        return None
    if PROTOCOLS[truth.protocol].uses_cameras and queries.cameras is None:
        raise InputError(f"the gallery has cameras but the queries have none; add them, or {_TRUTH_HINT}")
    return queries


def _translate(values: Sequence[str], spellings: dict[str, str]) -> list[str]:
    """Spell values from names as the ground truth does. One that it lacks must equal none of its values."""
    return [spellings.get(value, f"{value} in a name") for value in values]
