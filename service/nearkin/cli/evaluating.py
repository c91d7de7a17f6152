"""The commands that score: `evaluate`, `compare`, `tune` and `fit`, and `embed`, which makes features."""

import re
import sys
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

import orjson
from typer import Argument, Option

import nearkin
from nearkin.cli.flags import (
    BuiltPathOrUrl,
    GalleryOrSourcePath,
    JsonFlag,
    ModelFlags,
    OverwriteFlag,
    RemoteFlags,
    RerankFlags,
    SourceFlags,
    make_flag_group,
)
from nearkin.cli.terminal import (
    escape_control_characters,
    print_json,
    print_note,
    print_renderable,
    show_progress,
)
from nearkin.core import ProgressCallback
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError
from nearkin.models.evaluation import TruthOptions
from nearkin.paths import is_directory, path_exists
from nearkin.sample import get_sample_directory

Csv = Annotated[bool, Option("--csv", help="Print only CSV.")]
Truth = Annotated[Path | None, Option(help="Ground truth. Without it, labels come from metadata or names.")]
Queries = Annotated[
    Path | None, Option(help="Query vectors or images. Default: the source's own, or the gallery's items.")
]
QueryIds = Annotated[Path | None, Option(help="One query id a line.")]
TableFormat = Literal["text", "csv", "markdown", "latex", "json"]


@dataclass(frozen=True)
class TruthFlags(make_flag_group(TruthOptions, "Ground truth", without=["id_column"])):  # type: ignore[misc]
    """A flag for each option of the ground truth. `--id-column` is also a source flag, and declared there."""


def evaluate(
    truth_flags: TruthFlags,
    source: SourceFlags,
    rerank: RerankFlags,
    path: GalleryOrSourcePath = None,
    truth: Truth = None,
    queries: Queries = None,
    query_ids: QueryIds = None,
    ranking: Annotated[
        Path | None, Option(help="Score ranked lists or a rank matrix made elsewhere.")
    ] = None,
    per_query: Annotated[bool, Option("--per-query", help="Also give each query's scores.")] = False,
    json: JsonFlag = False,
    csv: Csv = False,
) -> None:
    """Score a gallery against ground truth, plain and re-ranked side by side."""
    from nearkin.evaluation import formatting

    _validate_format(json, csv)
    with show_progress() as progress:
        report = nearkin.evaluate(
            path if ranking else _get_path_or_sample(path),
            truth,
            queries=queries,
            query_ids=query_ids,
            ranking=ranking,
            rerank=rerank.get_settings(source),
            per_query=per_query,
            **_get_shared_arguments(truth_flags, source, progress),
        )
    if json:
        print(report.model_dump_json(indent=2))
    elif csv:
        formatting.write_report_csv(sys.stdout, report)
    else:
        print_renderable(formatting.render_report(report))


def compare(
    truth_flags: TruthFlags,
    source: SourceFlags,
    rerank: RerankFlags,
    paths: Annotated[
        list[Path] | None, Argument(metavar="PATH", help="Feature files or built galleries.")
    ] = None,
    truth: Truth = None,
    ranking: Annotated[list[Path] | None, Option(help="Lists made elsewhere, as a row. Repeat it.")] = None,
    name: Annotated[
        list[str] | None, Option(help="A name for each PATH and ranking, in their order.")
    ] = None,
    queries: Annotated[list[Path] | None, Option(help="Query vectors: once, or once for each PATH.")] = None,
    query_ids: QueryIds = None,
    format: Annotated[TableFormat | None, Option(help="Default: text.", show_default=False)] = None,
    json: JsonFlag = False,
    csv: Csv = False,
) -> None:
    """Put feature files or methods in one table, each with its paired change from the first.

    Give --rerank once for each method. It may be `default`, or hold settings: 'gallery k1=20 k2=6'.
    """
    from nearkin.evaluation import formatting

    _validate_format(json, csv)
    if format and (json or csv):
        raise InputError("give --format, or --json or --csv, and not both")
    shared = replace(rerank, rerank=None).get_settings(source).to_json()
    methods = [_parse_method(text, shared) for text in rerank.rerank or []]
    if shared and not methods:
        methods = [shared]
    with show_progress() as progress:
        comparison = nearkin.compare(
            paths or ([] if ranking else [_get_path_or_sample(None)]),
            truth,
            rerank=methods,
            rankings=ranking or [],
            names=name or [],
            queries=queries,
            query_ids=query_ids,
            **_get_shared_arguments(truth_flags, source, progress),
        )
    if json or format == "json":
        print(comparison.model_dump_json(indent=2))
    elif csv or format == "csv":
        formatting.write_comparison_csv(sys.stdout, comparison)
    elif format == "markdown":
        formatting.write_markdown(sys.stdout, comparison)
    elif format == "latex":
        formatting.write_latex(sys.stdout, comparison)
    else:
        print_renderable(formatting.render_comparison(comparison))


def tune(
    truth_flags: TruthFlags,
    source: SourceFlags,
    rerank: RerankFlags,
    path: GalleryOrSourcePath = None,
    truth: Truth = None,
    queries: Queries = None,
    query_ids: QueryIds = None,
    apply: Annotated[bool, Option("--apply", help="Make the winner the gallery's default.")] = False,
    json: JsonFlag = False,
    csv: Csv = False,
) -> None:
    """Find the best re-ranking settings with ground truth. Settings that you give are held fixed."""
    from nearkin.evaluation import formatting

    _validate_format(json, csv)
    with show_progress() as progress:
        tuning = nearkin.tune(
            _get_path_or_sample(path),
            truth,
            queries=queries,
            query_ids=query_ids,
            rerank=rerank.get_settings(source),
            apply=apply,
            **_get_shared_arguments(truth_flags, source, progress),
        )
    if json:
        print(tuning.model_dump_json(indent=2))
    elif csv:
        formatting.write_tuning_csv(sys.stdout, tuning)
    else:
        print_renderable(formatting.render_tuning(tuning))


def fit_whitening(
    path: BuiltPathOrUrl,
    remote: RemoteFlags,
    truth_flags: TruthFlags,
    by: Annotated[
        str | None,
        Option(metavar="FIELD", help="The field of the classes. Default: identity, or else label."),
    ] = None,
    force: Annotated[
        bool, Option("--force", help="Apply it even without a gain. Without labels, learn from clusters.")
    ] = False,
    reset: Annotated[bool, Option("--reset", help="Remove the gallery's whitening.")] = False,
    truth: Annotated[Path | None, Option(help="Judge the gain on this ground truth.")] = None,
    queries: Queries = None,
    query_ids: QueryIds = None,
    json: JsonFlag = False,
) -> None:
    """Learn a within-class whitening from the items' labels, and apply it if unseen queries gain."""
    gallery = remote.open_built_gallery(path)
    with show_progress() as progress:
        if not (truth or queries or query_ids or truth_flags != TruthFlags()):
            result = gallery.fit_whitening(by, force=force, reset=reset, progress=progress)
        elif reset or not isinstance(gallery, nearkin.Gallery):
            raise InputError("ground truth needs a gallery's directory as PATH, and cannot go with --reset")
        else:
            result = nearkin.fit(
                gallery,
                truth,
                queries=queries,
                query_ids=query_ids,
                by=by,
                force=force,
                progress=progress,
                **vars(truth_flags),
            )
    if json:
        print_json(asdict(result))
        return
    if result.map_before is not None and result.map_after is not None:
        print(f"mAP {100 * result.map_before:.1f} before, {100 * result.map_after:.1f} after.")
    outcome = "Applied" if result.applied else "Not applied"
    print(f"{result.reason.capitalize()}." if reset else f"{outcome}: {result.reason}.")


def embed(
    directory: Annotated[Path, Argument(help="A directory of images.")],
    out: Annotated[Path, Option(help="A .mat (X and Q, as D × N) or .npz file.")],
    model: ModelFlags,
    truth: Annotated[
        Path | None, Option(help="Embed its imlist, and its queries cropped to their boxes.")
    ] = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Embed a directory of images, and save the features for other tools."""
    from nearkin.embed.image_directory import embed_directory
    from nearkin.evaluation.image_inputs import embed_listed_images
    from nearkin.evaluation.truth_files import read_truth
    from nearkin.formats.writers import write_vectors
    from nearkin.gallery.build.builder import get_embedding_cache_path

    if out.suffix.lower() not in (".mat", ".npz") or not is_directory(out.absolute().parent):
        raise InputError(
            f"cannot write {out}; give a name that ends in .mat or .npz, in a directory that exists"
        )
    if path_exists(out) and not overwrite:
        raise InputError(f"{out} exists already; choose another name, or pass --overwrite")
    recipe, cache_path = model.get_recipe() or Recipe(), get_embedding_cache_path(out)
    with show_progress() as progress:
        if truth is None:
            embedded = embed_directory(directory, recipe, cache_path=cache_path, progress=progress)
        else:
            embedded = embed_listed_images(directory, read_truth(truth), recipe, cache_path, progress)
    write_vectors(out, embedded.file)
    cache_path.unlink(missing_ok=True)
    for id, cause in embedded.unreadable.items():
        print_note(f"left out {id}: {cause}")
    vectors, queries = len(embedded.file.vectors), 0
    if embedded.file.queries is not None:
        queries = len(embedded.file.queries.vectors)
    if json:
        left_out = [*map(escape_control_characters, embedded.unreadable)]
        print_json({"out": str(out), "vectors": vectors, "queries": queries, "left_out": left_out})
    else:
        print_note(f"Wrote {vectors:,} vectors and {queries:,} queries to {out}.")


def _validate_format(json: bool, csv: bool) -> None:
    if json and csv:
        raise InputError("give --json or --csv, and not both")


def _get_path_or_sample(path: Path | None) -> Path:
    if path is None:
        print_note("No PATH was given, so this is the bundled sample.")
    return path or get_sample_directory()


def _get_shared_arguments(
    truth_flags: TruthFlags, source: SourceFlags, progress: ProgressCallback
) -> dict[str, Any]:
    return {
        **vars(truth_flags),
        "layout": source.layout,
        "build": source.get_build_options(),
        "progress": progress,
    }


def _parse_method(text: str, shared: dict[str, Any]) -> dict[str, Any]:
    """Read `gallery k1=20 k2=6`, which is how a report names settings, over those of the flags."""
    name, *pairs = re.split(r"[\s,:]+", text.strip())
    if name == "none" and not pairs:
        return {"method": name}
    method = shared | {"method": None if name == "default" else name}
    for pair in pairs:
        setting, equals, value = pair.partition("=")
        if not equals:
            raise InputError(f"--rerank is {text!r:.80}; give one method in each, as in 'gallery k1=20 k2=6'")
        try:
            method[setting] = orjson.loads(value)
        except orjson.JSONDecodeError:
            method[setting] = value
    return method
