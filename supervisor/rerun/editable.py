"""Python environments that import the project from the real workspace, and how to point them at a copy instead."""

import contextlib
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import unquote, urlsplit

from .. import maxima
from ..durable import read_file
from ..journal.parsing import loads

FILE_BYTES = 1 * maxima.MIB
FINDERS = ("__editable___*_finder.py", "_editable_impl_*.py", "_*_editable.py")
_MAPPED = re.compile(r"""['"]([A-Za-z_][\w.]*)['"]\s*[:,]\s*\[?['"](/[^'"]+)['"]""")


@dataclass
class Editables:
    """Paths are from the workspace's root."""

    folders: list[Path] = field(default_factory=list)  # Put on the search path by a .pth file.
    modules: dict[str, Path] = field(default_factory=dict)  # Mapped one by one, by an import hook.
    opaque: list[str] = field(default_factory=list)  # Installed editable in a way that we cannot follow.


def find_editables(workspace: Path, prefixes: Iterable[Path], recorded: set[Path]) -> Editables:
    """The files are only read: an environment may be the agent's work. `recorded` has the tree's folders."""
    found = Editables()
    for site in _sites(prefixes):
        followed = set()
        for file in sorted(site.glob("*.pth")):
            for line in _text(file).splitlines():
                named = line.strip() and not line.startswith(("#", "import ", "import\t"))
                if named and (inside := _inside(site / line.strip(), workspace)) and inside in recorded:
                    found.folders.append(inside)
                    followed.add(file.name)
        for file in (file for pattern in FINDERS for file in site.glob(pattern)):
            for name, path in _MAPPED.findall(_text(file)):
                if inside := _inside(Path(path.removesuffix("/__init__.py")), workspace):
                    found.modules.setdefault(name, inside)
                    followed.add(file.name)
        for info in site.glob("*.dist-info"):
            if _is_editable_from(info, workspace) and not any(name in _text(info / "RECORD") for name in followed):
                found.opaque.append(f"{info.name.partition('-')[0]} in {site}")
    return found


def _sites(prefixes: Iterable[Path]) -> Iterator[Path]:
    for prefix in dict.fromkeys(prefixes):
        with contextlib.suppress(OSError, ValueError):
            yield from prefix.glob("lib/python3*/*-packages")


def _text(path: Path) -> str:
    try:
        return os.fsdecode(read_file(path, FILE_BYTES)).removeprefix("\ufeff")
    except OSError:
        return ""


def _inside(path: Path, workspace: Path) -> Path | None:
    with contextlib.suppress(ValueError):
        return Path(os.path.realpath(path)).relative_to(workspace)
    return None


def _is_editable_from(info: Path, workspace: Path) -> bool:
    try:
        origin = loads(_text(info / "direct_url.json").encode())
        return bool(origin["dir_info"]["editable"] and _inside(Path(unquote(urlsplit(origin["url"]).path)), workspace))
    except (ValueError, KeyError, TypeError, AttributeError):
        return False


def search_path(editables: Editables, copy: Path, links: Path) -> list[Path]:
    """What goes on PYTHONPATH, which comes before both .pth files and import hooks. `links` is ours to fill."""
    for name, inside in sorted(editables.modules.items()):
        if not any(name.startswith(f"{other}.") for other in editables.modules):
            link = links.joinpath(*name.split("."))
            link.parent.mkdir(parents=True, exist_ok=True)
            # setuptools names a module's file without its ending.
            source = copy / inside.with_suffix("") if inside.suffix == ".py" else copy / inside
            link.symlink_to(source)
            link.with_name(f"{link.name}.py").symlink_to(f"{source}.py")
    return [*(copy / folder for folder in editables.folders), *([links] if editables.modules else [])]
