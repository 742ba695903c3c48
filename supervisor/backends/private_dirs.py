"""A workspace's private folders: its private homes, its caches and its agents' state. Only its sandboxes use them.

Agents that work at the same time each get a numbered set of them, a *slot*.

A sandbox can write to these folders, so the host opens them by descriptor and follows no symlink in them.

A label file lies beside them, out of the sandbox's reach, and names the host and the workspace. Its modification
time is the time of the last use. Every user of the folders holds a shared lock on it.
"""

import contextlib
import errno
import fnmatch
import glob
import json
import os
import re
import stat
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import NamedTuple

from .. import limits
from ..fs import is_still_at, open_regular, pin_folder, read_file, real_path, scan_folder, write_file
from ..locking import lock_if_supported, try_lock_once
from ..policy import agent_settings, schema
from ..policy.models import APIS, Upstream
from ..policy.secrets import is_placeholder
from .access import Confinement
from .home import allowed
from .home.build import HomeBuilder
from .home.plan import HomePlan, show_typed_paths

LABEL_FILE = "workspace"
LOGIN_SYNC_SECONDS = 0.5
SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb")
# In JSON or TOML: the command of a hook, a status line or an MCP server, as one line or as a list.
_COMMAND_SETTING = re.compile(
    r"""\b(?:command|args|notify|apiKeyHelper)"?\s*[:=]\s*("(?:[^"\\]|\\.)*"|\[[^]]*]|'.*')"""
)
_PATH_IN_COMMAND = re.compile(r"""(~|\$HOME|\$\{HOME\}|)(?:\\")?(/[^\s"'\\;|&)]+)""")


def workspace_folder(home: Path, workspace: Path) -> Path:
    """Return the folder that holds all private folders of a workspace."""
    return home / "private" / sha256(os.fsencode(workspace)).hexdigest()[:16]


class SettingsCopy(NamedTuple):
    """A settings file of the user's, and the agent's copy of it."""

    source: Path
    copy: Path
    adapt: Callable[[bytes], bytes]  # Turns the file's content into the copy's.


@dataclass
class PrivateDirs:
    """The private folders of the agent or of the checks, and the variables that point to them."""

    variables: dict[str, str] = field(default_factory=dict)
    writable: list[Path] = field(default_factory=list)
    readable: list[Path] = field(default_factory=list)
    logins: list[SettingsCopy] = field(default_factory=list)
    base: Path | None = None  # The folder that holds them all. No sandbox can write to it.
    home: HomeBuilder | None = None


class Slot:
    """The first set of a workspace's private folders that a run may use. It is locked until `close`.

    A coding agent, or a run in a private copy, has its slot to itself. Other jobs share one, and so their downloads.
    """

    def __init__(self, policy: schema.SandboxPolicy, state: Path, project: Path, *, is_exclusive: bool) -> None:
        self._top = workspace_folder(state, project)
        self._locks = contextlib.ExitStack()
        self._locks.callback(os.close, lock_workspace_folder(state, project))
        self.number = next(number for number in count(1) if self._try_lock(number, self._locks, is_exclusive))
        for number in range(self.number + 1, len(list(self._top.glob("slot-*.lock"))) + 1) if policy.private else ():
            with contextlib.ExitStack() as locks:
                if self._try_lock(number, locks, True):
                    self._take_sessions(policy, number)

    def _try_lock(self, number: int, locks: contextlib.ExitStack, is_exclusive: bool) -> bool:
        fd = os.open(self._top / f"slot-{number}.lock", os.O_RDWR | os.O_CREAT, 0o600)
        with contextlib.suppress(OSError):  # A file system without locks has only one slot.
            if not try_lock_once(fd, shared=not is_exclusive):
                os.close(fd)
                return False
        locks.callback(os.close, fd)
        return True

    def _take_sessions(self, policy: schema.SandboxPolicy, number: int) -> None:
        """Move the transcripts of an idle slot into this one, so that the agent can resume those sessions."""
        for spec in policy.private:
            theirs, ours = (_folder_for(spec, self._top / _numbered("agent", n)) for n in (number, self.number))
            for path in (path for pattern in spec.transcripts for path in glob_without_links(theirs, pattern)):
                with contextlib.suppress(OSError), contextlib.ExitStack() as stack:
                    ours.parent.mkdir(parents=True, exist_ok=True)
                    folder = ours.parent
                    for name in (ours.name, *path.relative_to(theirs).parts[:-1]):
                        (folder / name).mkdir(exist_ok=True)
                        folder = stack.enter_context(pin_folder(folder / name))
                    if not os.path.lexists(folder / path.name):
                        path.rename(folder / path.name)

    def close(self) -> None:
        self._locks.close()


def _numbered(role: str, number: int) -> str:
    return role if number == 1 else f"{role}-{number}"


def _role_folder(state: Path, project: Path, role: str, slot: Slot | None) -> Path:
    return workspace_folder(state, project) / _numbered(role, slot.number if slot else 1)


def prepare(
    policy: schema.SandboxPolicy,
    confinement: Confinement,
    state: Path,
    project: Path,
    role: str,
    commands: Sequence[str] = (),
    upstreams: Sequence[Upstream] = (),
    slot: Slot | None = None,
) -> PrivateDirs:
    """Create the private folders for a role, "agent" or "checks", and copy the user's settings into them.

    The checks have separate folders, so that the agent cannot plant files for them. They do not get the agent's login.
    `commands` are shell lines that the user typed for this role alone, so the paths in them become readable.
    The keys and addresses of `upstreams`, which the gateway serves, are left out of the settings.
    """
    base, environ, plan = _role_folder(state, project, role, slot), os.environ, confinement.home.copy()
    caches, home_name = base / "caches", "image-home" if policy.image else "home"
    folders = PrivateDirs({name: str(caches / name.lower()) for name in policy.caches}, [caches], base=base)
    weakref.finalize(folders, os.close, lock_workspace_folder(state, project))  # Locked while `folders` is referenced.
    caches.mkdir(parents=True, exist_ok=True)
    root, lock_fd, is_alone = _lock_home(base / home_name, is_shared=role == "agent")
    weakref.finalize(folders, os.close, lock_fd)
    folders.writable.append(root)
    for command in commands:
        show_typed_paths(plan, ["sh", "-c", command], confinement.workspace, environ.get("PATH", ""))
    # A virtual environment that an agent made may use a Python that it downloaded.
    agents = {_role_folder(state, project, "agent", slot), *base.parent.glob("agent*")} - {base}
    folders.readable += [top / home_name / name for top in sorted(agents) for name in allowed.SHARED_WITH_CHECKS]
    for spec in policy.private:
        if role == "agent" or spec.checks:
            _fill_folder(folders, spec, plan, _folder_for(spec, base), partial(_adapt, spec, upstreams))
            folders.variables |= {spec.home_variable: str(root)} if spec.home_variable else {}

    folders.home = HomeBuilder(plan, root, keeps_changes=role == "agent")
    folders.home.build(is_alone=is_alone)
    if role == "agent":
        lock_if_supported(lock_fd, shared=True)
    return folders


def _lock_home(first: Path, *, is_shared: bool) -> tuple[Path, int, bool]:
    """Lock a private home. Return its path, the lock's descriptor, and whether no other run uses it.

    The jobs of one slot share a home. Checks get one each, since a run clears theirs.
    """
    root, number = first, 1
    while True:
        fd = os.open(root.with_suffix(".lock"), os.O_RDWR | os.O_CREAT, 0o600)
        try:
            if try_lock_once(fd):
                return root, fd, True
        except OSError:  # The file system has no locks.
            return root, fd, False
        if is_shared:
            lock_if_supported(fd, shared=True)  # Waits for a run that is building the same home.
            return root, fd, False
        os.close(fd)
        number += 1
        root = first.with_name(f"{first.name}-{number}")


def _folder_for(spec: schema.PrivateFolderSpec, base: Path) -> Path:
    # Nested in a writable parent: Claude Code refreshes its login only if it can create a lock beside it.
    return base / (spec.variable or re.sub(r"\W+", "-", f"settings-{spec.source}")).lower() / "home"


def _fill_folder(
    folders: PrivateDirs,
    spec: schema.PrivateFolderSpec,
    plan: HomePlan,
    folder: Path,
    adapt: Callable[[str, bytes], bytes],
) -> None:
    """Give an agent's private folder the user's settings, and the name that the user's folder has in a home."""
    user_folder = agent_settings.user_folder(spec, os.environ)
    with contextlib.suppress(OSError):
        folder.unlink()  # Fails for a folder, and removes whatever the sandbox put in its place.
    folder.mkdir(parents=True, exist_ok=True)
    folders.writable.append(folder.parent)
    folders.variables |= {spec.variable: str(folder)} if spec.variable else {}

    sources = list(agent_settings.find_files(spec, os.environ))
    # Also the copies of files that the user has since deleted, and those that an agent added.
    patterns = [entry for entry in spec.files if "*" in entry]
    sources += [(each, user_folder / path.name) for each in patterns for path in glob_without_links(folder, each)]
    linked = [path for pattern in spec.links for path in _glob_in(user_folder, pattern, spec)]
    for entry, source in dict.fromkeys(sources):
        # ~/.env must not take the place of the agent's own .env.
        file = SettingsCopy(source, folder / ("home.env" if entry == "~/.env" else source.name), partial(adapt, entry))
        content = _copy_settings(file)
        if entry in spec.login:
            folders.logins.append(file)
        elif content is not None:
            linked += _named_scripts(os.fsdecode(content), user_folder, plan)
            plan.links |= {entry[2:]: file.copy} if entry.startswith("~/") else {}

    for path in dict.fromkeys(linked):
        if not plan.show(path):
            continue
        folders.readable.append(real_path(path))
        for child in scan_folder(path):
            if child.is_symlink():  # A dotfile manager links each skill or hook by itself.
                plan.show(Path(child.path))
        if user_folder not in path.parents:
            plan.link(path)
        else:
            with contextlib.suppress(OSError):
                _link_into(folder, path.relative_to(user_folder).parts, real_path(path))
    if spec.source.startswith("~/"):
        plan.links[os.path.normpath(spec.source[2:])] = folder


def _link_into(folder: Path, parts: Sequence[str], target: Path) -> None:
    """Make a symlink below a private folder. The folders on the way are real, so the agent can add to them."""
    with _pin_parent(folder / parts[0]) as path:
        if path.is_symlink() and path.readlink() != target:
            path.unlink()
        if parts[1:]:
            path.mkdir(exist_ok=True)
            _link_into(path, parts[1:], target)
        else:
            path.symlink_to(target)


def _glob_in(folder: Path, pattern: str, spec: schema.PrivateFolderSpec) -> list[Path]:
    if pattern.startswith("~/"):
        return [agent_settings.expand_home(pattern, spec, os.environ)]
    names = glob.glob(pattern, root_dir=folder)
    return [folder / name for name in names if name not in spec.files and f"!{name}" not in spec.links]


def _named_scripts(settings: str, user_folder: Path, plan: HomePlan) -> Iterator[Path]:
    """Yield the hidden scripts that the settings run. In the agent's own folder, yield the entry that holds each."""
    for command in _COMMAND_SETTING.findall(settings):
        for home, name in _PATH_IN_COMMAND.findall(command):
            path = Path(os.path.normpath(f"{plan.user.path if home else ''}{name}"))
            is_script = os.path.isfile(path) and (path.suffix in SCRIPT_SUFFIXES or os.access(path, os.X_OK))
            if is_script and user_folder in path.parents:
                yield user_folder / path.relative_to(user_folder).parts[0]
            elif is_script and plan.is_hidden(real_path(path)):
                plan.show_program(path)
                yield path


def _adapt(spec: schema.PrivateFolderSpec, upstreams: Sequence[Upstream], entry: str, content: bytes) -> bytes:
    """Return a settings file as the agent gets it: without the keys and addresses that the gateway has taken over."""
    if not upstreams and entry != "~/.env":
        return content
    file = agent_settings.SettingsFile(entry, content)
    if entry == "~/.env":  # Other programs keep their secrets there too.
        file.keep_variables(spec.dotenv)
    for upstream in upstreams:
        api = APIS[upstream.api]
        if upstream.variables[0] == api.url_variables[0]:
            file.remove(spec, (*api.url_variables, *(api.key_variables if upstream.keys else ())))
    keys = {stand_in: key for upstream in upstreams for stand_in, key in upstream.keys.items()}
    for default in spec.gateway_defaults if keys else ():
        name, _, assignment = default.partition(":")
        if name == entry:
            file.set_default(*assignment.partition("=")[::2])
    content = file.dump()
    for stand_in, key in keys.items():
        if not is_placeholder(key) and entry not in spec.login:  # A login is written back.
            content = content.replace(key.encode(), stand_in.encode())
    return content


def stat_transcripts(
    policy: schema.SandboxPolicy, home: Path, workspace: Path, slot: Slot | None = None
) -> dict[tuple[Path, Path], tuple[int, int, int]]:
    """Map each agent transcript, as (private folder, path), to its inode, size and ctime, which show later writes."""
    found = {}
    for private in (private for private in policy.private if private.transcripts):
        private_home = _folder_for(private, real_path(_role_folder(home, workspace, "agent", slot)))
        for path in (path for pattern in private.transcripts for path in glob_without_links(private_home, pattern)):
            with contextlib.suppress(OSError):
                status = path.lstat()
                found[private_home, path] = status.st_ino, status.st_size, status.st_ctime_ns
    return found


def glob_without_links(folder: Path, pattern: str) -> list[Path]:
    """Return the paths under a folder that match a glob pattern, without entering symlinks.

    `**` stands for up to three levels of folders.
    """
    if "**/" in pattern:
        return [path for depth in range(4) for path in glob_without_links(folder, pattern.replace("**/", "*/" * depth))]
    paths = [folder]
    for part in pattern.split("/"):
        folders, paths = [path for path in paths if not os.path.islink(path)], []
        for parent in folders:
            with contextlib.suppress(OSError):
                paths += [parent / name for name in sorted(fnmatch.filter(os.listdir(parent), part))]
    return paths


def open_without_links(path: Path) -> int:
    """Open a regular file by its absolute path, and raise OSError if any part of the path is a symlink."""
    with contextlib.ExitStack() as stack:
        pinned = Path("/")
        for name in path.parts[1:]:
            stack.callback(os.close, fd := os.open(pinned / name, os.O_PATH | os.O_NOFOLLOW))
            if stat.S_ISLNK(os.fstat(fd).st_mode):
                raise OSError(errno.ELOOP, "it is reached through a link", str(path))
            pinned = Path(f"/proc/self/fd/{fd}")
        return open_regular(pinned)


@contextlib.contextmanager
def _pin_parent(path: Path) -> Iterator[Path]:
    """Yield the path through a descriptor of its folder, so that a running sandbox cannot swap in a symlink."""
    with pin_folder(path.parent) as folder:
        yield folder / path.name


def _read_settings(path: Path, *, follow: bool) -> bytes | None:
    with contextlib.suppress(OSError), contextlib.nullcontext(path) if follow else _pin_parent(path) as pinned:
        return read_file(pinned, limits.MAX_AGENT_SETTINGS_BYTES, follow=follow)
    return None


def _copy_settings(file: SettingsCopy) -> bytes | None:
    """Write the copy afresh, which undoes the last run's changes, and return its content. An empty one is deleted."""
    content = file.adapt(_read_settings(file.source, follow=True) or b"") or None
    with contextlib.suppress(OSError), _pin_parent(file.copy) as pinned:
        if content is None:
            pinned.unlink()
        elif content != _read_settings(file.copy, follow=False):
            write_file(pinned, content)
    return content


@contextlib.contextmanager
def sync_logins(logins: list[SettingsCopy]) -> Iterator[None]:
    """Keep each login file and its private copy in sync during the block, since a refresh revokes the old token."""
    last_synced = {login.source: _read_settings(login.source, follow=True) for login in logins}
    stop = threading.Event()

    def sync() -> None:
        for login in logins:
            outside, inside = _read_settings(login.source, follow=True), _read_settings(login.copy, follow=False)
            with contextlib.suppress(OSError):
                if outside != last_synced[login.source]:
                    _copy_settings(login)
                    last_synced[login.source] = outside
                elif inside and outside and (refreshed := _refreshed_login(outside, login.adapt(outside), inside)):
                    write_file(real_path(login.source), refreshed)
                    last_synced[login.source] = refreshed

    def sync_until_stopped() -> None:
        while not stop.wait(LOGIN_SYNC_SECONDS):
            sync()

    thread = threading.Thread(target=sync_until_stopped, name="logins", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        sync()


def _refreshed_login(original: bytes, given: bytes, found: bytes) -> bytes | None:
    """Return the new content for the user's login file, if the agent has changed the copy that it was `given`.

    Both must be JSON objects with the same keys, unlike a logout, a partial write or a new setting. A key that the
    gateway took out of the copy stays in the user's file.
    """
    try:
        whole, before, after = json.loads(original), json.loads(given), json.loads(found)
        if not isinstance(before, dict) or not isinstance(after, dict) or before == after:
            return None
        if given == original:
            return found if before.keys() == after.keys() else None
        # The agent may drop an entry that has lost its key. It may not change one.
        merged = agent_settings.merge_json(
            whole, {key: after[key] for key in after if before.get(key) == whole.get(key)}
        )
        return json.dumps(merged).encode() if after.keys() <= before.keys() and merged != whole else None
    except (ValueError, RecursionError):
        return None


def lock_workspace_folder(home: Path, workspace: Path) -> int:
    """Lock a workspace's private folders against pruning, until the returned descriptor is closed."""
    label = workspace_folder(home, workspace) / LABEL_FILE
    while True:
        label.parent.mkdir(parents=True, exist_ok=True)
        try:
            fd = os.open(label, os.O_RDWR | os.O_CREAT, 0o600)
        except FileNotFoundError:
            continue
        lock_if_supported(fd, shared=True)
        if is_still_at(fd, label):
            with contextlib.suppress(OSError):  # If the disk is full, the folders are pruned only by their age.
                os.ftruncate(fd, os.write(fd, os.fsencode(f"{os.uname().nodename}\0{workspace}\0")))
            return fd
        os.close(fd)
