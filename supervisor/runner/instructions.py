"""Put supervisor's instructions on the command line of a known coding agent, where it adds to what the user asked."""

import json
import os
from collections.abc import Sequence

from ..policy.agent_settings import SettingsFile
from ..recording.coding_agents import detect_coding_agent

# The options whose value the instructions are added to.
PROMPT_OPTIONS = {
    "aider": ("-m", "--msg", "--message"),
    "amp": ("-x", "--execute"),
    "claude": ("--append-system-prompt",),
    "copilot": ("-p", "--prompt"),
    "gemini": ("-p", "--prompt", "-i", "--prompt-interactive"),
    "mini": ("-t", "--task"),
    "openhands": ("-t", "--task"),
    "qwen": ("-p", "--prompt", "-i", "--prompt-interactive"),
}
# These join the words after their subcommand into one prompt.
PROMPT_SUBCOMMANDS = {"opencode": "run", "crush": "run"}
CLAUDE_SUBCOMMANDS = ("auth", "config", "doctor", "install", "mcp", "plugin", "setup-token", "update")
CODEX_KEY = "developer_instructions"


def with_instructions(argv: Sequence[str], instructions: str) -> list[str]:
    """Return the command with the instructions in it, or unchanged if its agent is unknown or has no place for them."""
    if (agent := detect_coding_agent(argv)) is None:
        return list(argv)
    start = next(length for length in range(1, len(argv) + 1) if detect_coding_agent(argv[:length]))
    end = argv.index("--", start) if "--" in argv[start:] else len(argv)
    words = list(argv[start:end])
    if agent == "codex":
        _add_for_codex(words, instructions)
    elif (subcommand := PROMPT_SUBCOMMANDS.get(agent)) in words[:1]:
        words.insert(words.index(str(subcommand)) + 1, f"{instructions}\n\n")
    elif not _extend_option(words, PROMPT_OPTIONS.get(agent, ()), instructions) and agent == "claude":
        has_file = any(word.startswith("--append-system-prompt-file") for word in words)  # The two exclude each other.
        if not has_file and not (words and words[0] in CLAUDE_SUBCOMMANDS):
            words += ["--append-system-prompt", instructions]
    return [*argv[:start], *words, *argv[end:]]


def _extend_option(words: list[str], options: Sequence[str], instructions: str) -> bool:
    """Add to the last value of any of these options. Return False if there is none."""
    for at in reversed(range(len(words))):
        is_value = at and words[at - 1] in options and not (words[at].startswith("-") and " " not in words[at])
        if is_value or ("=" in words[at] and words[at].partition("=")[0] in options):
            # To aider, a message such as "/test" is a command.
            if not words[at].startswith("/") or " " in words[at]:
                words[at] += f"\n\n{instructions}"
            return True
    return False


def _add_for_codex(words: list[str], instructions: str) -> None:
    """Set Codex's developer instructions to the user's own, followed by ours."""
    own, place = _codex_setting(), None
    for at, word in enumerate(words):
        if (setting := word.removeprefix("--config=")).startswith(f"{CODEX_KEY}="):
            parsed = SettingsFile("flag.toml", os.fsencode(setting)).data
            own, place = parsed.get(CODEX_KEY, setting.partition("=")[2]), at
    both = f"{own}\n\n{instructions}" if own else instructions
    setting = f"{CODEX_KEY}={json.dumps(both, ensure_ascii=False)}"
    if place is None:
        # Beside another -c if there is one: those after a subcommand may replace those before it.
        at = max((at for at, word in enumerate(words) if word in ("-c", "--config")), default=0)
        words[at:at] = ["-c", setting]
    else:
        words[place] = "--config=" * words[place].startswith("--config=") + setting


def _codex_setting() -> object:
    folder = os.environ.get("CODEX_HOME") or os.path.expanduser("~/.codex")
    try:
        with open(os.path.join(folder, "config.toml"), "rb") as file:
            return SettingsFile("config.toml", file.read()).data.get(CODEX_KEY)
    except OSError:
        return None
