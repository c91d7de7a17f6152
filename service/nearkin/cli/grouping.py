"""`nearkin identify`, `nearkin cluster` and `nearkin duplicates`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from nearkin.cli.flags import (
    JsonFlag,
    OptionalPathOrUrl,
    PathOrUrl,
    QueryFlags,
    RemoteFlags,
    SourceFlags,
    get_provided_keywords,
    make_flag_group,
)
from nearkin.cli.terminal import escape_control_characters, print_json, print_note, print_table, show_progress
from nearkin.core import ProgressCallback
from nearkin.gallery.interface import BaseGallery
from nearkin.models.groups import ClusterBody, DuplicatesBody, Groups, Identification, IdentifyOptions
from nearkin.paths import path_exists


@dataclass(frozen=True)
class IdentifyFlags(make_flag_group(IdentifyOptions, "Identifying", without=("unlike",))):  # type: ignore[misc]
    """A flag for each option of `/identify`."""


@dataclass(frozen=True)
class ClusterFlags(make_flag_group(ClusterBody, "Clustering")):  # type: ignore[misc]
    """A flag for each field of `/cluster`."""


@dataclass(frozen=True)
class DuplicatesFlags(make_flag_group(DuplicatesBody, "Finding copies")):  # type: ignore[misc]
    """A flag for each field of `/duplicates`."""


def identify_queries(
    path: PathOrUrl,
    query: QueryFlags,
    options: IdentifyFlags,
    source: SourceFlags,
    remote: RemoteFlags,
    json: JsonFlag = False,
) -> None:
    """Name the enrolled identity that an image, a vector or an item shows, if any."""
    query.validate()
    keywords: dict[str, Any] = get_provided_keywords(options) | {"unlike": query.unlike}
    with show_progress() as progress:
        gallery = remote.open_gallery(path, source, progress, shared=("layout",))
        queries = query.read_queries(gallery, source.layout)
        if queries.keywords:
            results = [gallery.identify(**queries.keywords, **keywords)]
        else:
            results = gallery.identify_batch(queries.vectors, progress=progress, **keywords)

    if results and results[0].note:
        print_note(f"note: {results[0].note}")
    if json and len(results) == 1:
        print_json(results[0])
    elif json:
        named_results = zip(queries.names, results, strict=True)
        print_json({"results": [{"query": name, **vars(result)} for name, result in named_results]})
    elif len(results) == 1:
        _print_candidates(results[0])
    else:
        _print_identities(queries.names, results)


def cluster_items(
    options: ClusterFlags,
    source: SourceFlags,
    remote: RemoteFlags,
    path: OptionalPathOrUrl = None,
    json: JsonFlag = False,
) -> None:
    """Group the items that show the same object."""
    with show_progress() as progress:
        gallery = _open_without_index(path, source, remote, progress)
        clusters = gallery.cluster(**get_provided_keywords(options), progress=progress)
    if json:
        print_json(clusters)
        return
    _print_groups(clusters)
    item_count, single_count = sum(map(len, clusters)), sum(len(ids) == 1 for ids in clusters)
    print_note(f"{item_count:,} items in {len(clusters):,} clusters, of which {single_count:,} are single.")
    if scores := clusters.scores:
        print_note(f"Against the {scores.labels:,} values of {scores.by}, over {scores.labelled:,} items:")
        for name, score in (("Pairwise", scores.pairwise), ("BCubed", scores.bcubed)):
            print_note(f"{name} F {score.f:.1%}, precision {score.precision:.1%}, recall {score.recall:.1%}")


def find_duplicates(
    options: DuplicatesFlags,
    source: SourceFlags,
    remote: RemoteFlags,
    path: OptionalPathOrUrl = None,
    json: JsonFlag = False,
) -> None:
    """List the groups of exact and near copies, each with its best copy first."""
    with show_progress() as progress:
        gallery = _open_without_index(path, source, remote, progress)
        groups = gallery.duplicates(**get_provided_keywords(options), progress=progress)
    if json:
        print_json(groups)
        return
    _print_groups(groups)
    print_note(f"{sum(map(len, groups)):,} items have a copy, in {len(groups):,} groups.")


def _open_without_index(
    path: str | None, source: SourceFlags, remote: RemoteFlags, progress: ProgressCallback
) -> BaseGallery:
    """Open a gallery. A source is built without a search index, which these jobs do not need."""
    from nearkin.store.manifest import is_gallery

    if path is not None and path_exists(Path(path)) and not is_gallery(Path(path)):
        source = replace(source, index=source.index or "Flat")
    return remote.open_gallery(path, source, progress, shared=())


def _format_identity(result: Identification) -> str:
    if result.identity is not None:
        return str(result.identity)
    if result.labels_are_classes and result.candidates:
        return f"{result.candidates[0].identity} (closest class)"
    return "(unknown)"


def _print_candidates(result: Identification) -> None:
    if result.identity is not None or (result.labels_are_classes and result.candidates):
        print(
            f"{escape_control_characters(_format_identity(result))}, with confidence {result.confidence:.2f}"
        )
    elif result.threshold is not None:
        print(f"Unknown: no score is above the threshold of {result.threshold:.3f}")
    else:
        print("Unknown")
    rows = [
        (candidate.identity, f"{candidate.score:.3f}", candidate.hits[0].id)
        for candidate in result.candidates
    ]
    print_table(["candidate", "score", "nearest item"], rows)


def _print_identities(names: Sequence[str], results: Sequence[Identification]) -> None:
    rows = []
    for name, result in zip(names, results, strict=True):
        cells = [name, _format_identity(result)]
        for first in result.candidates[:1]:
            cells += [str(first.identity), f"{first.score:.3f}", f"{result.confidence:.2f}"]
        rows.append(cells)
    print_table(["query", "identity", "first candidate", "score", "confidence"], rows)


def _print_groups(groups: Groups) -> None:
    """Print a line for each item: its group's number, a tab and its id."""
    for number, ids in enumerate(groups, 1):
        print("".join(f"{number}\t{escape_control_characters(id)}\n" for id in ids), end="")
