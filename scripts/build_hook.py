"""A hatchling build hook that tells a user of pip on an unsupported Python what to run instead."""

import os
import platform
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PythonVersionHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        # pip builds with the interpreter that it installs into. Other frontends may build with any.
        is_pip = "PIP_BUILD_TRACKER" in os.environ
        if is_pip and platform.python_version() not in self.metadata.core.python_constraint:
            raise SystemExit(
                f"nearkin needs Python 3.14, and this is {platform.python_version()}. Run one of these:\n"
                "    python3 run.py serve                 (in a clone; it gets Python 3.14 itself)\n"
                "    uv tool install --python 3.14 .      (or a git URL in place of the dot)\n"
                "    python3.14 -m pip install ."
            )
