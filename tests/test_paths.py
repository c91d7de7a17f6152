"""The package uses `nearkin.paths`, and none of the path methods that hide I/O errors."""

import ast
from pathlib import Path

import nearkin

PACKAGE = Path(nearkin.__file__).parent
ERROR_HIDING_NAMES = {
    *("exists", "is_file", "is_dir", "is_symlink", "glob", "rglob", "iglob"),
    *("lexists", "isfile", "isdir", "islink"),
}
ARCHIVE_OR_SCANDIR_NAMES = {"member", "entry"}
"""Methods of these variables are allowed: archive members do no I/O, and `os.DirEntry` raises its errors."""


def find_error_hiding_calls(source):
    return [
        f"{node.lineno}: {ast.unparse(node)}"
        for node in ast.walk(ast.parse(source))
        if isinstance(node, ast.Attribute)
        and node.attr in ERROR_HIDING_NAMES
        and ast.unparse(node.value) not in ARCHIVE_OR_SCANDIR_NAMES
    ]


def test_package_has_no_path_query_that_hides_errors():
    example = "path.exists()\nfilter(Path.is_file, paths)\nmember.is_dir()"
    assert find_error_hiding_calls(example) == ["1: path.exists", "2: Path.is_file"]
    sources = (path for path in PACKAGE.rglob("*.py") if "__pycache__" not in path.parts)
    calls = {path.name: find_error_hiding_calls(path.read_text(encoding="utf-8")) for path in sources}
    del calls["kernels.py"]  # It only searches for outdated cache files, which may stay.
    assert {name: lines for name, lines in calls.items() if lines} == {}
