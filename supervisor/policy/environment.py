"""Which variables the agent and the checks are given."""

import re
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from . import notify
from .contract import Check
from .layers import Resolved
from .models import Upstream, upstreams
from .secrets import Mask, is_placeholder, secret_in

_TRAVELS = re.compile(r"USER|LOGNAME|TZ|CI|(COLOR)?TERM|(NO|FORCE)_COLOR|GIT_(AUTHOR|COMMITTER)_.*|(?i:.*_proxy)")


class Environment:
    def __init__(self, resolved: Resolved, ours: Mapping[str, str]) -> None:
        self._ours = ours
        harmless, named = resolved.layers[0].values["sandbox"]["env"], resolved.layers[1:]
        entries = [entry for layer in named for entry in layer.values.get("sandbox", {}).get("env", ())]
        checks = resolved.policy.contract.check

        self._harmless = {name: value for name, value in self._pick(harmless).items() if not secret_in(name, value)}
        if resolved.policy.sandbox.image:
            # The rest describe this machine's toolchains, and an image has its own.
            self._harmless = {name: value for name, value in self._harmless.items() if _TRAVELS.fullmatch(name)}
        self._named = self._pick(entries)
        all_named = [*self._named.items(), *(item for c in checks for item in self._pick(c.env).items())]
        found = [(name, secret_in(name, value, named=True)) for name, value in all_named]
        # Also those that we keep back: the user's shell may have put them into the arguments.
        found += [(name, secret_in(name, value)) for name, value in ours.items()]
        self._policy = resolved.policy
        self._keys = [model.key for model in resolved.policy.model if model.key]
        found += self._pick(self._keys).items()
        found += [(name, value) for name, value in self._named.items() if name in self._keys]
        found += [("NOTIFY_URL", notify.expanded(url, ours)) for url in resolved.policy.notify.urls]
        self.mask = Mask((name, secret) for name, secret in found if secret)

        wanted = [*resolved.written_by_user("sandbox", "env"), *(entry for check in checks for entry in check.env)]
        self.unset = [entry for entry in wanted if entry.isidentifier() and entry not in ours]

    def _pick(self, entries: Iterable[str]) -> dict[str, str]:
        picked = {}
        for entry in entries:
            name, given, value = entry.partition("=")
            if given:
                picked[name] = value
            elif name.endswith("*"):
                picked |= {key: value for key, value in self._ours.items() if key.startswith(name[:-1])}
            elif name in self._ours:
                picked[name] = self._ours[name]
        return {name: value for name, value in picked.items() if not name.startswith("SUPERVISOR_")}

    @cached_property
    def upstreams(self) -> list[Upstream]:
        return upstreams(self._policy, self.for_agent(), self._ours)

    def for_agent(self) -> dict[str, str]:
        return self._harmless | self._named

    def without_secrets(self) -> dict[str, str]:
        plain = {name: value for name, value in self._named.items() if not secret_in(name, value, named=True)}
        keys = [key.strip() for key in self._pick(self._keys).values() if not is_placeholder(key.strip())]
        return {
            name: value
            for name, value in (self._harmless | plain).items()
            if name not in self._keys and not any(key in value for key in keys)
        }

    def for_check(self, check: Check) -> dict[str, str]:
        return self.without_secrets() | self._pick(check.env)


def without_values(value: Any, key: str = "") -> Any:
    """A dumped policy with the names of its variables only, and no address to notify."""
    if key == "notify":
        return notify.withheld(value)
    if isinstance(value, dict):
        return {name: without_values(item, name) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [item.partition("=")[0] if key == "env" else without_values(item) for item in value]
    return value
