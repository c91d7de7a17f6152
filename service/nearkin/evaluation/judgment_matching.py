"""The task for ground truth that lists the judged items of each query."""

from collections.abc import Sequence

import numpy as np

from nearkin.core import Rows
from nearkin.errors import InputError
from nearkin.evaluation.ground_truth import IGNORED_SUBSET, Judgments
from nearkin.evaluation.id_resolution import (
    ABSENT,
    IdResolver,
    get_stem,
    is_counting_sequence,
    is_position,
    validate_unique_ids,
    validate_zero_based,
)
from nearkin.evaluation.item_matching import Match, ResolvedTruth
from nearkin.evaluation.metrics import compute_offsets, get_segment_ids
from nearkin.evaluation.protocols import JUNK, PROTOCOLS
from nearkin.evaluation.task import ProvidedQueries, TargetLists, Targets, Task
from nearkin.models.evaluation import TruthOptions

_QUERIES_HINT = "give the queries' vectors with --queries"


def match_judgments(
    resolved: ResolvedTruth, judgments: Judgments, provided: ProvidedQueries | None, options: TruthOptions
) -> Match:
    """Create the task. Without `provided`, the queries are the gallery items that the ground truth names."""
    truth, items, notes = resolved.truth, resolved.items, resolved.notes
    protocol = PROTOCOLS[truth.protocol]
    if options.views_by:
        raise InputError(f"--views-by needs labels, and {truth.source} has lists; leave it out")
    query_ids, sources, image_rows = _find_query_sources(resolved, judgments, provided, options)
    queries, query_error = get_segment_ids(judgments.offsets), None
    is_used, unranked = np.ones(len(queries), bool), np.unique(queries[sources[queries] == ABSENT])
    if len(unranked):
        subject = f"{len(unranked):,} of the {len(np.unique(queries)):,} queries of {truth.source}"
        example = f"(such as {query_ids[unranked[0]]!r})"
        outcome = "are skipped" if protocol.skips_unranked_queries else "score 0"
        notes.append(f"{subject} have no ranking {example} and {outcome}.")
        if protocol.skips_unranked_queries:
            is_used = sources[queries] != ABSENT
        if protocol.queries_are_images:
            query_error = (
                f"{subject} have no vector {example}; give one for each with --queries and --query-ids"
            )

    is_positive = judgments.grades != JUNK
    positives = np.unique(judgments.items[is_used & is_positive])
    missing_count = int((resolved.rows[positives] == ABSENT).sum())
    if options.missing == "ignore":
        is_used, missing_count = is_used & resolved.is_present[judgments.items], 0
    offsets = compute_offsets(np.bincount(queries[is_used], minlength=len(sources)))
    lists = Targets(offsets, resolved.rows[judgments.items[is_used]], judgments.grades[is_used])

    hidden = items.create_mask(resolved.rows[truth.junk_mask])
    unlisted_rows = items.list_other_rows(np.append(resolved.rows, image_rows))
    if len(unlisted_rows) and options.unlisted == "ignore":
        notes.append(f"{len(unlisted_rows):,} gallery items are not in {truth.source}, and take no part.")
    elif len(unlisted_rows) and truth.gallery_ids:
        notes.append(f"{len(unlisted_rows):,} gallery items are not in {truth.source}: they are distractors.")
    if hidden.any():
        notes.append(f"{hidden.sum():,} gallery items are query images, and are left out of every ranking.")
    task = Task(
        protocol,
        TargetLists(np.arange(len(sources)), lists),
        query_ids,
        sources,
        sources_are_rows=provided is None,
        hidden=hidden,
        excluded=items.create_mask(unlisted_rows[: None if options.unlisted == "ignore" else 0]),
        subsets=judgments.subsets,
        missing_count=missing_count,
        notes=notes,
    )
    query_rows = None if provided is None else np.where(hidden[image_rows], ABSENT, image_rows)
    return Match(task, resolved, ~truth.junk_mask, len(positives), unlisted_rows, query_rows, (), query_error)


def _find_query_sources(
    resolved: ResolvedTruth, judgments: Judgments, provided: ProvidedQueries | None, options: TruthOptions
) -> tuple[list[str], Rows, Rows]:
    """Return each query's id, its source, and the gallery row of its own image. Either may be ABSENT."""
    truth, query_ids = resolved.truth, [*(judgments.query_ids or map(str, range(len(judgments))))]
    sources = image_rows = _find_query_images(resolved, judgments, options)
    if provided is not None:
        sources = _match_queries(resolved, judgments, provided, options)
        image_rows = _verify_query_images(resolved, judgments, image_rows, provided, sources)
        unused = np.setdiff1d(np.arange(provided.count, dtype=np.int32), sources)
        if provided.ids and judgments.omits_distractor_queries:
            query_ids += [provided.ids[index] for index in unused.tolist()]
            sources = np.append(sources, unused)
            image_rows = np.pad(image_rows, (0, len(unused)), constant_values=ABSENT)
        elif len(unused):
            resolved.notes.append(
                f"{len(unused):,} of the queries are not in {truth.source}, and are unused."
            )
    elif (sources != ABSENT).any():
        cropping = ", whole and not cropped to their boxes" if any(judgments.boxes or ()) else ""
        resolved.notes.append(f"No queries were given, so they are the gallery's own items{cropping}.")
    elif judgments.query_ids is None or (resolved.is_positional and truth.ids):
        raise InputError(
            f"the {len(judgments):,} queries of {truth.source} are not gallery items; {_QUERIES_HINT}"
        )
    else:
        example = (judgments.image_ids or query_ids)[0]
        raise resolved.items.create_mismatch_error(f"the queries of {truth.source}", example, _QUERIES_HINT)
    if judgments.subsets is not None:
        sources = np.where(np.array(judgments.subsets) == IGNORED_SUBSET, ABSENT, sources)
    return query_ids, sources, image_rows


def _find_query_images(resolved: ResolvedTruth, judgments: Judgments, options: TruthOptions) -> Rows:
    """Return the gallery row that the ground truth names as each query's image, or ABSENT."""
    items, names = resolved.items, judgments.image_ids or judgments.query_ids
    if judgments.image_items is not None:
        return resolved.rows[judgments.image_items]
    if names is None:
        return np.full(len(judgments), ABSENT, np.int32)
    if options.count_from is not None and any(map(is_position, names)):
        return items.find_numbers(names, options.count_from)
    # A file that spells its items exactly, and its queries likewise, needs no pass over all ids.
    forms = {("/" in name, get_stem(name) == name.rpartition("/")[2]) for name in (resolved.ids[0], *names)}
    if len(forms) == 1 and items.get_row(resolved.ids[0]) is not None:
        return items.find_exact(names)
    distinct_names = [*dict.fromkeys(names)]
    return items.find_ids(distinct_names)[IdResolver.from_ids(distinct_names, "").find_exact(names)]


def _verify_query_images(
    resolved: ResolvedTruth, judgments: Judgments, named_rows: Rows, provided: ProvidedQueries, sources: Rows
) -> Rows:
    """Return the gallery item that each provided query is, by its name or by its exact vector, or ABSENT."""
    queries_are_images = PROTOCOLS[resolved.truth.protocol].queries_are_images
    copy_rows = np.full(len(sources), ABSENT, np.int32)
    if provided.copy_rows is not None:
        copy_rows = np.where(sources == ABSENT, ABSENT, provided.copy_rows[sources])
    names = judgments.image_ids or judgments.query_ids or ()
    # Queries and items are often numbered independently, so an equal number alone shows nothing.
    may_be_numbered = not resolved.items.has_names or is_counting_sequence(names) or not queries_are_images
    if judgments.image_items is None and may_be_numbered and all(map(is_position, names)):
        named_rows = np.where(named_rows == copy_rows, named_rows, ABSENT)
    return np.where(named_rows == ABSENT, copy_rows, named_rows) if queries_are_images else named_rows


def _match_queries(
    resolved: ResolvedTruth, judgments: Judgments, provided: ProvidedQueries, options: TruthOptions
) -> Rows:
    """Return the index among the provided queries of each query of the ground truth, or ABSENT."""
    source, numbers = resolved.truth.source, [*map(str, range(provided.count))]
    ids = provided.ids or numbers
    resolver = IdResolver.from_ids(ids, "the queries' ids")
    spellings = [*filter(None, (judgments.query_ids, judgments.query_aliases))]
    if set(ids) == set(numbers):
        positions = _get_query_positions(judgments, provided.count, f"the queries of {source}", options)
        if positions is not None:
            return resolver.find_exact(map(str, positions))
    if not spellings and provided.count == len(judgments):
        return resolver.live_rows
    if not spellings or provided.ids is None:
        raise InputError(
            f"{source} has {len(judgments):,} queries, but {provided.count:,} were given; give one for each, "
            "in the same order" + (", or name them with --query-ids" if spellings else "")
        )
    if len(set(ids)) < len(ids):
        # Two boxes in one image share its name, and then only the order tells them apart.
        if any([*map(get_stem, spelling)] == [*map(get_stem, ids)] for spelling in spellings):
            return resolver.live_rows
        validate_unique_ids(ids, "the list of query ids")
    for spelling in spellings:
        sources = resolver.find_names(spelling)
        if (sources != ABSENT).any():
            return sources
    raise resolver.create_mismatch_error(f"the queries of {source}", spellings[0][0])


def _get_query_positions(
    judgments: Judgments, provided_count: int, subject: str, options: TruthOptions
) -> Sequence[int] | None:
    """Return each query's position among provided queries that are only numbered, or None if unknown."""
    ids, count_from = judgments.query_ids, options.count_from
    if ids is not None and all(map(is_position, ids)):
        numbers = [*map(int, ids)]
        if count_from is not None and max(numbers) < provided_count + count_from:
            return [number - count_from for number in numbers]
        is_in_order = provided_count == len(ids) and numbers == sorted(numbers)
        if not is_in_order and (is_counting_sequence(ids) or max(numbers) <= provided_count):
            validate_zero_based(ids, provided_count, subject)
            if max(numbers) < provided_count:
                return numbers
    return range(provided_count) if provided_count == len(judgments) else None
