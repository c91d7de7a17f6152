"""Flags that several commands share, declared once as groups."""

import functools
import inspect
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, fields, is_dataclass, make_dataclass
from pathlib import Path
from types import UnionType
from typing import TYPE_CHECKING, Annotated, Any, Literal, Union, get_args, get_origin

import orjson
from pydantic import BaseModel
from typer import Argument, Option

import nearkin
from nearkin.cli.terminal import print_note
from nearkin.core import Layout, Metric, ProgressCallback
from nearkin.embed.hardware import set_device
from nearkin.embed.recipe import Recipe
from nearkin.errors import InputError
from nearkin.rerank.methods import METHODS
from nearkin.rerank.settings import Rerank
from nearkin.sample import get_sample_directory

if TYPE_CHECKING:
    from nearkin.client.gallery import RemoteGallery
    from nearkin.gallery.filters import FilterLike
    from nearkin.gallery.interface import BaseGallery
    from nearkin.local_gallery import Gallery

GalleryPath = Annotated[Path, Argument(metavar="PATH", help="A built gallery.")]
GalleryOrSourcePath = Annotated[
    Path | None, Argument(metavar="[PATH]", help="A built gallery, or a source to build on the fly.")
]
JsonFlag = Annotated[bool, Option("--json", help="Print only JSON.")]
OverwriteFlag = Annotated[bool, Option("--overwrite", help="Replace an existing output.")]
_PATH_OR_URL_HELP = "A built gallery, a source to build on the fly, or the URL of a server."
PathOrUrl = Annotated[str, Argument(metavar="PATH", help=_PATH_OR_URL_HELP)]
OptionalPathOrUrl = Annotated[str | None, Argument(metavar="[PATH]", help=_PATH_OR_URL_HELP)]
BuiltPathOrUrl = Annotated[str, Argument(metavar="PATH", help="A built gallery, or the URL of a server.")]
FilterFlag = Annotated[str | None, Option(metavar="JSON", help="Only the items that match this filter.")]

_REMOTE_PANEL = "With a URL as PATH"


def _make_option_factory(panel: str) -> Callable[..., Any]:
    return lambda help, *names: Option(*names, help=help, rich_help_panel=panel, show_default=False)


_model_option = _make_option_factory("Embedding images")
_source_option = _make_option_factory("Building")
_rerank_option = _make_option_factory("Re-ranking")


@dataclass(frozen=True)
class ModelFlags:
    """The model that embeds images, and its preprocessing."""

    model: Annotated[
        str | None,
        _model_option("A Hugging Face or timm name, or an ONNX file. Default: facebook/dinov2-small."),
    ] = None
    image_size: Annotated[str | None, _model_option("224, 256x128 or max:1024.")] = None
    mean: Annotated[str | None, _model_option("R,G,B to subtract.")] = None
    std: Annotated[str | None, _model_option("R,G,B to divide by.")] = None
    device: Annotated[
        str | None, _model_option("auto, cpu, cuda, cuda:N or mps. Default: NEARKIN_DEVICE, or auto.")
    ] = None

    def __post_init__(self) -> None:
        set_device(self.device)

    def get_recipe(self) -> Recipe | None:
        """Return the recipe of these flags, or None if none was given."""
        values = self.model, self.image_size, self.mean, self.std
        if not any(values):
            return None
        return Recipe.from_flags(*values)


@dataclass(frozen=True)
class SourceFlags(ModelFlags):
    """How to build a gallery from a source."""

    ids: Annotated[Path | None, _source_option("One id per line. Default: the row numbers.")] = None
    metadata: Annotated[Path | None, _source_option("A table with an id column.")] = None
    id_column: Annotated[
        str | None, _source_option("The column that holds the ids. Default: a usual name.")
    ] = None
    metric: Annotated[Metric | None, _source_option("Default: the one that the file states, or cosine.")] = (
        None
    )
    index: Annotated[str | None, _source_option("A FAISS factory string. Default: auto, chosen by size.")] = (
        None
    )
    layout: Annotated[
        Layout | None, _source_option("Whether each row or each column of a file is a vector.")
    ] = None
    shards: Annotated[int | None, _source_option("Split the index into this many shards. Default: 1.")] = None
    images: Annotated[Path | None, _source_option("A directory or zip file with the items' images.")] = None
    local_features: Annotated[
        bool | None,
        _source_option(
            "Store local features, for geometric verification. Default: if the source is images.",
            "--local-features/--no-local-features",
        ),
    ] = None
    k1: Annotated[
        int | None, _rerank_option("Size of the reciprocal neighbourhoods. Default: chosen from the vectors.")
    ] = None
    k2: Annotated[int | None, _rerank_option("Neighbours whose encodings are averaged.")] = None

    def get_build_options(self, *without: str) -> dict[str, Any]:
        """Return these flags, except those in `without`, as keywords of `Gallery.build`."""
        skipped = {*without, *(field.name for field in fields(ModelFlags))}
        options = {name: value for name, value in vars(self).items() if name not in skipped}
        return options | {"recipe": self.get_recipe()}

    def open_gallery(
        self, path: Path | None, progress: ProgressCallback, shared: tuple[str, ...] = ("k1", "k2", "layout")
    ) -> Gallery:
        """Open the gallery at `path`, or build the source there on the fly.

        `shared` names the source flags that the command also accepts for a built gallery.
        """
        from nearkin.store.manifest import is_gallery

        if path is None:
            print_note("No PATH was given, so this is the bundled sample.")
        path = path or get_sample_directory()
        without = shared if is_gallery(path) else ()
        return nearkin.Gallery.open_or_build(path, progress=progress, **self.get_build_options(*without))


def make_flag_group(model: type[BaseModel], panel: str, without: Collection[str] = ()) -> Any:
    """Make a group with one flag for each field of a request model. A flag that is not given is None."""
    flag_fields = []
    for name, field in model.model_fields.items():
        if name in without:
            continue
        flag = "--" + (field.alias or name).replace("_", "-")
        flag_type = _get_flag_type(field.annotation)
        names = [flag, f"-{name}"] if len(name) == 1 else [flag]
        if flag_type is bool and field.default is None:
            names = [f"{flag}/--no-{flag[2:]}"]
        help = (field.description or "").replace("`", "")
        if field.default:
            help += f" Default: {field.default}."
        flag_fields.append(
            (name, Annotated[flag_type | None, _make_option_factory(panel)(help, *names)], None)
        )
    return make_dataclass(f"{model.__name__}Flags", flag_fields, frozen=True)


def _get_flag_type(annotation: Any) -> Any:
    """Return the type that typer parses for a field: its annotation if that is simple, or else `str`."""
    if get_origin(annotation) in (Union, UnionType, Annotated):
        return _get_flag_type(get_args(annotation)[0])
    if annotation in (bool, int, float) or get_origin(annotation) is Literal:
        return annotation
    return str


@dataclass(frozen=True)
class RerankFlags(make_flag_group(Rerank, "Re-ranking", without=("method", "k1", "k2"))):  # type: ignore[misc]
    """The method and a flag for each setting. `--k1` and `--k2` are also source flags, and declared there."""

    rerank: Annotated[
        list[str] | None, _rerank_option(f"The method: {', '.join(METHODS)}. Default: the gallery's.")
    ] = None

    def get_settings(self, source: SourceFlags) -> Rerank:
        """Return the settings that were given, for one method."""
        first, *others = self.list_settings(source)
        if others:
            raise InputError("--rerank is given more than once; `nearkin compare` takes several methods")
        return first

    def list_settings(self, source: SourceFlags) -> list[Rerank]:
        """Return the settings that were given, for each `--rerank`."""
        settings = {name: value for name, value in vars(self).items() if name != "rerank"}
        methods: Sequence[str | None] = self.rerank or [None]
        return [Rerank(method, k1=source.k1, k2=source.k2, **settings) for method in methods]


@dataclass(frozen=True)
class RemoteFlags:
    """How to reach a served gallery."""

    gallery: Annotated[
        str | None,
        Option(help="A gallery's name or alias. Default: the server's.", rich_help_panel=_REMOTE_PANEL),
    ] = None
    api_key: Annotated[
        str | None,
        Option(
            envvar=["NEARKIN_API_KEY", "NEARKIN_READ_ONLY_KEY"],
            help="A key of the server.",
            rich_help_panel=_REMOTE_PANEL,
        ),
    ] = None

    def connect(self, path: str | None) -> RemoteGallery | None:
        """Connect to the server at `path`, or return None if `path` is not a URL."""
        if path is None or not path.lower().startswith(("http://", "https://")):
            if self.gallery is not None:
                raise InputError("--gallery requires a URL as PATH, such as http://localhost:8000")
            return None
        # The server reads the same variable, in which it accepts several keys.
        key = next(iter((self.api_key or "").split()), None)
        return nearkin.connect(path, key, self.gallery)

    def open_built_gallery(self, path: str) -> BaseGallery:
        """Connect to a URL, or else open the built gallery at `path`."""
        remote_gallery = self.connect(path)
        return nearkin.Gallery.open(path, auto_compact=False) if remote_gallery is None else remote_gallery

    def open_gallery(
        self, path: str | None, source: SourceFlags, progress: ProgressCallback, shared: tuple[str, ...]
    ) -> BaseGallery:
        """Connect to a URL, or else open or build `path` as `SourceFlags.open_gallery` does."""
        remote_gallery = self.connect(path)
        if remote_gallery is None:
            return source.open_gallery(None if path is None else Path(path), progress, shared)
        defaults = vars(SourceFlags())
        names = [
            name for name, value in vars(source).items() if value != defaults[name] and name not in shared
        ]
        if names:
            flags = ", ".join("--" + name.replace("_", "-") for name in names)
            raise InputError(f"a served gallery is built already, so {flags} cannot apply")
        return remote_gallery


@dataclass(frozen=True)
class CommandQueries:
    """Either one query, as keywords of `Gallery.search`, or a vector for each of several."""

    names: Sequence[str]
    keywords: dict[str, Any] | None = None
    vectors: Any = None


@dataclass(frozen=True)
class QueryFlags:
    """The query of a command: items, a file of vectors, or images."""

    id: Annotated[
        list[str] | None, Option(help="An item of the gallery. Repeat it for several views of one object.")
    ] = None
    vector: Annotated[
        Path | None, Option("--vector", "--queries", help="A file of one or more query vectors.")
    ] = None
    views: Annotated[
        bool, Option("--views", help="Take the file's vectors as one query: several views of one object.")
    ] = False
    image: Annotated[
        list[Path] | None, Option(help="An image file. Repeat it for several views of one object.")
    ] = None
    box: Annotated[str | None, Option(help="Crop the image first: X1,Y1,X2,Y2.")] = None
    query_ids: Annotated[Path | None, Option(help="Names for the query vectors, one per line.")] = None
    unlike: Annotated[
        list[str] | None, Option(help="An item that the hits should not resemble. It may be repeated.")
    ] = None

    def validate(self) -> None:
        """Reject conflicting flags, before any gallery is opened."""
        if bool(self.id) + bool(self.vector) + bool(self.image) != 1:
            raise InputError("give one of --id, --vector and --image")
        if self.box and len(self.image or ()) != 1:
            raise InputError("--box requires exactly one --image")
        if (self.query_ids or self.views) and not self.vector:
            raise InputError("--query-ids and --views require --vector")

    def read_queries(self, gallery: BaseGallery, layout: Layout | None) -> CommandQueries:
        """Read the vectors, or embed the images with the gallery's model."""
        from nearkin.embed.images import parse_box

        if self.id:
            return CommandQueries([self.id[0]], {"ids": self.id})
        if self.image and len(self.image) == 1:
            box = parse_box(self.box) if self.box else None
            return CommandQueries([self.image[0].name], {"image": self.image[0], "box": box})
        if self.image:
            vectors = [gallery.embed(image) for image in self.image]
            return CommandQueries([self.image[0].name], {"vectors": vectors})
        assert self.vector
        names, vectors = self._read_file(self.vector, gallery.info().dimension, layout)
        if self.views:
            return CommandQueries([self.vector.name], {"vectors": vectors})
        return CommandQueries(names, vectors=vectors)

    def _read_file(self, path: Path, dimension: int, layout: Layout | None) -> tuple[Sequence[str], Any]:
        from nearkin.formats.tables import read_ids
        from nearkin.formats.vectors import read_queries

        query_ids = read_ids(self.query_ids) if self.query_ids else None
        file = read_queries(path, layout=layout, id_count=len(query_ids or ()) or None, dimension=dimension)
        names = query_ids or file.ids or [*map(str, range(len(file.vectors)))]
        if len(names) != len(file.vectors):
            raise InputError(
                f"there are {len(names)} query ids for {len(file.vectors)} vectors; give one for each"
            )
        return names, file.vectors


def get_provided_keywords(flags: object) -> dict[str, Any]:
    """Return the flags of a group that were given, as keywords of a `Gallery` method."""
    keywords = {name: value for name, value in vars(flags).items() if value is not None}
    return keywords | {"filter": parse_filter_flag(keywords.get("filter"))}


def parse_filter_flag(text: str | None) -> FilterLike | None:
    """Parse the JSON of `--filter`."""
    try:
        return None if text is None else orjson.loads(text)
    except ValueError as error:
        raise InputError(f"""--filter is not JSON ({error}); write it as '{{"camera": 3}}'""") from None


def _reject_urls(values: Iterable[object]) -> None:
    """Reject a URL where a path is expected, which would otherwise be reported as a missing file."""
    for value in values:
        if isinstance(value, list):
            _reject_urls(value)
        elif isinstance(value, Path) and str(value).lower().startswith(("http:/", "https:/")):
            raise InputError("this command takes a local file or directory, not a URL")


def expand_flag_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Declare each field of a dataclass parameter to typer as a flag, and pass the command the dataclass."""
    parameters = inspect.signature(command).parameters.values()
    groups: dict[str, Any] = {
        parameter.name: parameter.annotation for parameter in parameters if is_dataclass(parameter.annotation)
    }
    flat_parameters = [parameter for parameter in parameters if parameter.name not in groups]
    flat_parameters += [
        parameter for group in groups.values() for parameter in inspect.signature(group).parameters.values()
    ]

    @functools.wraps(command)
    def run_command(**arguments: Any) -> None:
        _reject_urls(arguments.values())
        group_arguments = {
            name: group(**{field.name: arguments.pop(field.name) for field in fields(group)})
            for name, group in groups.items()
        }
        command(**arguments, **group_arguments)

    keywords = [parameter.replace(kind=parameter.KEYWORD_ONLY) for parameter in flat_parameters]
    run_command.__signature__ = inspect.Signature(keywords)  # type: ignore[attr-defined]
    run_command.__annotations__ = {parameter.name: parameter.annotation for parameter in flat_parameters}
    return run_command
