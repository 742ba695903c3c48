"""Find the files, and the sections of shared files, that configure the programs which a check runs."""

import json
import re
from collections.abc import Collection

from .commands import INTERPRETERS, PLAIN_TOOLS, SHELLS, Expansion, parse_package_json

# Files that hold the settings of many programs, in sections.
SHARED_SETTINGS_FILES = ("pyproject.toml", "setup.cfg", "tox.ini")
SECTION = re.compile(
    r"^\[+(?:tool[.:])?([\w-]+)[^\n]*\]\s*?(?:#[^\n]*)?\n.*?(?=^\[+[\w\"'][^\n,]*\]\s*?(?:#[^\n]*)?$|\Z)", re.M | re.S
)
SETTINGS_ALIASES = {
    "tsc": "tsconfig",
    "eslint": "eslintConfig",
    "golangci-lint": "golangci",
    "py.test": "pytest",
    "tox": "testenv",
}
# Their files list the project's dependencies and build steps, which the agent may change as part of its work.
BUILD_TOOLS = frozenset(["cargo", "go", "uv", "poetry", "pdm", "pnpm", "yarn", "bun", "pip", "make", "cmake"])
CARGO_SETTINGS = (".cargo/config.toml", ".cargo/config")


class ToolSettings:
    """Identifies the files, and the sections of shared files, that configure the programs which a check runs."""

    def __init__(self, programs: Collection[str], expansion: Expansion) -> None:
        aliases = (SETTINGS_ALIASES[name] for name in programs if name in SETTINGS_ALIASES)
        tools = {*programs, *aliases} - PLAIN_TOOLS - BUILD_TOOLS
        names = (name for name in tools if re.fullmatch(r"\w[\w-]+", name))
        self._names = {name for name in names if not SHELLS.fullmatch(name) and not INTERPRETERS.fullmatch(name)}
        self._has_cargo = "cargo" in programs
        self._package_scripts = expansion.package_scripts
        any_name = "|".join(map(re.escape, sorted(self._names))) or "(?!)"
        self._own_file = re.compile(
            rf"(?i)\.?(?:{any_name})(?:(?:rc|file|ignore)(?:\..+)?|[.-].*(?:config|setup|workspace|preset).*"
            r"|(?:\..+)?\.(?:toml|ini|cfg|conf|jsonc?|ya?ml|xml|opts|dist))"
            rf"|\.(?:{any_name})"
        )

    def is_settings_file(self, path: str) -> bool:
        """Return whether a file holds nothing but settings of these programs."""
        name = path.rpartition("/")[2]
        if name in SHARED_SETTINGS_FILES:
            return name == "tox.ini" and "tox" in self._names
        return bool(self._own_file.fullmatch(name)) or (self._has_cargo and path.endswith(CARGO_SETTINGS))

    def merge_settings(self, path: str, rest: bytes, settings: bytes) -> bytes | None:
        """Return the content `rest` with these programs' settings taken from `settings`, or None if nothing changes."""
        name = path.rpartition("/")[2]
        if name == "package.json":
            return self._merge_package_json(parse_package_json(rest), parse_package_json(settings))
        if name not in SHARED_SETTINGS_FILES:
            return None
        base, donor = (content.decode(errors="replace").replace("\r\n", "\n") + "\n" for content in (rest, settings))
        old, new = ([found[0] for found in SECTION.finditer(text) if found[1] in self._names] for text in (base, donor))
        if "".join(old).split() == "".join(new).split():
            return None
        others = SECTION.sub(lambda found: "" if found[1] in self._names else found[0], base)
        return "\n".join([others, *new]).encode()

    def _merge_package_json(self, base: dict[str, object], donor: dict[str, object]) -> bytes | None:
        """Return the package.json `base` with the check's scripts and settings from `donor`, or None if unchanged."""

        def with_keys(rest: object, source: object, keys: Collection[str]) -> dict[str, object]:
            kept = {key: value for key, value in rest.items() if key not in keys} if isinstance(rest, dict) else {}
            return kept | ({key: source[key] for key in keys if key in source} if isinstance(source, dict) else {})

        merged = with_keys(base, donor, self._names - {"test", "type", "main", "name", "version"})
        if scripts := with_keys(base.get("scripts"), donor.get("scripts"), self._package_scripts):
            merged["scripts"] = scripts
        elif base.get("scripts"):
            del merged["scripts"]
        return None if merged == base else json.dumps(merged, indent=2).encode() + b"\n"
