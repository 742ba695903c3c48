"""Chooses the environment variables of the agent and the checks."""

import os
import re
import shlex
import shutil
import stat
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from pathlib import Path

from ..fs import is_within
from .load import ResolvedPolicy
from .models import Upstream, resolve_upstreams
from .schema import CheckSpec
from .secrets import build_mask, find_secret, is_placeholder, may_be_secret

# These four expressions match the start of NAME=VALUE.
# The state of the user's session, which nobody misses in a sandbox. It is held back without a notice.
_SESSION = re.compile(
    r"""(?x)(?:
    SUPERVISOR_\w* | _ | PWD | OLDPWD | SHLVL | TMPDIR | (?:TMP|TEMP|TEMPDIR)(?==/) | SUDO_\w+
    # The desktop, the login and systemd.
    | XDG_(?:RUNTIME_DIR|SESSION_\w+|SEAT\w*|VTNR|ACTIVATION_TOKEN) | DBUS_\w+ | XAUTHORITY | ICEAUTHORITY
    | SESSION_MANAGER | GNOME_(?:KEYRING|TERMINAL)_\w+ | SWAYSOCK | I3SOCK | HYPRLAND_\w+ | PULSE_(?:SERVER|COOKIE)
    | SSH_(?:AGENT_PID|AGENT_LAUNCHER|CLIENT|CONNECTION|TTY|ORIGINAL_COMMAND) | GPG_TTY | \w+_ASKPASS(?:_REQUIRE)?
    | NOTIFY_SOCKET | LISTEN_(?:FDS|PID|FDNAMES) | JOURNAL_STREAM | INVOCATION_ID | WSL_INTEROP
    # Terminals and editors.
    | TMUX(?:_PANE)? | STY | ZELLIJ\w* | (?:KITTY|WEZTERM|ALACRITTY|KONSOLE|VSCODE)_\w+ | STARSHIP_SESSION_KEY
    | NVIM(?:_LISTEN_ADDRESS)? | EMACS_SOCKET_NAME
    # Encoded copies of other variables, secrets included.
    | DIRENV_\w+ | __MISE_\w+
    # The marks of a test runner, an agent or a CI step that started supervisor. One inside would think it is nested.
    | PYTEST_(?:CURRENT_TEST|VERSION|XDIST_(?:WORKER\w*|TESTRUNUID)) | NODE_TEST_CONTEXT | (?:JEST|MOCHA)_WORKER_ID
    | VITEST(?:_WORKER_ID|_POOL_ID)? | CLAUDECODE | CODEX_SANDBOX\w* | GITHUB_(?:ENV|PATH|OUTPUT|STATE|STEP_SUMMARY)
    )="""
)
_SERVICE = re.compile(
    r"(?:SSH_AUTH_SOCK|GPG_AGENT_INFO|KRB5CCNAME|(?:WAYLAND_)?DISPLAY|(?:DOCKER|CONTAINER|BUILDKIT)_HOST"
    r"|DOCKER_(?:CONTEXT|CERT_PATH|TLS_VERIFY))=|[^=]*=(?:unix:[/@a-z]|/run/user/)"
)
# Left over in a shell, these would choose a check's tests or run code before it, and the record would not show it.
_ALTERS_CHECKS = re.compile(
    r"(?:PYTEST_(?:ADDOPTS|PLUGINS)|MOCHA_OPTIONS|BASH_ENV|SHELLOPTS|BASHOPTS|MAKEFILES)=.|NODE_OPTIONS=.*--test-"
    r"|(?:GNU)?MAKEFLAGS=(?:-?|.* -)(?:[a-zA-Z]*[intq][a-zA-Z]*|-ignore-errors|-dry-run|-just-print)(?: |$)"
)
# These describe the host's own programs, and an image has others.
_DESCRIBES_HOST = re.compile(
    r"(?:PATH|HOME|HOSTNAME|SHELL|LANG|LANGUAGE|EDITOR|VISUAL|PAGER|MAIL|CC|CXX|FC|LD|AR|GOTOOLCHAIN|UV_PYTHON"
    r"|(?:LC|LD|XDG|_?CONDA|MAMBA|PYENV|NVM|RUSTUP|NVIDIA|LMOD|BASH)_[^=]*|CUDA_(?:VISIBLE_DEVICES|DEVICE_ORDER)"
    r"|(?:PYTHON|NODE|JAVA|GOLANG|RUST|CUDA|NCCL)_VERSION|(?:MAN|INFO|CLASS|MODULE)PATH|LESS(?:OPEN|CLOSE))="
)
_TERMINAL = re.compile(r"TERM|TERMCAP|TERM_PROGRAM\w*|COLUMNS|LINES")
_ABSOLUTE_PATH = re.compile(r"(?:^|[\s:=,;]|(?<!\S)-[IL])(~?/(?!/)[^\s:,;]*)")
# A command's first word, after any variables but PATH, if the shell looks for it on PATH.
_PLAIN_PROGRAM = re.compile(r"\s*(?:(?!PATH=)\w+=\S*\s+)*(\w[\w.+-]*)(?:\s|$)")
_GIT_SETTING = re.compile(r"GIT_CONFIG_(?:COUNT|(?:KEY|VALUE)_\d+)")
# Writing to a pipe, Python would show its prints late, and lose them when a signal ends it.
AGENT_DEFAULTS = {"PYTHONUNBUFFERED": "1"}
MIN_COPIED_SECRET_LENGTH = 16  # A shorter one may be part of another value by chance.
MAX_NAMES = 12  # In the notice, apart from secrets and services, which are all named.


class SandboxEnvironment:
    """The variables that a policy passes to the agent and the checks, and the mask for their secrets.

    What the policy asks for by name always reaches the agent. The host's other variables are inherited, unless there
    is a reason to hold them back. `workspace` tells which paths lead to the same files in an image.
    """

    def __init__(self, resolved: ResolvedPolicy, host_env: Mapping[str, str], workspace: Path | None = None) -> None:
        self._host_env, self._policy, self._workspace = host_env, resolved.policy, workspace
        toolchain, later_layers = resolved.layers[0].values["sandbox"]["env"], resolved.layers[1:]
        entries = [entry for layer in later_layers for entry in layer.values.get("sandbox", {}).get("env", ())]
        check_entries = [entry for check in resolved.policy.contract.check for entry in check.env]

        self._requested = self._select(entries)
        self.own: dict[str, str] = {}  # Those that supervisor sets for the agent and the checks alike.
        self._keys = [model.key for model in resolved.policy.model if model.key]
        for_checks = [item for entry in check_entries for item in self._select([entry]).items()]
        self.mask = build_mask(resolved.policy, host_env, [*self._requested.items(), *for_checks])

        listed = self._select(toolchain)
        offered = {
            name: value
            for name, value in host_env.items()
            if name not in self._requested and not _SESSION.match(f"{name}={value}")
        }
        self._withheld = self._find_sensitive(offered, listed, check_entries)
        self._unsuitable: list[str] = []  # Harmless, but not listed, or of no use in the image.
        self._inherited: dict[str, str] = {}
        image = resolved.policy.sandbox.image
        for name, value in offered.items():
            if name in self._withheld or (image and _describes_host(name, value, is_toolchain=name in listed)):
                continue
            is_allowed = resolved.policy.sandbox.pass_env == "safe" or name in listed
            if is_allowed and not (image and self._leads_out_of_image(value)):
                self._inherited[name] = value
            else:
                self._unsuitable.append(name)

        named = [*resolved.written_by_user("sandbox", "env"), *check_entries]
        self._unset = [entry for entry in named if entry.isidentifier() and entry not in host_env]

    def _find_sensitive(self, offered: dict[str, str], listed: dict[str, str], check_entries: list[str]) -> set[str]:
        """Return the names of the variables that hold a secret, or that lead to a service outside."""
        # Whatever these look like, the policy has them for one check, the gateway or a notification alone.
        notify = " ".join([*self._policy.notify.urls, self._policy.notify.command or ""])
        reserved = {*self._select(entry for entry in check_entries if "=" not in entry), *self._keys}
        reserved.update(re.findall(r"\$\{?(\w+)", notify))
        secrets = {
            name: secret
            for name, value in self._host_env.items()
            if not _GIT_SETTING.fullmatch(name) and (secret := find_secret(name, value))
        }
        values = [*secrets.values(), *self._select(self._keys).values()]
        copied = [value.strip() for value in values if len(value.strip()) >= MIN_COPIED_SECRET_LENGTH]
        found = set()
        for name, value in offered.items():
            is_private = name not in listed and (name in reserved or any(secret in value for secret in copied))
            is_secret = name in secrets or (may_be_secret(name, value) and not _GIT_SETTING.fullmatch(name))
            if is_private or is_secret or _SERVICE.match(f"{name}={value}") or _is_socket(value):
                found.add(name)
        # Git refuses to start if only some of these are set.
        git = {name: value for name, value in offered.items() if _GIT_SETTING.fullmatch(name)}
        return found | git.keys() if found & git.keys() or _has_secret_git_setting(git) else found

    def _leads_out_of_image(self, value: str) -> bool:
        """Whether a value has a path that exists on the host, and that a container is not shown."""
        workspace, sandbox = self._workspace or Path("/"), self._policy.sandbox
        shown = [workspace / os.path.expanduser(path) for path in (*sandbox.read, *sandbox.write)]
        shown += [workspace] if self._workspace else []
        paths = (Path(os.path.normpath(os.path.expanduser(path))) for path in _ABSOLUTE_PATH.findall(value))
        return any(path.name and os.path.exists(path) and not is_within(path, shown) for path in paths)

    def _select(self, entries: Iterable[str]) -> dict[str, str]:
        """Return the variables that entries of the form NAME, NAME=VALUE or PREFIX_* refer to."""
        selected = {}
        for entry in entries:
            name, has_value, value = entry.partition("=")
            if has_value:
                selected[name] = value
            elif name.endswith("*"):
                selected |= {key: value for key, value in self._host_env.items() if key.startswith(name[:-1])}
            elif name in self._host_env:
                selected[name] = self._host_env[name]
        return {name: value for name, value in selected.items() if not name.startswith("SUPERVISOR_")}

    @cached_property
    def upstreams(self) -> list[Upstream]:
        served = resolve_upstreams(self._policy, self.for_agent(), self._host_env)
        if self._policy.network.mode == "open":
            return served
        # An address that was only inherited must not become a way out of a closed network.
        asked = {upstream.variables[0] for upstream in resolve_upstreams(self._policy, self._requested, self._host_env)}
        return [upstream for upstream in served if upstream.variables[0] in asked]

    def for_agent(self, *, tty: bool = False) -> dict[str, str]:
        """Return the agent's variables. With `tty` it has a terminal of its own, which is not the submitter's."""
        inherited = {name: value for name, value in self._inherited.items() if not (tty and _TERMINAL.fullmatch(name))}
        return AGENT_DEFAULTS | ({"TERM": "xterm-256color"} if tty else {}) | inherited | self._requested | self.own

    def without_secrets(self) -> dict[str, str]:
        """Return the agent's variables without secrets, models' keys, and inherited ones that would alter a check."""
        inherited = {name: value for name, value in self._inherited.items() if name not in self._altering_checks}
        plain = {name: value for name, value in self._requested.items() if not find_secret(name, value, named=True)}
        keys = [key.strip() for key in self._select(self._keys).values() if not is_placeholder(key.strip())]
        return {
            name: value
            for name, value in (inherited | plain).items()
            if name not in self._keys and not any(key in value for key in keys)
        }

    def for_check(self, check: CheckSpec) -> dict[str, str]:
        return self.without_secrets() | self._select(check.env) | self.own

    @cached_property
    def _altering_checks(self) -> list[str]:
        return sorted(name for name, value in self._inherited.items() if _ALTERS_CHECKS.match(f"{name}={value}"))

    def bypassed_program(self, check: CheckSpec) -> str | None:
        """Return the check's program in the project's virtual environment, if PATH leads to another one."""
        command = _PLAIN_PROGRAM.match(check.run)
        if command is None or self._workspace is None or self._policy.sandbox.image:
            return None
        folders = self.for_check(check).get("PATH", os.defpath).split(":")
        found = shutil.which(command[1], path=":".join(str(self._workspace / folder) for folder in folders))
        for environment in (".venv", "venv"):
            own = self._workspace / environment / "bin" / command[1]
            if found and os.access(own, os.X_OK):
                return None if own.parent.samefile(Path(found).parent) else f"{environment}/bin/{command[1]}"
        return None

    def notices(self) -> Iterator[str]:
        """Yield the lines about an environment that is not active, and variables that are not passed, never a value."""
        for program in dict.fromkeys(filter(None, map(self.bypassed_program, self._policy.contract.check))):
            yield (
                f"the checks will not use {program}, since that environment is not active. "
                "Activate it, or write that path in the check"
            )
        yield from (f"{name} is not set in your environment, so it is not passed to the run" for name in self._unset)
        replaced = {name for upstream in self.upstreams for name in upstream.stand_ins}
        # A variable that a check names is meant for that check alone, and gets there.
        passed = replaced.union(*(self._select(check.env) for check in self._policy.contract.check))
        unsuitable = sorted(set(self._unsuitable) - passed)
        names = [*sorted(self._withheld - passed), *unsuitable[:MAX_NAMES]]
        from_checks = [name for name in self._altering_checks if self._policy.contract.check and name not in passed]
        if names or from_checks:
            more = f" and {rest} more" if (rest := len(unsuitable) - MAX_NAMES) > 0 else ""
            parts = [f"the sandbox: {', '.join(names)}{more}"] * bool(names)
            parts += [f"the checks: {', '.join(from_checks)}"] * bool(from_checks)
            entry = _entry_for([*names, *from_checks][0])
            yield f"variables not passed to {'; not to '.join(parts)}. To pass one, add --env {entry}"


def _has_secret_git_setting(variables: Mapping[str, str]) -> bool:
    """Whether a GIT_CONFIG_KEY_n and its GIT_CONFIG_VALUE_n have a secret. A URL with a login may be in the key."""
    return any(
        "extraheader" in key.lower()
        or find_secret("", key)
        or find_secret(key.rpartition(".")[2], variables.get(name.replace("KEY", "VALUE"), ""))
        for name, key in variables.items()
        if "KEY" in name
    )


def _entry_for(name: str) -> str:
    """Return the value of --env that passes a variable, quoted for a shell."""
    if _GIT_SETTING.fullmatch(name):
        return "'GIT_CONFIG_*'"
    return shlex.quote(re.sub(r"(?as)\W.*", "*", name))  # The name of an exported function ends with %%.


def _describes_host(name: str, value: str, *, is_toolchain: bool) -> bool:
    return bool(_DESCRIBES_HOST.match(f"{name}=") or (is_toolchain and _ABSOLUTE_PATH.search(value)))


def _is_socket(value: str) -> bool:
    try:
        return value.startswith("/") and stat.S_ISSOCK(os.stat(value.partition(",")[0]).st_mode)
    except (OSError, ValueError):
        return False
