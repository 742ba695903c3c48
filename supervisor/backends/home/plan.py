"""Decide what a sandbox sees of the home folders. This reads the disk, and changes nothing."""

import contextlib
import glob
import os
import pwd
import re
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from ... import shell
from ...fs import is_within, read_file, real_path, scan_folder
from . import allowed, pnpm
from .settings import GitSettings, SanitizedSettings, read_settings

# Hiding one of these would break every program, whatever a variable or /etc/passwd says.
SYSTEM_FOLDERS = frozenset(
    Path("/", name)
    for name in """. bin sbin lib lib64 etc opt dev dev/null dev/shm proc sys run tmp var var/tmp var/cache var/lib usr
    usr/bin usr/sbin usr/lib usr/share usr/local usr/local/share""".split()  # noqa: SIM905
)
FIRST_USER_ID, NOBODY = 1000, 65534
MAX_LINKS = 40  # The kernel's limit for one path.
MAX_ARGUMENTS = 1000
# A folder with one of these is an environment or an SDK, all of which its programs need.
_INSTALLATION_MARKERS = ("pyvenv.cfg", "conda-meta", "pkg/tool", "lib/modules", "bin/cache/dart-sdk")
_EDITABLE_PATH = re.compile(r"""(?m)^(/.+)|: \[?['"](/[^'"]+)['"]""")  # In a .pth file, or in a finder's table.
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "share")


class UserHome:
    """The user's home folder, together with the parts of it that variables have moved elsewhere."""

    def __init__(self, environ: Mapping[str, str], writable: Sequence[Path]) -> None:
        self.path = Path(os.path.abspath(environ.get("HOME") or os.path.expanduser("~")))
        self.real = real_path(self.path)
        self.variables = dict(environ)
        self.moved: dict[str, Path] = {}  # By variable.
        for name in allowed.FOLDER_VARIABLES:
            value = environ.get(name, "")
            value = f"{self.path}{value[1:]}" if value.startswith("~/") else value
            # A folder that the sandbox may write to is used where it is.
            if value.startswith("/") and ":" not in value and not is_within(real_path(value), writable):
                self.moved[name] = Path(os.path.normpath(value))
        places = {"": self.path} | {allowed.FOLDER_VARIABLES[name]: path for name, path in self.moved.items()}
        self._places = sorted(places.items(), key=lambda item: -len(item[0]))
        roots = [(name, root) for name, place in places.items() for root in (place, real_path(place))]
        usable = (item for item in roots if item[1] not in SYSTEM_FOLDERS)
        self._roots = sorted(usable, key=lambda item: (-len(item[1].parts), item[0]))

    @cached_property
    def shared_folders(self) -> list[Path]:
        """The real paths of the home itself, and of the folders in it that all programs share."""
        return [self.real, *(real_path(self.locate(name)) for name in allowed.SHARED_FOLDERS)]

    @cached_property
    def hf_token(self) -> Path:
        return UserHome(self.variables, ()).locate(".cache/huggingface/token")

    def locate(self, name: str) -> Path:
        """Return where a path that is relative to the home folder is on this host."""
        part, place = next(item for item in self._places if not item[0] or f"{name}/".startswith(f"{item[0]}/"))
        return place / name[len(part) :].lstrip("/")

    def find(self, pattern: str) -> Iterator[tuple[str, Path]]:
        """Yield the relative name and the place of each existing path that matches a pattern of allowed.py."""
        parent = pattern.partition("*")[0].rpartition("/")[0] if "*" in pattern else pattern
        place = self.locate(parent)
        if parent == pattern:
            yield from [(pattern, place)] if os.path.exists(place) else []
        else:
            for name in sorted(glob.glob(pattern[len(parent) + 1 :], root_dir=place)):
                yield f"{parent}/{name}", place / name

    def name_of(self, path: Path) -> str | None:
        """Return a path's name relative to the home folder, which is "." for the folder itself, or None if outside."""
        for name, place in self._roots:
            if is_within(path, [place]):
                return os.path.normpath(os.path.join(name, path.relative_to(place)))
        return None


@dataclass
class HomePlan:
    """What is hidden in the home folders, what stays readable there, and what a private home is given.

    The keys of `links`, `folders`, `trees` and `settings` are paths relative to the private home.
    """

    user: UserHome
    writable: Sequence[Path]
    denied: Sequence[Path]  # Hidden by name in the policy. Only a grant opens these.
    hidden: list[Path] = field(default_factory=list)
    readable: list[Path] = field(default_factory=list)  # Real paths.
    symlinks: dict[Path, Path] = field(default_factory=dict)  # Those on the way to a readable path, with their targets.
    links: dict[str, Path] = field(default_factory=dict)
    folders: dict[str, Path] = field(default_factory=dict)  # Each of their entries is linked.
    trees: dict[str, Path] = field(default_factory=dict)  # Each file in them is linked.
    settings: dict[str, SanitizedSettings] = field(default_factory=dict)
    typed: tuple[Path, ...] = ()  # The real paths that are readable because the user typed them in a command.

    def is_hidden(self, path: Path) -> bool:
        """Return whether the sandbox cannot read a real path."""
        shown, hidden = {*self.readable, *self.writable}, {*self.hidden, *self.denied}
        for folder in (path, *path.parents):
            if folder in shown:
                return False
            if folder in hidden:
                return True
        return False

    def copy(self) -> "HomePlan":
        return replace(self, readable=[*self.readable], symlinks={**self.symlinks}, links={**self.links})

    def environment(self, env: Mapping[str, str], root: Path) -> dict[str, str]:
        """Return a command's variables, with those that lead into the user's home leading into the private one."""
        moved = {name for name, path in self.user.moved.items() if self.user.variables.get(name) == env.get(name)}
        changed = {name: str(root / allowed.FOLDER_VARIABLES[name]) for name in moved}
        for name, value in env.items():
            if name not in moved and value.startswith("/") and ":" not in value and len(value) < 4096:
                part = self.user.name_of(Path(os.path.normpath(value))) or ""
                if part.startswith((".", "micromamba")) and self.is_hidden(real_path(value)):
                    changed[name] = str(root / part)
        is_granted = is_within(real_path(self.user.path), self.writable)  # Then the home is used where it is.
        if env.get("HOME") in (None, self.user.variables.get("HOME")) and not is_granted:
            changed["HOME"] = str(root)
        if "PATH" in env:  # So that what is installed in the private home is found.
            names = (self.user.name_of(folder) for folder in _absolute_paths(env["PATH"]))
            ours = [str(root / name) for name in names if name and f"{name}/*" in allowed.TOOLCHAINS]
            changed["PATH"] = ":".join([env["PATH"], *ours])
        # Otherwise Poetry makes a missing environment in the private home, where neither checks nor the user find it.
        poetry = self.settings.get(".config/pypoetry/config.toml")
        if shutil.which("poetry", path=env.get("PATH")) and not (poetry and "in-project" in poetry.text):
            changed["POETRY_VIRTUALENVS_IN_PROJECT"] = env.get("POETRY_VIRTUALENVS_IN_PROJECT", "true")
        if shutil.which("pnpm", path=env.get("PATH")):  # Since version 11, it does not read pnpm.SETTINGS.
            changed["pnpm_config_store_dir"] = str(root / pnpm.STORE)
        # Java takes the home folder from /etc/passwd.
        if shutil.which("java", path=env.get("PATH")):
            changed["MAVEN_OPTS"] = f"{env.get('MAVEN_OPTS', '')} -Duser.home={root}".strip()
            if "GRADLE_USER_HOME" not in env:
                changed["GRADLE_USER_HOME"] = str(root / ".gradle")
        # Where its whole folder is granted, Hugging Face would fail on finding a token that it cannot read.
        if is_within(token := real_path(self.user.hf_token), self.writable) and self.is_hidden(token):
            changed["HF_TOKEN_PATH"] = str(root / ".huggingface-token")
        return {**env, **changed}

    def show(self, path: Path, *, granted: bool = False) -> bool:
        """Make a path readable, and return whether it is.

        Unless the user `granted` it, it may not be a whole home, and may not be reached through a symlink that an
        agent or a repository could have made.
        """
        real, symlinks = resolve(path)
        if not os.path.exists(real):
            return False
        if not granted:
            untrusted = any(is_within(link, self.writable) for link in symlinks)
            is_whole = any(is_within(folder, [real]) for folder in self.user.shared_folders)
            if untrusted or is_whole or is_within(real, self.denied):
                return False
        self.symlinks |= symlinks
        if self.is_hidden(real):
            self.readable.append(real)
        return True

    def link(self, path: Path, *, granted: bool = False) -> None:
        """Make a path readable, and if it is in the user's home, reachable by the same name in the private one."""
        if self.show(path, granted=granted) and (name := self.user.name_of(Path(os.path.normpath(path)))):
            self.links[name] = real_path(path)

    def show_program(self, program: Path) -> None:
        """Make a program readable, with its installation."""
        real = real_path(program)
        for folder in {program.parent, real.parent}:
            if folder.name in ("bin", "sbin", "condabin"):
                self._show_installation(folder)
        if self.show(program) and "node_modules" in real.parts:
            self.show(Path(*real.parts[: real.parts.index("node_modules") + 1]))

    def show_source(self, folder: Path) -> None:
        """Make a folder of libraries readable. Of a project, leave out the dot files, such as its `.env`."""
        if not _is_project(folder):
            self.show(folder)
        elif self.is_hidden(real := real_path(folder)) and real not in self.user.shared_folders:
            for entry in scan_folder(folder):
                if entry.name[0] != "." and not entry.is_symlink():
                    self.show(Path(entry.path))

    def show_search_path(self, folder: Path) -> None:
        """Make a folder on PATH readable, with the programs that its symlinks lead to."""
        if real_path(folder) in SYSTEM_FOLDERS or not self._show_installation(folder):
            return
        for entry in scan_folder(folder):
            if entry.is_symlink() and _is_program(entry.path) and self.is_hidden(real_path(entry.path)):
                self.show_program(Path(entry.path))

    def _show_installation(self, folder: Path) -> bool:
        """Make a folder of programs readable, with the libraries beside it. Return False if it cannot be trusted."""
        if is_within(real_path(folder), self.writable) or not self.show(folder):
            return False
        prefix = folder.parent
        if not self.is_hidden(real_path(prefix)) and not is_environment(prefix):
            return True
        for source in editable_sources(prefix):
            self.show_source(source)
        is_project = _is_project(prefix)
        if not is_project and any(os.path.exists(prefix / marker) for marker in _INSTALLATION_MARKERS):
            self.show(prefix)
        elif folder.name.endswith("bin"):
            is_shared = is_project or self.user.name_of(prefix) in (".", ".local")  # There, `share` holds data.
            for name in (*_BESIDE_BIN[: -1 if is_shared else None], "pyvenv.cfg"):
                self.show(prefix / name)
        with contextlib.suppress(OSError):
            base = re.search(rb"(?m)^home = (/.*)", read_file(prefix / "pyvenv.cfg", 1 << 16))
            if base and self.is_hidden(real_path(python := Path(os.fsdecode(base[1].strip())))):
                self._show_installation(python)
        return True


def resolve(path: Path) -> tuple[Path, dict[Path, Path]]:
    """Return a path's real path, and the symlinks on the way there with their targets."""
    real, pending, symlinks = Path("/"), list(reversed(path.parts[1:])), {}
    followed = 0
    while pending:
        name = pending.pop()
        real = real.parent if name == ".." else real / name
        if followed < MAX_LINKS and os.path.islink(real):
            followed += 1
            symlinks[real] = target = Path(os.readlink(real))
            real = Path("/") if target.is_absolute() else real.parent
            pending += reversed(target.parts[target.is_absolute() :])
    return real, symlinks


def plan_home(
    environ: Mapping[str, str],
    writable: Sequence[Path],
    denied: Sequence[Path],
    private: Sequence[Path],
    *,
    image: bool,
    mounts: bool = False,
) -> HomePlan:
    """Plan what every sandbox of a run sees of the home folders.

    `denied` are all the paths that the policy hides, and `private` those that the user hid, where not even a
    settings file is read. An `image` gets no toolchains, since it has its own. Without `mounts`, a hidden
    file can be seen to exist.
    """
    user = UserHome(environ, writable)
    plan = HomePlan(user, writable, denied, _folders_to_hide(user))
    for pattern in allowed.DOWNLOADS if image else (*allowed.TOOLCHAINS, *allowed.DOWNLOADS):
        stem = pattern.removesuffix("/**").removesuffix("/*")
        table = plan.trees if pattern.endswith("/**") else plan.links if stem == pattern else plan.folders
        for name, path in user.find(stem):
            if plan.show(path):  # Among the matches of a `*`, a symlink is another name for one of them.
                (plan.links if "*" in stem and path.is_symlink() else table)[name] = real_path(path)
    if not image:
        search_path = _absolute_paths(environ.get("PATH", ""))
        for folder in search_path:
            plan.show_search_path(folder)
        # PATH may lead into another home, as it does after sudo. The toolchains there need their other folders too.
        for other in {str(folder).partition("/.")[0] for folder in search_path if "/." in str(folder)}:
            if Path(other) != user.path and plan.is_hidden(real_path(other)):
                for pattern in allowed.TOOLCHAINS:
                    for _, path in UserHome({"HOME": other}, ()).find(pattern.removesuffix("/*")):
                        plan.show(path)
        for name in allowed.TOOLCHAIN_VARIABLES:
            for path in _absolute_paths(environ.get(name, "")):
                show = plan.show_source if name.endswith("PATH") else plan.show
                show(path)
                if name == "VIRTUAL_ENV":
                    plan.show_search_path(path / "bin")
    is_inside = any(is_within(path, [real_path(user.path)]) for path in writable[:1])
    yarn_sees_home = not mounts and is_inside and bool(shutil.which("yarn", path=environ.get("PATH")))
    _plan_settings(plan, private, image=image, yarn_sees_home=yarn_sees_home)
    # Otherwise pnpm tries hard links to find a place for its store, and settles for the workspace.
    rc = plan.settings.get(pnpm.SETTINGS, SanitizedSettings("", False))
    plan.settings[pnpm.SETTINGS] = rc._replace(text=rc.text + pnpm.STORE_SETTINGS)
    # A link such as ~/data, to a folder on another disk, keeps working.
    for entry in scan_folder(user.path):
        if entry.is_symlink() and entry.name[0] != "." and not image and not plan.is_hidden(real_path(entry.path)):
            plan.link(Path(entry.path))
    return plan


def _plan_settings(plan: HomePlan, private: Sequence[Path], *, image: bool, yarn_sees_home: bool) -> None:
    def find(patterns: Iterable[str]) -> Iterator[tuple[str, Path]]:
        return (item for pattern in patterns for item in plan.user.find(pattern) if may_read(item[1]))

    def may_read(path: Path) -> bool:
        real, symlinks = resolve(path)
        return not is_within(real, private) and not any(is_within(link, plan.writable) for link in symlinks)

    git = GitSettings(plan.user.path, may_read, lambda path: not is_within(real_path(path), plan.writable))
    for name, path in find([".gitconfig", ".config/git/config"]):
        git.add(name, path)
    plan.settings |= git.files
    for path in git.referenced:
        plan.show(path)
    for name, path in find(allowed.SETTINGS):
        if image and name.startswith((".rustup", ".tool-versions", ".python-version")):
            continue  # These choose among the host's toolchains.
        if settings := read_settings(path):
            plan.settings[name] = settings
            # Some tools also look in each folder above the workspace, and fail on a file that they cannot read.
            if name in allowed.SETTINGS_IN_PARENTS and not settings.had_secrets and not image:
                plan.show(path, granted=name == ".npmrc" and yarn_sees_home)


def editable_sources(prefix: Path) -> Iterator[Path]:
    """Yield the folders from which a Python environment imports its editable installs."""
    for packages in glob.glob("lib/python*/site-packages", root_dir=prefix):
        for entry in scan_folder(prefix / packages):
            if entry.name.endswith(".pth") or entry.name.startswith("__editable__"):
                with contextlib.suppress(OSError):
                    found = _EDITABLE_PATH.findall(os.fsdecode(read_file(Path(entry.path), 1 << 16)))
                    paths = (Path(line.strip() or quoted) for line, quoted in found)
                    yield from filter(os.path.exists, paths)


def workspace_editables(workspace: Path) -> list[Path]:
    """Return the sources of the editable installs in a workspace's own virtual environments."""
    return [path for prefix in workspace.glob("*venv") for path in editable_sources(prefix)]


def is_environment(folder: Path) -> bool:
    """Return whether a folder is a Python virtual environment or a conda environment."""
    return any(os.path.exists(folder / name) for name in ("pyvenv.cfg", "conda-meta"))


def _is_project(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in (".git", ".env"))


def _is_program(path: str | Path) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def _absolute_paths(value: str) -> list[Path]:
    return [Path(item) for item in dict.fromkeys(value.split(":")) if item.startswith("/")]


def _folders_to_hide(user: UserHome) -> list[Path]:
    """Return the real paths of all users' homes, and of the places to which parts of this user's were moved."""
    homes = {user.path, Path("/root"), *_local_homes()}
    with contextlib.suppress(KeyError):
        homes.add(Path(pwd.getpwuid(os.getuid()).pw_dir))
    # Users from LDAP cannot be listed, but their homes lie beside ours, in a folder such as /nfs/users.
    parents = {path.parent for home in homes for path in (home, real_path(home))}
    homes |= {Path("/home"), *(path for path in parents if re.fullmatch(r"homes?\d*|users?\d*", path.name, re.I))}
    # Where quotas are small, ~/.cache is often a link to another disk. A dotfile manager makes links too.
    moved = [entry.path for entry in scan_folder(user.path) if entry.name[0] == "." and entry.is_symlink()]
    shared = (entry for name in allowed.SHARED_FOLDERS for entry in scan_folder(user.locate(name)))
    moved += [entry.path for entry in shared if entry.is_symlink()]
    found = {real_path(path) for path in (*homes, *user.moved.values())}
    found |= {path for path in map(real_path, moved) if os.path.exists(path) and path.stat().st_uid == os.getuid()}
    found = {path for path in found - SYSTEM_FOLDERS if os.path.exists(path)}
    return sorted(path for path in found if not is_within(path, found - {path}))


def _local_homes() -> Iterator[Path]:
    """Yield the homes of the people in /etc/passwd. Those of system accounts hold programs and services' data."""
    with contextlib.suppress(OSError):
        for line in os.fsdecode(Path("/etc/passwd").read_bytes()).splitlines():
            fields = line.split(":")
            if len(fields) == 7 and fields[2].isdecimal() and FIRST_USER_ID <= int(fields[2]) != NOBODY:
                yield from _absolute_paths(fields[5])


def show_typed_paths(plan: HomePlan, argv: Sequence[str], workspace: Path, search_path: str) -> None:
    """Make a command's program readable, and each path that the user typed as an argument or as `NAME=PATH`."""
    commands = [list(argv)]
    if script := shell.inline_script(list(argv)):
        commands += _script_commands(script, plan.user.path)
    for index, words in enumerate(commands):
        for position, word in enumerate(words[:MAX_ARGUMENTS]):
            for text in {word, word.partition("=")[2]} - {""}:
                if position == 0 and "/" not in text:
                    text = shutil.which(text, path=search_path) or "."
                path = plan.user.path / text[2:] if text.startswith("~/") else workspace / text
                if not os.path.exists(path):
                    continue
                if path.parent.name == "bin" and is_environment(path.parent.parent):
                    plan.show_search_path(path.parent)  # Its python is a symlink, and its activate is no program.
                    prefix = path.parent.parent
                    _show_typed(plan, prefix, is_new=bool(plan.user.name_of(path)) and not _is_project(prefix))
                # A script names files to test, skip or write as well, so there a dot file is not taken as a grant.
                elif not (index and position and "/." in f"/{plan.user.name_of(real_path(path))}"):
                    is_new = plan.is_hidden(real_path(path))
                    if is_new and _is_program(path):
                        plan.show_program(path)
                    _show_typed(plan, path, is_new=is_new)


def _show_typed(plan: HomePlan, path: Path, *, is_new: bool) -> None:
    if is_new and not is_within(real_path(path), plan.writable) and plan.show(path):
        plan.link(path)
        plan.typed += (real_path(path),)


def _script_commands(script: str, home: Path) -> Iterator[list[str]]:
    """Yield the words of each command in a shell script, with the files that it reads through `<`."""
    for command in shell.parse_nested(script):
        words = [*command.words, *(target for redirect, target in command.redirects if redirect == "<")]
        yield [re.sub(r"\$HOME\b|\$\{HOME\}", lambda _: str(home), word) for word in words]
