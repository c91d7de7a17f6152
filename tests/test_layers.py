"""Imports run one way, in the order of the map in docs/architecture.md, and form no cycle."""

import ast
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

import nearkin

PACKAGE = Path(nearkin.__file__).parent
LAYERS = """
    __main__ __init__ cli server client warmup evaluation local_gallery fitting groups cluster distributed
    gallery models rerank index store embed formats compute kernels sample local_keys processes paths
    core errors limits
""".split()  # noqa: SIM905
ENTRY_POINTS = {"gallery.warmup"}
"""Documented for `python -m`, and imported by nothing."""


def list_imports(path, modules):
    """Yield the modules that `path` imports anywhere, also lazily or only for types."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom) and (node.module or "").partition(".")[0] == "nearkin":
            for alias in node.names:
                name = f"{node.module}.{alias.name}".removeprefix("nearkin.")
                yield name if name in modules else name.rpartition(".")[0]


@pytest.fixture(scope="module")
def import_graph():
    paths = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): path
        for path in PACKAGE.rglob("*.py")
        if "__pycache__" not in path.parts
    }
    return {module: set(list_imports(path, paths)) for module, path in paths.items()}


def get_layer(module):
    return LAYERS.index(module.partition(".")[0] or "__init__")


def test_no_module_imports_a_layer_above_its_own(import_graph):
    upward_imports = [
        (module, imported)
        for module, imports in import_graph.items()
        for imported in imports
        if get_layer(imported) < get_layer(module) and module not in ENTRY_POINTS
    ]
    assert upward_imports == []


def test_no_import_cycle(import_graph):
    assert set(TopologicalSorter(import_graph).static_order()) >= set(import_graph)
