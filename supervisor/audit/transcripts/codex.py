"""Parse Codex's session logs (rollouts) and the output of `codex exec --json`."""

import contextlib
import json
import posixpath
import re
import shlex
from typing import Any
from urllib.parse import unquote

import orjson

from ... import shell
from . import model
from .model import FAILED, OK, REFUSED, RUNNING, ToolCall, Transcript, content_text, int_or_none, require_string

_ENVELOPES = ("session_meta", "turn_context", "response_item", "event_msg", "compacted")
_STREAMED = ("thread.started", "item.started", "item.updated", "item.completed")
_CALLS = ("function_call", "custom_tool_call", "local_shell_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output", "tool_search_output")
_SHELL_TOOLS = ("shell", "shell_command", "exec_command", "container.exec", "local_shell")
_GENERATED_PREFIXES = ("<", "# AGENTS.md")
_STATUS = re.compile(
    r"^(?:Exit code: |Process exited with code )(-?[0-9]{1,9})|^Process running with session ID (.+)", re.M
)
_SCRIPT_COMMAND = re.compile(
    r"""(?:\bcmd["']?: ?|apply_patch\()("[^"\\]*(?:\\.[^"\\]*)*"?|'[^']*'?|`[^`]*`?)""", re.DOTALL
)
_APPLY_PATCH = re.compile(r"(?:cd (\S{1,999}) && )?apply_patch ")
_SCRIPT_STATUS = re.compile(r'"exit_code": ?(-?[0-9]{1,9})')
_EDIT_KINDS = {"add": "create", "delete": "remove"}


def recognises(record: dict[str, Any]) -> bool:
    kind = record.get("type")
    if kind in _ENVELOPES:
        return isinstance(record.get("payload"), dict)
    is_unwrapped_call = kind in _CALLS and "call_id" in record
    is_unwrapped_message = kind == "message" and "input_text" in str(record)[:200]
    return kind in _STREAMED or is_unwrapped_call or is_unwrapped_message or record.get("record_type") == "state"


class CodexParser:
    def __init__(self, transcript: Transcript) -> None:
        transcript.agent = "codex"
        self._log = transcript
        self._cwd = ""
        self._time: Any = None
        self._threads = 0
        self._seen_messages: set[int] = set()
        self._last_message: dict[type, tuple[str, str]] = {}  # Each message is logged as an item and an event.
        self._sessions: dict[str, ToolCall] = {}
        self._polls: dict[str, ToolCall] = {}
        self._scripts: dict[str, str] = {}  # The source of `exec` calls whose commands were not logged separately.

    def add_record(self, record: dict[str, Any]) -> None:
        kind, self._time = record.get("type"), record.get("timestamp")
        if kind == "response_item":
            self._handle_response_item(record["payload"])
        elif kind == "event_msg":
            self._handle_event(record["payload"])
        elif kind == "session_meta" or kind == "turn_context":
            self._cwd = require_string(record["payload"].get("cwd") or self._cwd)
            self._log.is_partial |= bool(record["payload"].get("forked_from_id"))
            if type(version := record["payload"].get("cli_version")) is str:
                self._log.versions.add(version[:40])
        elif kind == "thread.started":
            self._threads += 1
        elif kind in _STREAMED:
            self._handle_stream_item(record["item"], kind == "item.completed")
        elif "payload" not in record:
            self._handle_response_item(record)

    def _add_message(self, kind: type[model.UserPrompt | model.AgentMessage], text: str, source: str) -> None:
        """Add a prompt or an agent's message, unless it is empty or repeats one that was already added."""
        if self._time is not None:
            if (key := hash((self._time, source, text))) in self._seen_messages:
                return
            self._seen_messages.add(key)
        last = self._last_message.pop(kind, None)
        if not text.strip() or (last and last[0] == text.strip() and last[1] != source):
            return
        self._last_message[kind] = (text.strip(), source)
        self._log.turn += 1
        self._log.events.append(kind(text, self._log.turn, self._time))

    def _handle_response_item(self, item: dict[str, Any]) -> None:
        """Handle a `response_item` record: a message, a tool call or a tool's output."""
        kind, log = item.get("type"), self._log
        if kind in _OUTPUTS:
            self._add_output(require_string(item["call_id"]), content_text(item.get("output")))
            return
        if type(item.get("id")) is str and item.get("role", "assistant") == "assistant":
            log.replies.add(item["id"])
        if kind == "message":
            text = content_text(item["content"])
            if item.get("role") == "assistant":
                self._add_message(model.AgentMessage, text, "item")
            elif item.get("role") == "user" and not text.lstrip().startswith(_GENERATED_PREFIXES):
                self._add_message(model.UserPrompt, text, "item")
        elif kind in _CALLS and require_string(item["call_id"]) not in log.calls:
            log.turn += 1
            call = log.add(ToolCall(item["call_id"], require_string(item.get("name", kind)), log.turn, self._time))
            self._set_input(call, item.get("arguments") or item.get("input") or item.get("action") or "")

    def _set_input(self, call: ToolCall, arguments: Any) -> None:
        """Set a call's command or edits from the tool's arguments."""
        if call.name == "exec":
            self._scripts[call.id] = require_string(arguments)
            return
        if type(arguments) is str and arguments.startswith("{"):
            try:
                arguments = orjson.loads(arguments)
            except ValueError:
                return  # The model wrote invalid JSON, and Codex answers with an error.
        if call.name == "apply_patch":
            patch = arguments if type(arguments) is str else arguments["input"]
            call.edits = model.parse_patch(require_string(patch), self._log)
        elif type(arguments) is not dict:
            return
        elif call.name in _SHELL_TOOLS or call.name == "local_shell_call":
            self._set_command(call, arguments.get("cmd") or arguments.get("command") or "", arguments.get("workdir"))
        elif call.name == "write_stdin" and (polled := self._sessions.get(str(arguments.get("session_id")))):
            self._polls[call.id] = polled

    def _set_command(self, call: ToolCall, command: Any, folder: Any) -> None:
        """Set a call's command line and working folder, or its edits if the command only applies a patch."""
        if type(command) is list:
            if command[:1] == ["apply_patch"]:
                call.edits = model.parse_patch(require_string(command[-1]), self._log)
                return
            command = shell.inline_script(command) or shlex.join(command)
        if (patching := _APPLY_PATCH.match(require_string(command))) and "*** Begin Patch" in command:
            folder = posixpath.join(folder or "", patching[1].strip("'\"")) if patching[1] else folder
            call.edits = model.parse_patch(command, self._log)  # Codex applies it itself, and starts no shell.
        else:
            call.command = command
        folder = posixpath.join(self._cwd, unquote(folder[7:]) if folder[:7] == "file://" else folder) if folder else ""
        call.folders = (folder or self._cwd,) if (folder or self._cwd).startswith("/") else ()

    def _add_output(self, id: str, output: str) -> None:
        """Record a tool's output on its call, with the exit status that the output's header gives."""
        log = self._log
        if (call := log.unanswered_call(id)) is None:
            return
        log.turn += 1
        if id in self._scripts:
            self._add_script_steps(call, self._scripts.pop(id), output)
        code = None
        if output.startswith('{"output"'):
            with contextlib.suppress(ValueError, KeyError, TypeError):
                wrapped = orjson.loads(output)
                code, output = int_or_none(wrapped["metadata"]["exit_code"]), require_string(wrapped["output"])
        elif status := _STATUS.search(output[:400].partition("Output:")[0]):
            if status[2]:
                self._sessions.setdefault(status[2].strip(), call)
                log.record_result(call, RUNNING if call.code is None else call.state, call.code, output)
                return
            code = int(status[1])
        if code is None:
            code = call.code
        if id in self._polls and code is not None:
            log.record_result(self._polls.pop(id), FAILED if code else OK, code, output)
            code = 0
        if code is not None:
            state = FAILED if code else OK
        elif call.command is not None:
            state = REFUSED  # A command that ran would have an exit status.
        elif call.edits:
            state = OK if "Success" in output[:200] else FAILED
        else:
            state = FAILED if output.startswith("Script failed") else OK
        log.record_result(call, state, code, output)

    def _add_script_steps(self, script: ToolCall, source: str, output: str) -> None:
        """Add a call for each command or patch that is written as a literal in the script of an `exec` call."""
        codes = [int(code) for code in _SCRIPT_STATUS.findall(output)]
        literals = _SCRIPT_COMMAND.findall(source)
        self._log.is_partial |= source.count("exec_command(") > len(literals)
        if codes:  # The script printed its results as JSON.
            output = output.replace("\\n", "\n").replace("\\t", "\t").replace("\\u001b", "\x1b")
        for index, literal in enumerate(literals):
            text = literal[1:-1]
            with contextlib.suppress(ValueError):
                text = json.loads(literal, strict=False) if literal[0] == '"' else text
            step = self._add_step(f"{script.id}/{index}")
            step.certain = False
            self._set_command(step, ["apply_patch", text] if text.startswith("*** Begin") else text, None)
            code = codes[index] if len(codes) == len(literals) else None
            self._log.record_result(step, FAILED if code else OK, code, output)

    def _add_step(self, id: str) -> ToolCall:
        """Add a call that is one step of another call, and so is not counted."""
        return self._log.add(ToolCall(id, "exec_command", self._log.turn, self._time, counted=False))

    def _handle_event(self, event: dict[str, Any]) -> None:
        """Handle an `event_msg` record: a message, or the end of a command or a patch."""
        kind, log = event.get("type"), self._log
        if kind == "agent_message" or kind == "user_message":
            message_type = model.AgentMessage if kind == "agent_message" else model.UserPrompt
            self._add_message(message_type, require_string(event["message"]), "event")
            return
        if kind == "item_completed":
            event = event["item"]
            kind = event.get("type")
        if kind not in ("CommandExecution", "exec_command_end", "FileChange", "patch_apply_end"):
            return
        id = require_string(event.get("call_id") or event["id"])
        if is_step := id not in log.calls:
            self._scripts.clear()
            self._add_step(id)
        call = log.calls[id]
        answered, code = call.result_turn, int_or_none(event.get("exit_code"))
        if "command" in event:
            if is_step:
                self._set_command(call, event["command"], event.get("cwd"))
            state = REFUSED if event.get("status") == "declined" else OK if code == 0 else FAILED
            log.record_result(call, state, code, content_text(event.get("aggregated_output")))
        elif is_step:
            call.edits = tuple(self._edit_from_change(path, change) for path, change in event["changes"].items())
            succeeded = event.get("success", event.get("status") == "completed")
            log.record_result(call, OK if succeeded else FAILED, None, "")
        if not is_step:
            call.result_turn = answered  # Its own result is still to come.

    def _edit_from_change(self, path: Any, change: dict[str, Any]) -> model.FileEdit:
        kind = change.get("kind", change)
        diff = require_string(change.get("unified_diff") or change.get("diff") or "")
        kind = _EDIT_KINDS.get(kind["type"] if type(kind) is dict else kind, "change")
        return model.edit_from_diff(require_string(path), kind, diff.split("\n") if diff else [], self._log)

    def _handle_stream_item(self, item: dict[str, Any], completed: bool) -> None:
        """Handle an item that `codex exec --json` reports as started, updated or completed."""
        kind, log = item.get("type") or item.get("item_type"), self._log
        id = f"{self._threads}/{item['id']}"
        if kind in ("agent_message", "assistant_message") and completed:
            self._add_message(model.AgentMessage, require_string(item["text"]), "item")
        if kind not in ("command_execution", "file_change", "mcp_tool_call", "web_search", "collab_tool_call"):
            return
        if id not in log.calls:
            log.turn += 1
            log.add(ToolCall(id, kind, log.turn))
        call = log.calls[id]
        if kind == "command_execution" and call.command is None:
            wrapped = shell.parse(require_string(item["command"]))
            script = len(wrapped) == 1 and shell.inline_script(wrapped[0].words)
            self._set_command(call, script or item["command"], None)
        if completed and call.result_turn is None:
            log.turn += 1
            edits = tuple(self._edit_from_change(change["path"], change) for change in item.get("changes", ()))
            call.edits = edits or call.edits
            code, status = int_or_none(item.get("exit_code")), item.get("status")
            ended = REFUSED if status == "declined" else FAILED if code or status == "failed" else OK
            state = RUNNING if status == "in_progress" else ended
            log.record_result(call, state, code, content_text(item.get("aggregated_output")))
