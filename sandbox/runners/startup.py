"""Install the probe when a test runner is imported.

This runs as `sitecustomize` in every Python of a check, so it imports as little as possible.
"""

from __future__ import annotations

import atexit
import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))


_settings: dict[str, list[str]] = {}


def setting(name: str) -> list[str]:
    """Return the values of one of the host's settings. They are not JSON, which every Python would have to import."""
    if not _settings:
        with open(os.path.join(FOLDER, "settings"), "rb") as file:
            for entry in os.fsdecode(file.read()).split("\0"):
                key, _, value = entry.partition("=")
                _settings.setdefault(key, []).append(value)
    return _settings.get(name, [])


def start() -> None:
    """Install the probe's import hooks as Python starts, then load the user's own sitecustomize."""
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != FOLDER]
    if setting("original"):  # A private copy has a probe of its own, which only redirects.
        sys.path[:] = [entry for entry in sys.path if not os.path.isdir(os.path.join(entry, __package__))]
    IMPORT_HOOKS.update((entry.partition(":")[0], _install_probe) for entry in setting("runner"))
    sys.meta_path.insert(0, _HookFinder())
    from . import bytecode, imports

    IMPORT_HOOKS["_pytest.assertion.rewrite"] = bytecode.cache_rewritten_tests
    bytecode.start()
    atexit.register(imports.report)
    for original in setting("original"):
        imports.start(original, setting("workspace")[0])
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")  # The user's own, which ours shadows.
    except ImportError:
        sys.modules["sitecustomize"] = ours


def find_in_later_finders(current: object, name: str, path: Any, target: Any) -> Any:
    for finder in sys.meta_path[sys.meta_path.index(current) + 1 :]:  # type: ignore[arg-type]
        spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
        if spec is not None:
            return spec
    return None


def _add_pytest_plugin(config: Any) -> None:
    # Not through PYTEST_PLUGINS: a child that inherited it without our PYTHONPATH would not start.
    config.default_plugins = (*config.default_plugins, __package__ + ".for_pytest")


def _install_probe(module: Any) -> None:
    runner = dict(entry.split(":") for entry in setting("runner"))[module.__name__]
    __import__(f"{__package__}.for_{runner}", fromlist=["install"]).install(module)


def _pass_probe_to_children(_launcher: Any) -> None:
    """Put the probe back into the variables of the commands that tox, nox or Hatch starts. They drop or replace it."""
    import subprocess

    plain = subprocess.Popen.__init__
    names = ("PYTHONPYCACHEPREFIX", "SUPERVISOR_COUNTING")
    inherited = {name: os.environ[name] for name in names if name in os.environ}

    def start_child(popen: Any, *arguments: Any, **options: Any) -> None:
        env = options.get("env")
        if env is not None:
            rest = [folder for folder in env.get("PYTHONPATH", "").split(":") if folder and folder != FOLDER]
            options["env"] = {**env, **inherited, "PYTHONPATH": ":".join([FOLDER, *rest])}
        plain(popen, *arguments, **options)

    subprocess.Popen.__init__ = start_child  # type: ignore[method-assign,assignment]


IMPORT_HOOKS: dict[str, Any] = {
    "_pytest.config": _add_pytest_plugin,
    "tox.run": _pass_probe_to_children,
    "nox.command": _pass_probe_to_children,
    "hatch.cli": _pass_probe_to_children,
}


class _HookFinder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        spec = find_in_later_finders(self, name, path, target) if name in IMPORT_HOOKS else None
        if spec is not None and spec.loader is not None:
            spec.loader = _HookLoader(spec.loader)
        return spec


class _HookLoader:
    """Loads a module with its real loader, then calls the module's entry in IMPORT_HOOKS."""

    def __init__(self, loader: Any) -> None:
        self._loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        IMPORT_HOOKS[module.__name__](module)
