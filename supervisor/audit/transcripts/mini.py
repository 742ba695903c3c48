"""Parse mini-swe-agent's trajectory. It is one JSON document, which is read one message at a time."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from ... import limits
from .model import FAILED, OK, AgentMessage, ToolCall, Transcript, UserPrompt, content_text, int_or_none, require_string

_FENCE = re.compile(r"```(?:bash|mswea_bash_command)[ \t\r]{0,9}\n")
_RETURN_CODE = re.compile(r'\s{0,9}(?:<returncode>|\{\s{0,9}"returncode": ?)(-?[0-9]{1,9})')
# Version 1's default template prints a Python dict, with the output's newlines escaped.
_RETURN_CODE_AT_END = re.compile(r", 'returncode': (-?[0-9]{1,9})\}$")
_SPACE = re.compile(r"[\s,:]*")
BLOCK_CHARACTERS = 1 << 16


class JsonStream:
    """Reads a large JSON document piece by piece. It raises ValueError if the text is cut off or is not JSON."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text = ""
        self._position = 0
        self._decode = json.JSONDecoder().raw_decode

    def _fill_buffer(self) -> bool:
        """Read another block into the buffer. Return False at the end of the file."""
        self._text, self._position = self._text[self._position :], 0
        if len(self._text) > limits.MAX_TRANSCRIPT_RECORD_BYTES:
            raise ValueError
        block = self._file.read(max(BLOCK_CHARACTERS, len(self._text)))
        self._text += block
        return bool(block)

    def _peek(self) -> str:
        """Skip white space, commas and colons, and return the next character without consuming it."""
        while True:
            self._position = _SPACE.match(self._text, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._text):
                return self._text[self._position]
            if not self._fill_buffer():
                raise ValueError

    def _read_value(self) -> Any:
        """Decode the next JSON value, reading more of the file until it is complete."""
        self._peek()
        while True:
            try:
                value, self._position = self._decode(self._text, self._position)
                return value
            except ValueError:
                if not self._fill_buffer():
                    raise

    def entries(self) -> Iterator[tuple[str, Any]]:
        """Yield each top-level key with its value. The key "messages" is yielded once for each message."""
        if self._peek() == "[":
            yield from self._read_messages()
            return
        self._position += 1
        while self._peek() != "}":
            key = self._read_value()
            has_messages = key == "messages" and self._peek() == "["
            yield from self._read_messages() if has_messages else [(key, self._read_value())]

    def _read_messages(self) -> Iterator[tuple[str, Any]]:
        """Yield ("messages", message) for each item of the list that starts at the current position."""
        self._position += 1
        while self._peek() != "]":
            yield "messages", self._read_value()
        self._position += 1


class MiniSweParser:
    def __init__(self, transcript: Transcript) -> None:
        self._log = transcript
        self._folders: tuple[str, ...] = ()
        self._pending_call: ToolCall | None = None
        self._has_task = False

    def add_record(self, entry: tuple[str, Any]) -> None:
        key, value = entry
        if key == "messages":
            self._add_message(value)
        elif key == "trajectory_format" and require_string(value).startswith("mini-swe-agent"):
            self._log.agent = "mini-swe-agent"
        elif key == "info":
            if type(version := value.get("mini_version")) is str:
                self._log.versions.add(version[:40])
            cwd = value.get("config", {}).get("environment", {}).get("cwd")
            self._folders = (cwd,) if type(cwd) is str and cwd.startswith("/") else ()

    def _add_message(self, message: dict[str, Any]) -> None:
        """Add one message: the agent's reply, a command's result, or the user's task."""
        log, role, extra = self._log, message.get("role") or message.get("type"), message.get("extra") or {}
        text = content_text(message.get("content", message.get("output")))
        if role == "assistant" or "actions" in extra:
            log.turn += 1
            self._add_reply(message, text, extra)
        elif role in ("user", "tool", "function_call_output"):
            log.turn += 1
            id = message.get("tool_call_id") or message.get("call_id")
            call, self._pending_call = log.calls.get(id) if id else self._pending_call, None
            code_in_text = _RETURN_CODE.match(text)
            if text.startswith("Observation: {"):
                code_in_text, text = _RETURN_CODE_AT_END.search(text[-40:]), text.replace("\\n", "\n")
            code = int_or_none(extra.get("returncode", int(code_in_text[1]) if code_in_text else None))
            if call and code is not None:
                output = content_text(extra.get("raw_output", text))
                log.record_result(call, FAILED if code else OK, code if code >= 0 else None, output)
            elif role == "user" and not self._has_task:
                self._has_task = True
                log.events.append(UserPrompt(text, log.turn))

    def _add_reply(self, message: dict[str, Any], text: str, extra: dict[str, Any]) -> None:
        """Add the text of the agent's reply, and a call for each command in it."""
        log, actions = self._log, extra.get("actions")
        if type(response := extra.get("response", message)) is dict and type(response.get("id")) is str:
            log.replies.add(response["id"])
        before, *fenced = _FENCE.split(text)
        if len(fenced) == 1:
            command, _, after = fenced[0].rpartition("\n```")
            text, actions = before + after, [{"command": command}] if actions is None else actions
        if text.strip():
            log.events.append(AgentMessage(text, log.turn))
        for index, action in enumerate(actions or ()):
            log.agent = "mini-swe-agent"
            id = require_string(action.get("tool_call_id") or f"{log.turn}/{index}")
            command = require_string(action["command"])
            if id not in log.calls:
                self._pending_call = log.add(ToolCall(id, "bash", log.turn, command=command, folders=self._folders))
