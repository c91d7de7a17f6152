"""The command `nearkin search`."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import orjson
from typer import Option

from nearkin.cli.flags import (
    CommandQueries,
    JsonFlag,
    PathOrUrl,
    QueryFlags,
    RemoteFlags,
    RerankFlags,
    SourceFlags,
    get_provided_keywords,
    make_flag_group,
)
from nearkin.cli.terminal import escape_control_characters, print_json, print_table, show_progress
from nearkin.errors import InputError
from nearkin.models.search import Hit, SearchOptions


@dataclass(frozen=True)
class SearchFlags(make_flag_group(SearchOptions, "Searching", without=("rerank", "unlike"))):  # type: ignore[misc]
    """A flag for each option of a search."""


def search_gallery(
    path: PathOrUrl,
    query: QueryFlags,
    options: SearchFlags,
    source: SourceFlags,
    rerank: RerankFlags,
    remote: RemoteFlags,
    text: Annotated[
        str | None, Option(help="Search by a description, if the gallery's model has a text encoder.")
    ] = None,
    format: Annotated[
        Literal["table", "json", "landmarks", "trec"],
        Option(help="landmarks is a submission, and trec a run."),
    ] = "table",
    json: JsonFlag = False,
) -> None:
    """Search a gallery by id, by vectors, by an image or by text."""
    if text is None:
        query.validate()
    elif query != QueryFlags(unlike=query.unlike):
        raise InputError("--text takes no other query; omit --id, --vector, --image and their options")
    if json and format not in ("table", "json"):
        raise InputError(f"give --json or --format {format}, and not both")
    keywords: dict[str, Any] = get_provided_keywords(options) | {
        "rerank": rerank.get_settings(source),
        "unlike": query.unlike,
    }
    with show_progress() as progress:
        gallery = remote.open_gallery(path, source, progress, shared=("k1", "k2", "layout"))
        if text is None:
            queries = query.read_queries(gallery, source.layout)
        else:
            queries = CommandQueries([text], {"text": text})
        if queries.keywords:
            results = [gallery.search(**queries.keywords, **keywords)]
        else:
            results = gallery.search_batch(queries.vectors, progress=progress, **keywords)

    named_results = list(zip(queries.names, results, strict=True))
    if json or format == "json":
        _print_as_json(named_results)
    elif format == "table":
        _print_tables(named_results, first_rank=keywords.get("offset", 0) + 1)
    else:
        from nearkin.evaluation.formatting import write_submission, write_trec_run

        write = write_submission if format == "landmarks" else write_trec_run
        write(sys.stdout, [(name, [(hit.id, hit.distance) for hit in hits]) for name, hits in named_results])


def _print_as_json(results: Sequence[tuple[str, list[Hit]]]) -> None:
    if len(results) == 1:
        print_json({"hits": results[0][1]})
    else:
        print_json({"results": [{"query": name, "hits": hits} for name, hits in results]})


def _print_tables(results: Sequence[tuple[str, list[Hit]]], first_rank: int) -> None:
    for name, hits in results:
        if len(results) > 1:
            print(f"\nQuery {escape_control_characters(name)}")
        headers = ["rank", "id", "distance", "original", "was", "metadata"]
        if hits and hits[0].explanation:
            headers += ["shared neighbours", "inliers"]
        print_table(headers, [[rank, *_format_hit(hit)] for rank, hit in enumerate(hits, first_rank)])


def _format_hit(hit: Hit) -> list[Any]:
    metadata = ""
    if hit.metadata:
        metadata = orjson.dumps(hit.metadata).decode()
    cells = [hit.id, f"{hit.distance:.4f}", f"{hit.original_distance:.4f}", hit.original_rank or "", metadata]
    if hit.explanation:
        inliers = hit.explanation.inliers
        cells += [hit.explanation.shared_count, "" if inliers is None else inliers]
    return cells
