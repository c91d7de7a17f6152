"""The re-ranking methods. Requests, flags, reports, `tune` and the web page are derived from `METHODS`."""

import importlib
import inspect
import pkgutil

from nearkin.rerank.method import Method


def _discover_methods() -> dict[str, type[Method]]:
    """Return the subclasses of `Method` in this package that declare a `name`, by that name."""
    methods = {
        member
        for module in pkgutil.iter_modules(__path__, f"{__name__}.")
        for _, member in inspect.getmembers(importlib.import_module(module.name), inspect.isclass)
        if issubclass(member, Method) and "name" in vars(member)
    }
    ordered = sorted(methods, key=lambda method: (method.display_order, method.name))
    return {method.name: method for method in ordered}


METHODS = _discover_methods()
