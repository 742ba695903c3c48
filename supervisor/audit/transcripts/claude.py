"""Parse Claude Code's session logs and its stream-json output."""

import re
import sys
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from . import model
from .model import FAILED, OK, REFUSED, RUNNING, ToolCall, Transcript, content_text, int_or_none, require_string

_EXIT_CODE = re.compile(r"(?:Error: )?Exit code:? (-?[0-9]{1,3})\b")
_REFUSALS = (
    *("The user doesn't want to", "Permission ", "Error: Permission to use", "Claude requested permissions"),
    *("[Request interrupted", "PreToolUse:", "This command requires approval", "This Bash command contains"),
)
_GENERATED_PREFIXES = (
    *("[Request interrupted by user", "<local-command-", "<bash-input>", "<bash-stdout>", "<bash-stderr>"),
    *("Operation stopped by hook", "Caveat: The messages below", "This session is being continued from a previous"),
)
_INSERTED_TAGS = ("ide_opened_file", "ide_selection", "system-reminder")
_NOTIFIED_CODE = re.compile(r"exit code:? (-?[0-9]{1,3})")
_RERUN_ALIAS = re.compile(r"\[rerun: (\w{1,20})\]")  # Ends a result. A later call may give it for its command.
_BOOKKEEPING = {
    "file-history-snapshot": "messageId",
    "summary": "leafUuid",
    "queue-operation": "sessionId",
    "system": "session_id",
}


def recognises(record: dict[str, Any]) -> bool:
    kind, message = str(record.get("type")), record.get("message")
    if kind in ("user", "assistant"):
        return isinstance(message, dict) and "content" in message
    return _BOOKKEEPING.get(kind) in record or ("sessionId" in record and "parentUuid" in record)


class ClaudeParser:
    """Adds Claude Code's records to a transcript. It calls `read_subagent` with the id of each sub-agent."""

    def __init__(self, transcript: Transcript, read_subagent: Callable[[str], None]) -> None:
        transcript.agent = "claude-code"
        self.in_subagent_file = False
        self._log = transcript
        self._read_subagent = read_subagent
        self._seen_uuids: set[int] = set()
        self._copied_uuids: set[int] = set()
        self._background: dict[str, ToolCall] = {}
        self._aliases: dict[str, str] = {}
        self._folders: tuple[str, ...] = ()
        self._folder_may_have_moved = False

    def add_record(self, record: dict[str, Any], copy: bool = False) -> None:
        """Add one record to the transcript. `copy` marks a sub-agent's message that a progress record repeats."""
        kind, uuid, repeated = record.get("type"), record.get("uuid"), False
        if uuid:
            seen, key = self._copied_uuids if copy else self._seen_uuids, hash(uuid)
            repeated = key in seen
            seen.add(key)
            self._log.repeated_uuids += repeated and not copy
        if type(version := record.get("version") or record.get("claude_code_version")) is str:
            self._log.versions.add(version[:40])
        if kind != "assistant" and kind != "user":
            self._handle_other_record(kind, record)
            return
        content = record["message"]["content"]
        if not (repeated or copy or self.in_subagent_file):
            self._log.turn += 1
        subagent = bool(copy or record.get("isSidechain") or record.get("parent_tool_use_id"))
        previous_folders, cwd = self._folders, record.get("cwd")
        if type(cwd) is str and not copy and (not previous_folders or previous_folders[0] != cwd):
            self._folders = (cwd,)
        blocks = ({"type": "text", "text": content},) if type(content) is str else content
        if kind == "assistant":
            self._add_reply(record, blocks, subagent, repeated or copy, copy)
            return
        is_prompt = True
        for block in blocks:
            if block.get("type") == "tool_result":
                is_prompt = False
                self._add_result(block, record, previous_folders)
        if is_prompt and not (repeated or subagent):
            self._add_prompt(record, content_text(content))

    def _add_reply(self, record: dict[str, Any], blocks: Any, subagent: bool, skip_text: bool, copy: bool) -> None:
        """Add the text and the tool calls of an assistant message. With `skip_text`, add only the calls."""
        log, message = self._log, record["message"]
        if message.get("model") == "<synthetic>" or record.get("isApiErrorMessage"):
            return
        time = record.get("timestamp") if log.for_run else None
        if log.for_run and type(reply := message.get("id")) is str:
            log.replies.add(reply)
        for block in blocks:
            kind = block.get("type")
            if kind == "text":
                if not skip_text:
                    log.events.append(model.AgentMessage(require_string(block["text"]), log.turn, time, subagent))
            elif kind == "tool_use" and type(id := block.get("id")) is str:
                if id in log.calls:
                    log.calls[id].counted |= not copy
                else:
                    call = ToolCall(id, sys.intern(block["name"]), log.turn, time, subagent)
                    call.counted = not copy
                    self._set_input(log.add(call), block.get("input") or {}, "cwd" in record)

    def _set_input(self, call: ToolCall, tool_input: dict[str, Any], has_folder: bool) -> None:
        """Set a call's command, edits or read path from the tool's input."""
        name, edit = call.name, self._log.make_edit
        if name == "Bash" or name == "bash":
            call.command = self._aliases.get(tool_input.get("rerun", "")) or require_string(tool_input["command"])
            # stream-json gives the working folder only at the start, and a `cd` also affects later calls.
            if has_folder or not self._folder_may_have_moved:
                call.folders = self._folders
                self._folder_may_have_moved = "cd " in call.command or "pushd " in call.command
            if tool_input.get("run_in_background"):
                call.state = RUNNING
        elif name == "Read":
            call.read_path = require_string(tool_input["file_path"])
        elif name == "Edit" or name == "MultiEdit":
            path, parts = tool_input["file_path"], tool_input.get("edits") or (tool_input,)
            call.edits = tuple([edit(path, "change", part.get("old_string"), part.get("new_string")) for part in parts])
        elif name == "Write":
            content = require_string(tool_input.get("content", ""))
            call.edits = (edit(tool_input["file_path"], "write", None, content),)
            call.edits[0].digest = sha256(content.encode("utf-8", "replace")).hexdigest()
        elif name == "NotebookEdit":
            call.edits = (edit(tool_input["notebook_path"], "change"),)

    def _add_result(self, block: dict[str, Any], record: dict[str, Any], previous_folders: tuple[str, ...]) -> None:
        """Record a tool result on its call. `previous_folders` is the working folder before this record."""
        log = self._log
        if (call := log.unanswered_call(block.get("tool_use_id"))) is None:
            return
        output = content_text(block.get("content"))
        details = record.get("toolUseResult") or record.get("tool_use_result")
        details = details if type(details) is dict else {}
        if call.command and (alias := _RERUN_ALIAS.search(output[-40:])):
            self._aliases[alias[1]] = call.command
        if call.folders and previous_folders is not call.folders:
            call.folders += previous_folders  # Another call in the same reply changed the working folder.
        if block.get("is_error"):
            status = _EXIT_CODE.match(output)
            refused = output.startswith(_REFUSALS) or (call.command and output.startswith("<tool_use_error>"))
            log.record_result(call, REFUSED if refused else FAILED, int(status[1]) if status else None, output)
        elif call.state == RUNNING or "backgroundTaskId" in details or details.get("isAsync"):
            self._background[str(details.get("backgroundTaskId") or details.get("agentId"))] = call
            log.record_result(call, RUNNING, None, output)
        elif details.get("status") == "teammate_spawned":  # It goes on working, in a log of its own.
            log.record_result(call, RUNNING, None, output)
        elif details.get("interrupted"):
            log.record_result(call, FAILED, None, output)
        else:
            log.record_result(call, OK, None if "returnCodeInterpretation" in details else 0, output)
        if call.edits and call.edits[0].kind == "write":
            edit = call.edits[0]
            if details.get("type") == "create" or output.startswith("File created"):
                edit.kind = "create"
            elif details.get("type") == "update" or "updated" in output[:500]:
                edit.kind = "change"
                edit.old = None if edit.new is None else log.retain_text(details.get("originalFile"))
        if type(task := details.get("task")) is dict:
            self._end_background_task(task.get("task_id"), task, content_text(task.get("output")))
        elif "shellId" in details:
            self._end_background_task(details["shellId"], details, output)
        elif "agentId" in details:
            self._read_subagent(str(details["agentId"]))

    def _end_background_task(self, task: Any, result: dict[str, Any], output: str = "") -> None:
        """Record the result of a background command, if its status says that it has ended."""
        call, status, code = self._background.get(str(task)), result.get("status"), int_or_none(result.get("exitCode"))
        if call and call.state == RUNNING and status in ("completed", "failed", "killed"):
            self._log.record_result(call, OK if status == "completed" and not code else FAILED, code, output)

    def _handle_task_notification(self, text: str) -> None:
        """Record the end of the background command that a <task-notification> message reports."""
        codes = _NOTIFIED_CODE.findall(_tag_text(text, "summary"))
        result = {"status": _tag_text(text, "status"), "exitCode": int(codes[-1]) if codes else None}
        self._end_background_task(_tag_text(text, "task-id"), result, _tag_text(text, "result"))

    def _add_prompt(self, record: dict[str, Any], text: str) -> None:
        """Add a user message as a prompt, without the parts that Claude Code itself inserted."""
        if type(plan := record.get("planContent")) is str:
            text = plan
        elif record.get("isMeta") or record.get("isCompactSummary"):
            self._log.is_partial |= bool(record.get("isCompactSummary")) and not self._log.calls
            return
        for tag in _INSERTED_TAGS if "<" in text else ():
            first, *rest = text.split(f"<{tag}>")
            text = first + "".join(part.partition(f"</{tag}>")[2] for part in rest)
        text = text.strip()
        if text.startswith("<task-notification>"):
            self._handle_task_notification(text)
            return
        if text.startswith(("<command-name>", "<command-message>")):
            text = _tag_text(text, "command-args")
            text = text if " " in text else ""  # One word is a setting, as in `/model opus`, and not a task.
        if text and not text.startswith(_GENERATED_PREFIXES):
            self._log.events.append(model.UserPrompt(text, self._log.turn, record.get("timestamp")))

    def _handle_other_record(self, kind: Any, record: dict[str, Any]) -> None:
        """Handle progress, attachment and system records: nested messages, the folder, and background tasks."""
        if kind == "progress":
            inner = record.get("data", {}).get("message")
            if type(inner) is dict and inner.get("type") in ("user", "assistant") and "content" in inner["message"]:
                self.add_record(inner, copy=True)
        elif kind == "attachment":
            prompt = record.get("attachment", {}).get("prompt")
            if type(prompt) is str and prompt.startswith("<task-notification>"):
                self._handle_task_notification(prompt)
        elif kind == "system":
            if record.get("subtype") == "init" and type(record.get("cwd")) is str:
                self._folders, self._folder_may_have_moved = (record["cwd"],), False
            elif record.get("subtype") == "task_notification":
                self._end_background_task(record.get("task_id"), {"status": record.get("status")})


def _tag_text(text: str, tag: str) -> str:
    return text.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0].strip()
