"""The commands that build, describe and maintain galleries."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated, Any

import orjson
from typer import Argument, Option

import nearkin
from nearkin import limits
from nearkin.cli.flags import (
    BuiltPathOrUrl,
    FilterFlag,
    GalleryPath,
    JsonFlag,
    OptionalPathOrUrl,
    OverwriteFlag,
    PathOrUrl,
    RemoteFlags,
    RerankFlags,
    SourceFlags,
    parse_filter_flag,
)
from nearkin.cli.terminal import escape_control_characters, print_json, print_note, print_table, show_progress
from nearkin.embed.hardware import set_device
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError
from nearkin.gallery.interface import BaseGallery
from nearkin.models.items import build_facets_reply
from nearkin.store.manifest import is_gallery, read_manifest

OutFlag = Annotated[Path, Option(help="The gallery's directory.")]
DiscardWritesFlag = Annotated[
    bool, Option("--discard-writes", help="Replace the gallery in --out even if that loses writes to it.")
]


def build_gallery(
    out: OutFlag,
    flags: SourceFlags,
    rerank: RerankFlags,
    source: Annotated[
        Path | None, Argument(help="A file of vectors, a FAISS index, a directory of images, or a gallery.")
    ] = None,
    dimension: Annotated[
        int | None,
        Option(
            min=1, max=limits.DIMENSION, help="Without a SOURCE: start empty, for vectors of this length."
        ),
    ] = None,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Distribute the work over this Ray cluster.")
    ] = None,
    overwrite: OverwriteFlag = False,
    discard_writes: DiscardWritesFlag = False,
    json: JsonFlag = False,
) -> None:
    """Build a gallery, or rebuild one from its own items."""
    from nearkin.fitting import find_fittable_field

    if (source is None) == (dimension is None):
        raise InputError("give either a SOURCE, or --dimension for an empty gallery")
    options: dict[str, Any] = flags.get_build_options() | {
        "rerank": rerank.get_settings(flags),
        "overwrite": overwrite,
        "discard_writes": discard_writes,
    }
    with show_progress() as progress:
        if source:
            options["recipe"] = _resolve_recipe(source, flags)
            gallery = nearkin.Gallery.build(source, out, ray=ray, progress=progress, **options)
        else:
            gallery = nearkin.Gallery.create(out, dimension or 0, **options)
    _print_gallery_info(gallery, json)
    if field := find_fittable_field(gallery.get_snapshot()):
        print_note(
            f"note: the items have identities in {field!r}, so `nearkin fit {out}` may improve the hits"
        )


def _resolve_recipe(source: Path, flags: SourceFlags) -> Recipe | None:
    """Return the model of the flags. Without `--model`, they change a source gallery's preprocessing."""
    requested = flags.get_recipe()
    if requested is None or flags.model or not is_gallery(source):
        return requested
    stored = read_manifest(source).request.embedding
    if stored is None:
        return requested
    current = Recipe.from_json(stored)
    return replace(
        current,
        size=requested.size or current.size,
        mean=requested.mean or current.mean,
        std=requested.std or current.std,
    )


def sync_directory(
    path: GalleryPath,
    directory: Annotated[
        Path | None, Argument(metavar="[DIRECTORY]", help="Default: the gallery's directory of images.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Only report what would change.")] = False,
    force: Annotated[
        bool, Option("--force", help="Remove items even if that suggests an unmounted disk.")
    ] = False,
    device: Annotated[str | None, Option(help="auto, cpu, cuda, cuda:N or mps.")] = None,
    json: JsonFlag = False,
) -> None:
    """Embed new and changed image files, and delete the items of removed ones. Metadata is kept."""
    set_device(device)
    gallery = nearkin.Gallery.open(path, auto_compact=False)
    with show_progress() as progress:
        report = gallery.sync_directory(directory, dry_run=dry_run, force=force, progress=progress)
    changes = {"added": report.added, "updated": report.updated, "removed": report.removed}
    if json:
        print_json(report)
    else:
        for change, ids in changes.items():
            for id in ids:
                print(f"{change}\t{escape_control_characters(id)}")
        for id, reason in report.skipped.items():
            print(f"skipped\t{escape_control_characters(f'{id}: {reason}')}")
        counts = ", ".join(f"{len(ids):,} {change}" for change, ids in changes.items())
        prefix = "Dry run: " if dry_run else ""
        print_note(f"{prefix}{counts}, {report.unchanged:,} unchanged, {len(report.skipped):,} skipped.")
    if any(changes.values()) and not dry_run:
        with show_progress() as progress:
            gallery.compact(only_if_due=True, progress=progress)


def export_items(
    path: BuiltPathOrUrl,
    remote: RemoteFlags,
    out: Annotated[Path, Option(metavar="FILE", help="A name that ends in .npz, .parquet or .jsonl.")],
    filter: FilterFlag = None,
    overwrite: OverwriteFlag = False,
    json: JsonFlag = False,
) -> None:
    """Write the live items to a file: their ids, vectors and metadata."""
    condition = parse_filter_flag(filter)
    gallery = remote.open_built_gallery(path)
    with show_progress() as progress:
        item_count = gallery.export(out, filter=condition, overwrite=overwrite, progress=progress)
    _print_result(json, {"out": str(out), "items": item_count}, f"Wrote {item_count:,} items to {out}.")


def count_values(
    path: PathOrUrl,
    field: Annotated[str, Argument(metavar="FIELD", help="A metadata field, such as brand or identity.")],
    source: SourceFlags,
    remote: RemoteFlags,
    filter: FilterFlag = None,
    limit: Annotated[int | None, Option(help="Only this many of the most frequent values.")] = None,
    json: JsonFlag = False,
) -> None:
    """List each value of a metadata field with its number of items, the most frequent first."""
    condition = parse_filter_flag(filter)
    with show_progress() as progress:
        gallery = remote.open_gallery(path, source, progress, ())
    counts = gallery.count_values(field, condition, limit=limit)
    if json:
        print_json(build_facets_reply(counts.items()))
        return
    for value, item_count in counts.items():
        text = value if isinstance(value, str) else orjson.dumps(value).decode()
        print(f"{item_count}\t{escape_control_characters(text)}")


def print_info(
    flags: SourceFlags, remote: RemoteFlags, path: OptionalPathOrUrl = None, json: JsonFlag = False
) -> None:
    """Describe a gallery: its size, index, measured recall and re-ranking settings."""
    with show_progress() as progress:
        gallery = remote.open_gallery(path, flags, progress, ())
    _print_gallery_info(gallery, json)


def verify_files(path: GalleryPath, json: JsonFlag = False) -> None:
    """Check every stored file against its checksum."""
    from nearkin.gallery.writes import maintenance

    maintenance.verify_gallery(path)
    _print_result(json, {"sound": True}, f"All files of {path} match their checksums.")


def compact_gallery(
    path: GalleryPath,
    if_due: Annotated[bool, Option("--if-due", help="Only if enough has changed.")] = False,
    json: JsonFlag = False,
) -> None:
    """Merge the writes into the index, and erase deleted items from the disk. Servers keep answering."""
    gallery = nearkin.Gallery.open(path, auto_compact=False)
    with show_progress() as progress:
        gallery.compact(only_if_due=if_due, progress=progress)
    _print_gallery_info(gallery, json)


def back_up_gallery(
    path: GalleryPath,
    out: OutFlag,
    overwrite: OverwriteFlag = False,
    discard_writes: DiscardWritesFlag = False,
    json: JsonFlag = False,
) -> None:
    """Take a consistent copy, while writes continue."""
    from nearkin.gallery.writes import maintenance

    maintenance.back_up_gallery(path, out, overwrite, discard_writes)
    _print_result(json, {"out": str(out)}, f"Copied {path} to {out}.")


def set_alias(
    path: BuiltPathOrUrl,
    name: Annotated[str, Argument(metavar="NAME", help="The alias, which is created beside the gallery.")],
    remote: RemoteFlags,
    discard_writes: Annotated[
        bool, Option("--discard-writes", help="Switch without carrying over the writes that PATH lacks.")
    ] = False,
    json: JsonFlag = False,
) -> None:
    """Point an alias to a gallery, which first gets the writes of the alias's old gallery that it lacks."""
    from nearkin.gallery.writes.maintenance import verify_gallery
    from nearkin.store.gallery_root import GalleryRoot

    remote_gallery = remote.connect(path)
    if remote_gallery is None:
        directory = Path(path).resolve()
        verify_gallery(directory)
        GalleryRoot(directory.parent).set_alias(name, directory.name, discard_writes)
        target = directory.name
    else:
        remote_gallery.alias(name, discard_writes=discard_writes)
        target = remote_gallery.name
    _print_result(json, {"alias": name, "gallery": target}, f"The alias {name} points to {target}.")


def _print_result(json: bool, result: dict[str, Any], message: str) -> None:
    if json:
        print_json(result)
    else:
        print_note(message)


def _print_gallery_info(gallery: BaseGallery, json: bool) -> None:
    info = asdict(gallery.info())
    if json:
        print_json(info)
        return
    del info["method_defaults"]
    info["rerank"] = " ".join(f"{name}={value}" for name, value in info["rerank"].items())
    rows = []
    for name, value in info.items():
        if value is True:
            value = "yes"
        if value or name == "size":
            rows.append((name.replace("_", " "), value))
    print_table(["", ""], rows)
