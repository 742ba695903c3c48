"""Telling a command where the proxy and the gateway are, and giving it stand-ins for the keys."""

from collections.abc import Sequence
from dataclasses import replace

from ..backends.workspace import Command
from ..policy.models import Upstream
from ..policy.secrets import is_placeholder

HOME = "127.0.0.1"
# The sandbox's own servers, the gateway and the allowed ports of the host are all found there.
NOT_BY_PROXY = "localhost,127.0.0.1,::1"


def with_proxy(command: Command, address: str) -> Command:
    names = {"http_proxy": address, "https_proxy": address, "all_proxy": address, "no_proxy": NOT_BY_PROXY}
    added = {spelling: value for name, value in names.items() for spelling in (name, name.upper())}
    return replace(command, env={**command.env, **added, "NODE_USE_ENV_PROXY": "1"})


def with_gateway(command: Command, upstream: Upstream, address: str, arguments: Sequence[str]) -> Command:
    def keyless(value: str) -> str:
        for stand_in, key in upstream.keys.items():
            value = value if is_placeholder(key) else value.replace(key, stand_in)
        return value

    base = address + upstream.base_path
    env = {name: keyless(value) for name, value in command.env.items()}
    env |= upstream.stand_ins | dict.fromkeys(upstream.variables, base)
    if any(name.lower() in ("http_proxy", "all_proxy") for name in env):
        spared = (env.get("no_proxy") or env.get("NO_PROXY") or HOME).split(",")
        env |= dict.fromkeys(("no_proxy", "NO_PROXY"), ",".join(spared if {HOME, "*"} & {*spared} else [*spared, HOME]))
    place = f"{{{upstream.variables[0]}}}"
    told = [word.replace(place, base) for word in arguments]
    told = told if upstream.stand_ins and told != list(arguments) else []
    return replace(command, env=env, argv=[command.argv[0], *told, *map(keyless, command.argv[1:])])
