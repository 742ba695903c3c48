"""Runs as `sitecustomize` in every Python of a check, so it imports little and waits for a runner to be loaded."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


def start() -> None:
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    sys.meta_path.insert(0, _Waiting())
    if os.path.exists(os.path.join(FOLDER, "moved")):
        from . import moving

        moving.start(FOLDER)
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # The one that ours stands in front of.
    except ImportError:
        sys.modules["sitecustomize"] = ours


def find_elsewhere(asking: object, name: str, path: Any, target: Any) -> Any:
    for finder in sys.meta_path[sys.meta_path.index(asking) + 1 :]:  # type: ignore[arg-type]
        spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec
    return None


def _join_pytest(config: Any) -> None:
    # Not through PYTEST_PLUGINS: a child that inherited it without our PYTHONPATH would not start.
    config.default_plugins = (*config.default_plugins, __package__ + ".for_pytest")


def _join_unittest(runner: Any) -> None:
    from . import for_unittest

    for_unittest.join(runner)


JOINING = {"_pytest.config": _join_pytest, "unittest.runner": _join_unittest}


class _Waiting:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = find_elsewhere(self, name, path, target) if name in JOINING else None
        if spec is not None and spec.loader is not None:
            spec.loader = _Joining(spec.loader)
        return spec


class _Joining:
    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        JOINING[module.__name__](module)
