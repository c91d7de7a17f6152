"""The `nearkin` command."""

import logging
import os
import signal
import sys
from collections import Counter
from collections.abc import Callable
from importlib import metadata
from typing import Annotated, Any, override

import typer
from typer.core import TyperCommand, TyperOption

from nearkin.cli import evaluating, grouping, management, searching, serving
from nearkin.cli.flags import expand_flag_groups
from nearkin.cli.terminal import print_note
from nearkin.errors import InputError, NearkinError

_COMMANDS: dict[str, Callable[..., None]] = {
    "build": management.build_gallery,
    "sync": management.sync_directory,
    "serve": serving.serve,
    "search": searching.search_gallery,
    "identify": grouping.identify_queries,
    "cluster": grouping.cluster_items,
    "duplicates": grouping.find_duplicates,
    "facets": management.count_values,
    "evaluate": evaluating.evaluate,
    "compare": evaluating.compare,
    "tune": evaluating.tune,
    "fit": evaluating.fit_whitening,
    "embed": evaluating.embed,
    "info": management.print_info,
    "verify": management.verify_files,
    "health": serving.health,
    "compact": management.compact_gallery,
    "backup": management.back_up_gallery,
    "alias": management.set_alias,
    "export": management.export_items,
}
_LAST_FLAG_WINS = ("build", "serve", "embed", "info", "verify", "health", "compact", "backup")
"""The commands that allow a repeated flag, so that a script or an image's entry point can override one."""


class _NoteHandler(logging.Handler):
    @override
    def emit(self, record: logging.LogRecord) -> None:
        print_note(f"note: {record.getMessage()}")


class _UniqueFlagsCommand(TyperCommand):
    """Rejects a repeated single-value flag, since the result would appear to cover all of its values."""

    @override
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        _, _, options = self.make_parser(ctx).parse_args(args=list(args))
        for option, repeat_count in Counter(options).items():
            if (
                repeat_count > 1
                and isinstance(option, TyperOption)
                and not (option.multiple or option.is_flag)
            ):
                hint = ", or use `nearkin compare`" if option.name in ("ranking", "queries") else ""
                raise InputError(f"{option.opts[0]} is given {repeat_count} times; give it once{hint}")
        return super().parse_args(ctx, args)


def _print_version_or_help(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version or not context.invoked_subcommand:
        print(f"nearkin {metadata.version('nearkin')}" if version else context.get_help())
        raise typer.Exit


def create_application() -> typer.Typer:
    """Create the command line, with each command and its flags."""
    app = typer.Typer(
        help="Nearest-neighbour search with k-reciprocal re-ranking.",
        add_completion=False,
        pretty_exceptions_enable=False,
    )
    app.callback(invoke_without_command=True)(_print_version_or_help)
    for name, command in _COMMANDS.items():
        app.command(
            name,
            cls=TyperCommand if name in _LAST_FLAG_WINS else _UniqueFlagsCommand,
            context_settings={"auto_envvar_prefix": "NEARKIN"} if name == "serve" else None,
        )(expand_flag_groups(command))
    return app


def main() -> None:
    """Run the command that the arguments name, and turn an error into one line and an exit status."""
    logging.getLogger("nearkin").addHandler(_NoteHandler())
    # As an exception, SIGTERM lets a build remove its staged generation.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))
    try:
        status = create_application()(prog_name="nearkin", standalone_mode=False)
        sys.stdout.flush()
    except BrokenPipeError:
        os._exit(1)
    except typer.TyperException as error:
        print_note(f"error: {' '.join(error.format_message().split())} (see --help)")
        status = error.exit_code
    except (NearkinError, OSError, MemoryError) as error:
        print_note(f"error: {str(error) or 'out of memory'}")
        status = 1
    sys.exit(status)
