"""One reader for each data set. Every subclass of `DatasetReader` in this package is discovered."""

import pkgutil
from collections.abc import Sequence
from functools import cache
from importlib import import_module

from nearkin.evaluation.dataset_reader import DatasetReader, ParsedNames


@cache
def list_readers() -> list[DatasetReader]:
    """List the readers of this package's modules, in alphabetical order."""
    modules = [import_module(module.name) for module in pkgutil.iter_modules(__path__, f"{__name__}.")]
    return [
        value()
        for module in modules
        for value in vars(module).values()
        if isinstance(value, type)
        and issubclass(value, DatasetReader)
        and value.__module__ == module.__name__
    ]


def parse_names(names: Sequence[str], min_count: float) -> ParsedNames | None:
    """Parse `names` with the first reader whose pattern matches more than `min_count` of them, if any."""
    candidates = (reader.parse_names(names) for reader in list_readers() if reader.name_pattern)
    return next((parsed for parsed in candidates if parsed.match_count > min_count), None)
