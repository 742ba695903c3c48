"""Decides which model APIs the gateway serves, at which upstream URL and with which key."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cache
from itertools import product
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from ..errors import UsageError
from .agent_settings import effective_variables, read_settings
from .errors import with_prefix
from .load import ResolvedPolicy
from .schema import ModelSpec, Policy, parse_model_url

Variables = Mapping[str, str]
# With one of these, Claude Code calls a cloud provider, and not the address that it is given.
CLAUDE_CLOUDS = ("CLAUDE_CODE_USE_BEDROCK", "CLAUDE_CODE_USE_VERTEX", "CLAUDE_CODE_USE_FOUNDRY")


class ModelApi(NamedTuple):
    url: str
    url_variables: tuple[str, ...]  # The variables that its clients read, the usual one first.
    key_variables: tuple[str, ...]
    key_header: str
    client_suffix: str = ""  # What its clients add to the address themselves.
    gateway_env: tuple[str, ...] = ()  # As `agent.gateway_env`, for clients that want the address in another form.


APIS = {
    "anthropic": ModelApi(
        "https://api.anthropic.com",
        ("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"),
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN", "AIDER_ANTHROPIC_API_KEY"),
        "x-api-key",
        "/v1",
    ),
    "openai": ModelApi(
        "https://api.openai.com/v1",
        ("OPENAI_BASE_URL", "OPENAI_API_BASE", "AIDER_OPENAI_API_BASE"),
        ("OPENAI_API_KEY", "CODEX_API_KEY", "AIDER_OPENAI_API_KEY"),
        "Authorization",
    ),
    "gemini": ModelApi(
        "https://generativelanguage.googleapis.com",
        ("GOOGLE_GEMINI_BASE_URL", "GEMINI_API_BASE"),
        ("GEMINI_API_KEY", "GOOGLE_GENERATIVE_AI_API_KEY"),
        "x-goog-api-key",
        "/v1beta",
        ("GEMINI_API_BASE={GOOGLE_GEMINI_BASE_URL}/v1beta",),  # For LiteLLM.
    ),
}


@dataclass(frozen=True)
class Upstream:
    """A model API that the gateway forwards calls to."""

    api: str
    url: str  # The gateway forwards only requests for paths below this URL.
    base_path: str  # What follows the gateway's own address in the agent's variables.
    variables: tuple[str, ...]  # The variables that are set to the gateway's address.
    stand_ins: dict[str, str]  # Variable name to stand-in, the made-up key that the agent gets.
    keys: dict[str, str] = field(repr=False)  # Stand-in to real key. If empty, the agent's own login is forwarded.

    def is_named_in(self, template: str) -> bool:
        """Return whether an entry of `agent.gateway` or `agent.gateway_env` is for this upstream, and can work.

        One that names the variable of a key works only if the agent has a stand-in there.
        """
        needs_key = any(name in template for name in APIS[self.api].key_variables)
        return f"{{{self.variables[0]}}}" in template and bool(self.stand_ins or not needs_key)


def resolve_upstreams(policy: Policy, agent_env: Variables, host_env: Variables) -> list[Upstream]:
    """Return the model APIs that the gateway is to serve.

    `agent_env` is what the agent would get without a gateway. Only keys that the policy names come from `host_env`.
    """
    if not policy.record.models:
        for key in ("cost", "tokens", "model_calls"):
            if getattr(policy.limits, key):
                raise UsageError(
                    f"limits.{key} works only if model calls are recorded",
                    hint="Add record.models = true to your policy",
                )
        return []
    keys = [name for api in APIS.values() for name in api.key_variables]
    urls = [name for api in APIS.values() for name in api.url_variables]
    agent_env = effective_variables(policy.sandbox.private, agent_env, host_env, [*keys, *CLAUDE_CLOUDS], urls)
    cloud = next((name for name in CLAUDE_CLOUDS if agent_env.get(name, "").lower() not in ("", "0", "false")), None)
    if cloud and policy.limits.cost and policy.agent.gateway_program == "claude":
        raise UsageError(
            f"limits.cost cannot be enforced: with {cloud} set, supervisor cannot see Claude Code's model calls",
            hint=f"Unset {cloud}, or remove --max-cost and limits.cost",
        )
    implied = [
        ModelSpec.model_validate({"api": name})
        for name, api in APIS.items()
        if any(agent_env.get(variable) for variable in (*api.url_variables, *api.key_variables))
    ]
    # A preset's entry with only `api` must not override the user's fuller entry, whatever the order of the layers.
    declared = sorted(policy.model, key=lambda model: bool(model.url or model.key))
    latest = {model.variable or APIS[model.api].url_variables[0]: model for model in (*implied, *declared)}
    stand_in = cache(lambda _key: _new_stand_in())  # One variable may hold the key of two models.
    return [_resolve_upstream(variable, model, agent_env, host_env, stand_in) for variable, model in latest.items()]


def gateway_notices(resolved: ResolvedPolicy, served: list[Upstream], workspace: Path) -> Iterator[str]:
    """Yield a notice if the gateway is on, but the agent's model calls will not go through it.

    Raises UsageError instead if a known agent would so escape `limits.cost`.
    """
    policy = resolved.policy
    if not policy.record.models:
        return
    for spec, name in product(policy.sandbox.private, policy.agent.workspace_settings):
        for setting, upstream in product(read_settings(spec, workspace / name), served):
            if setting.overrides and setting.variable in (*APIS[upstream.api].url_variables, *upstream.stand_ins):
                yield (
                    f"{name} sets {setting.variable}, which is ignored: an API key or address from the "
                    f"workspace is not trusted. Model calls go to {upstream.url}. Move it to the agent's "
                    "settings in your home folder, or to an environment variable"
                )
    words = policy.agent.gateway
    is_unserved = bool(words) and not any(each.is_named_in(word) for each in served for word in words)
    is_known_agent = policy.agent.gateway_env or any(folder.transcripts for folder in policy.sandbox.private)
    if policy.limits.cost and (is_unserved or (not served and is_known_agent)):
        raise UsageError(
            "limits.cost cannot be enforced: supervisor sees this agent's model "
            "calls only with an API key or a [[model]] url",
            hint="Set the agent's API key, or remove --max-cost and limits.cost",
        )
    if policy.limits.cost and not served:
        yield (
            "limits.cost counts nothing in this run, because no API key for a model is passed "
            "to the agent. Pass the key, such as --env OPENAI_API_KEY"
        )
    elif is_unserved:
        yield (
            "this agent's model calls will not be recorded. To record them, set its API key, "
            "or add a [[model]] table with a url to your policy"
        )
    elif not served and policy.agent.gateway_env:
        yield (
            "this agent's model calls will not be recorded: it has no API key for Anthropic, OpenAI or "
            "Gemini. For another provider, add a [[model]] table to your policy"
        )
    elif not served and any(
        layer.values.get("record", {}).get("models") for layer in resolved.layers if not layer.preset
    ):
        yield (
            "record.models is on, but no API key for a model is passed to the agent, so no call is recorded. Pass "
            "the key, such as --env OPENAI_API_KEY, or add a [[model]] table to your policy"
        )


def _resolve_upstream(
    variable: str, model: ModelSpec, agent_env: Variables, host_env: Variables, stand_in: Callable[[str], str]
) -> Upstream:
    """Work out one model's URL and keys. `variable` is the one from which its clients read the URL."""
    api = APIS[model.api]
    is_default = variable == api.url_variables[0]
    variables = (variable, *(name for name in api.url_variables[1:] if is_default and name in agent_env))
    url = model.url or _read_base_url(variables, {**host_env, **agent_env}) or api.url
    if model.url:
        url = url.removesuffix(api.client_suffix)
    path = urlsplit(url).path or ("/v1" if model.url and model.api == "openai" else "")

    # If the policy names no key, use only one that the agent would have received anyway.
    passed = [name for name in api.key_variables if is_default and agent_env.get(name, "").strip()]
    if model.key:
        usual_name = api.key_variables[:1] if is_default and model.key not in api.key_variables else ()
        names = [model.key, *passed, *usual_name]
        real_keys = dict.fromkeys(names, agent_env.get(model.key) or host_env.get(model.key, ""))
    else:
        real_keys = {name: agent_env[name] for name in passed}
    for name, key in real_keys.items():
        if not key.strip() or not key.strip().isascii() or not key.strip().isprintable():
            problem = "contains a line break or another invalid character" if key.strip() else "is not set"
            raise UsageError(
                f"{model.key or name} should be the API key for {url}, but it {problem}",
                hint=f"Set it: export {model.key or name}=YOUR_KEY",
            )
    by_key = {key: stand_in(key) for key in real_keys.values()}
    stand_ins = {name: by_key[key] for name, key in real_keys.items()}
    if is_default and model.api == "openai" and (by_key or model.url):
        # OpenAI clients require a key even for a local server that asks for none.
        stand_ins.setdefault(api.key_variables[0], next(iter(by_key.values()), _new_stand_in()))
    return Upstream(model.api, url, path, variables, stand_ins, {by_key[key]: key.strip() for key in by_key})


def _read_base_url(variables: tuple[str, ...], env: Variables) -> str | None:
    for name in variables:
        if env.get(name, "").strip():
            try:
                return parse_model_url(env[name])
            except ValueError as error:
                raise with_prefix(f"{name}: ", error) from None
    return None


def _new_stand_in() -> str:
    return f"sk-stand-in-{os.urandom(16).hex()}"
