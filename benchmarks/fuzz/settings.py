"""Fuzz targets for policies with their prices, .env files, and the settings of agents, tools and git."""

import json
import os
from collections.abc import Iterator

from target import TESTS, Target, require_journal_value

from supervisor.backends.home.settings import GitSettings, read_settings
from supervisor.cost.prices import PriceList
from supervisor.cost.totals import dollars
from supervisor.cost.usage import Usage
from supervisor.errors import UsageError
from supervisor.policy.agent_settings import SettingsFile
from supervisor.policy.load import resolve_policy
from supervisor.policy.schema import PrivateFolderSpec
from supervisor.policy.secrets import dotenv_secrets

DOTENV = b"""export API_KEY="a7Gk2pQ9xLm4Zr8Tw3Vb" # live\n#OLD_TOKEN='b8Hl3qR0yMn5As9Ux4Wc'\nPORT=80
DATABASE_URL=postgres://ada:c9Im4rS1zNo6@db/x\nPRIVATE_KEY="line\\none\ntwo"\n"""
SPEC = PrivateFolderSpec(source="~", variables=("env", "set-env"), overrides=("auth.key=API_KEY", "key=API_KEY"))
TOOL_SETTINGS = b"""[user]\n\tname = Ada\n[core]\n\texcludesfile = ~/.ignore\n[includeIf "gitdir:~/a/"]\n\tpath = more
[url "https://ada:pw@host/"]\ntoken = \"\"\"a\nb\"\"\"\npassword: |\n  x\n<servers><password>x</password></servers>\n"""


class PolicyTarget(Target):
    """A policy is refused with a reason, or its prices give a call a cost that is finite and not negative."""

    def seeds(self) -> Iterator[bytes]:
        yield (TESTS / "format-2/policy.toml").read_bytes()
        yield b'[[price]]\nmodel = "m*"\ninput = 1e3\noutput = "$2.5"\ncache_read = 0.1\nweb_search = 10\nabove = 2\n'

    def check(self, data: bytes) -> None:
        with self.scratch() as scratch:
            (scratch / "policy.toml").write_bytes(data)
            try:
                policy = resolve_policy(self.sample.work, "true", [str(scratch / "policy.toml")], {}).policy
            except UsageError:
                return
        (cost,) = PriceList(policy.price).charge([Usage(1 << 40, 1, 1, 1, 1, 1)], ["mock"], None, "gateway")
        assert dollars(cost.items).is_finite() and dollars(cost.items) >= 0


class DotenvTarget(Target):
    """Any .env file is searched for secrets, and a copy that keeps no variable sets none."""

    def seeds(self) -> Iterator[bytes]:
        yield from (DOTENV, DOTENV.decode().encode("utf-16"))

    def check(self, data: bytes) -> None:
        assert all(os.fsencode(secret) for _, secret in dotenv_secrets(data))
        (file := SettingsFile(".env", data)).keep_variables(["PORT"])
        assert set(SettingsFile(".env", file.dump()).data.get("env", ())) <= {"PORT"}


class AgentsTarget(Target):
    """A key that was removed from an agent's settings is not found in the copy, in any format."""

    def seeds(self) -> Iterator[bytes]:
        yield json.dumps({"env": {"API_KEY": "k1", "A": "b"}, "auth": {"key": "k2"}}).encode()
        yield b'// A comment.\n{"key": "k1", /* another */ "list": [1,],}'
        yield b"key: k1\nset-env:\n  - API_KEY=k2\nauth: &a {key: k3}\nother: *a\nday: 2026-01-31\n"
        yield b'key = "k1"\n[env]\nAPI_KEY = \'k2\'\nA = "b"\n'
        yield DOTENV
        yield b'key = "k\\u0031"\n[auth]\nkey = """\nk2\n"""\n'
        yield b"key: k1\na: !!bool yes\nb: !!timestamp 2026-01-31\nc: !!binary YQ==\nd: !!set {1}\nenv: {1: a}\n"

    def check(self, data: bytes) -> None:
        for name in ("a.json", "a.yml", "a.toml", ".env"):
            (file := SettingsFile(name, data)).remove(SPEC, ["API_KEY"])
            left = [setting.variable for setting in SettingsFile(name, file.dump()).settings(SPEC)]
            assert "API_KEY" not in left, name


class ToolsTarget(Target):
    """Any settings of a tool or of git can be copied into a private home."""

    def seeds(self) -> Iterator[bytes]:
        yield TOOL_SETTINGS

    def check(self, data: bytes) -> None:
        with self.scratch() as home:
            for name in ("settings.xml", "more"):
                (home / name).write_bytes(data)
                assert read_settings(home / name)
            git = GitSettings(home, lambda path: os.path.dirname(path) == str(home), lambda _: True)
            git.add(".gitconfig", home / "more")
            require_journal_value([settings.text for settings in git.files.values()])
            for path in git.referenced:
                os.path.realpath(path)
