"""`nearkin serve`, and `nearkin health`, which probes a running server."""

import http.client
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated
from urllib.parse import urlsplit

import orjson
from typer import Argument, Exit, Option

import nearkin
from nearkin.cli.flags import JsonFlag, SourceFlags
from nearkin.cli.terminal import escape_control_characters, print_json, print_note, show_progress
from nearkin.embed.recipe import DEFAULT_MODEL
from nearkin.errors import InputError, UnavailableError
from nearkin.local_keys import read_local_key
from nearkin.paths import is_directory, path_exists
from nearkin.sample import get_sample_directory
from nearkin.server.config import ServerConfig, format_local_url

if TYPE_CHECKING:
    from nearkin.local_gallery import Gallery

Host = Annotated[str, Option(envvar="NEARKIN_HOST", help="The server's address.")]
Port = Annotated[int, Option(envvar="NEARKIN_PORT", min=0, max=65535)]
_ACCESS_PANEL = "Access"
_MAX_DEFAULT_WORKERS = 16
_BUILT_IN_MODELS = (
    DEFAULT_MODEL,
    "facebook/dinov2-base",
    "google/siglip-base-patch16-224",
    "openai/clip-vit-base-patch32",
    "microsoft/resnet-50",
)
"""The models that a request may give a new gallery without `--allow-model`."""
_ORIGIN_PATTERN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(:[1-9][0-9]{0,4})?/?")
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}


def serve(
    source: SourceFlags,
    paths: Annotated[
        list[Path] | None,
        Argument(
            metavar="[PATH]...", envvar="NEARKIN_PATH", help="Galleries or sources. The first is the default."
        ),
    ] = None,
    root: Annotated[
        Path | None,
        Option(metavar="DIR", help="Serve this directory's galleries; clients may create and drop them."),
    ] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    workers: Annotated[
        int | None, Option(min=1, help="Processes. Default: one for each CPU, up to 16.")
    ] = None,
    ray: Annotated[str | None, Option(metavar="ADDRESS", help="Keep the shards on this Ray cluster.")] = None,
    replicas: Annotated[int, Option(min=1, help="With --ray: copies of each shard.")] = 2,
    access_log: Annotated[bool, Option(help="Log a line for each request.")] = True,
    api_key: Annotated[
        list[str] | None,
        Option(help="A read-write key. Default: a generated one.", rich_help_panel=_ACCESS_PANEL),
    ] = None,
    read_only_key: Annotated[
        list[str] | None, Option(help="A key that may search and evaluate.", rich_help_panel=_ACCESS_PANEL)
    ] = None,
    api_key_file: Annotated[
        Path | None, Option(help="Read-write keys, one a line.", rich_help_panel=_ACCESS_PANEL)
    ] = None,
    read_only_key_file: Annotated[
        Path | None, Option(help="Read-only keys, one a line.", rich_help_panel=_ACCESS_PANEL)
    ] = None,
    allow_anonymous: Annotated[
        bool,
        Option("--allow-anonymous", help="Let anyone read without a key.", rich_help_panel=_ACCESS_PANEL),
    ] = False,
    allow_host: Annotated[
        list[str] | None,
        Option(help="A public host name under which reads need no key.", rich_help_panel=_ACCESS_PANEL),
    ] = None,
    cors_origin: Annotated[
        list[str] | None,
        Option(metavar="ORIGIN", help="Let this origin's pages call the API.", rich_help_panel=_ACCESS_PANEL),
    ] = None,
    allow_model: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="A model that new galleries may use.", rich_help_panel=_ACCESS_PANEL),
    ] = None,
) -> None:
    """Serve galleries over HTTP. Without a PATH or --root, serve the bundled sample."""
    from nearkin.compute.parallel import get_cpu_count
    from nearkin.server import supervisor

    write_keys, read_keys = _load_keys(api_key, api_key_file), _load_keys(read_only_key, read_only_key_file)
    cors_origins = tuple(map(_normalize_origin, cors_origin or ()))
    if not (paths or root):
        print_note("No PATH was given, so this serves the bundled sample.")
        paths = [get_sample_directory()]
    if not paths and source != SourceFlags():
        raise InputError("the flags that build a gallery need a PATH to build; --root serves built ones")
    temporary_galleries: list[Gallery] = []  # Each is deleted when it is garbage-collected.
    directories = _resolve_paths(paths or [], source, temporary_galleries)
    config = ServerConfig(
        directories,
        root=root and _prepare_root(root, directories),
        workers=workers or min(get_cpu_count(), _MAX_DEFAULT_WORKERS),
        write_keys=write_keys,
        read_keys=read_keys,
        allow_anonymous=allow_anonymous,
        allowed_hosts=tuple(allow_host or ()),
        cors_origins=cors_origins,
        allowed_models=tuple(dict.fromkeys([*(allow_model or ()), *_BUILT_IN_MODELS])),
        access_log=access_log,
        ray=ray,
        replicas=replicas,
    )
    supervisor.serve(config, host, port)


def health(
    url: Annotated[str | None, Argument(help="The server. Default: at --host and --port.")] = None,
    host: Host = "127.0.0.1",
    port: Port = 8000,
    api_key: Annotated[
        str | None,
        Option(envvar="NEARKIN_API_KEY", help="A key of the server, to get each gallery's status."),
    ] = None,
    json: JsonFlag = False,
) -> None:
    """Report the status of a running server. Exits with 1 unless it can answer searches."""
    url = url or format_local_url(host, port)
    try:
        # The server's own variable may hold several keys.
        response = _request_health(url, next(iter((api_key or "").split()), None))
        report = orjson.loads(response.read())
        status = report["status"]
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
        raise UnavailableError(
            f"no nearkin server answers at {url} ({error}); start one with `nearkin serve`"
        ) from error
    if json:
        print_json(report)
    else:
        print(escape_control_characters(str(status)))
        for gallery in report.get("galleries", ()):
            print(escape_control_characters(f"{gallery['name']}: {gallery['problem'] or gallery['status']}"))
    raise Exit(int(response.status != 200))


def _request_health(url: str, api_key: str | None) -> http.client.HTTPResponse:
    """Send GET /health, with `api_key` or else the generated key of a local server."""
    parts = urlsplit(url if "://" in url else f"http://{url}")
    connection_type = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    connection = connection_type(parts.netloc, timeout=5)
    connection.connect()
    api_key = api_key or read_local_key(connection.sock)
    path = parts.path.rstrip("/").removesuffix("/health") + "/health"
    connection.request("GET", path, headers={"api-key": api_key} if api_key else {})
    return connection.getresponse()


def _resolve_paths(
    paths: list[Path], source: SourceFlags, temporary_galleries: list[Gallery]
) -> dict[str, Path]:
    """Return each gallery's directory by name. Sources are built, and added to `temporary_galleries`."""
    from nearkin.store.manifest import is_gallery

    directories: dict[str, Path] = {}
    for path in paths:
        if not is_gallery(path) or source != SourceFlags():
            with show_progress() as progress:
                gallery = nearkin.Gallery.open_or_build(path, progress=progress, **source.get_build_options())
            temporary_galleries.append(gallery)
            path = gallery.path
        name = path.resolve().name
        if name in directories:
            raise _make_duplicate_name_error(name)
        directories[name] = path.absolute()
    return directories


def _prepare_root(directory: Path, path_galleries: dict[str, Path]) -> Path:
    """Create the root if it is missing. Reject a file, a gallery, or a root whose names clash with a PATH."""
    from nearkin.store.gallery_root import GalleryRoot

    if path_exists(directory) and not is_directory(directory):
        raise InputError(f"--root {directory} is a file; give a directory for the galleries")
    directory.mkdir(parents=True, exist_ok=True)
    resolved = directory.resolve()
    if GalleryRoot(resolved.parent).has_gallery(resolved.name):
        raise InputError(f"--root {directory} is a gallery; give it as PATH, or give its parent directory")
    root = GalleryRoot(directory.absolute())
    for name, path in path_galleries.items():
        is_in_root = root.has_gallery(name) or root.get_alias_target(name)
        if is_in_root and path.resolve() != (directory / name).resolve():
            raise _make_duplicate_name_error(name)
    return root.directory


def _make_duplicate_name_error(name: str) -> InputError:
    return InputError(f"two galleries are named {name}; a gallery has its directory's name, so rename one")


def _load_keys(flag_values: list[str] | None, key_file: Path | None) -> tuple[str, ...]:
    keys = [key.strip() for key in flag_values or ()]
    if key_file:
        from nearkin.formats.text_files import read_lines

        lines = [line for line in read_lines(key_file) if not line.startswith("#")]
        if not lines:
            raise InputError(f"{key_file} holds no key; write one a line")
        keys += lines
    if not all(re.fullmatch("[!-~]+", key) for key in keys):
        raise InputError(
            "an API key is empty, or is not ASCII without spaces; create one with `openssl rand -hex 24`"
        )
    return tuple(keys)


def _normalize_origin(origin: str) -> str:
    """Return `origin` as a browser serializes it: in lower case, with no default port or trailing slash."""
    match = _ORIGIN_PATTERN.fullmatch(origin.strip().lower())
    if not match:
        raise InputError(
            f"--cors-origin is {origin!r:.100}; expected SCHEME://HOST[:PORT] in ASCII, such as "
            "https://shop.example, with no path or wildcard. Repeat the flag for each origin"
        )
    scheme, host, port = match.groups(default="")
    return f"{scheme}://{host}{'' if port == _DEFAULT_PORTS.get(scheme) else port}"
