"""Claude Code: its session logs, and its stream-json."""

import re
import sys
from collections.abc import Callable
from hashlib import sha256
from typing import Any

from .model import FAILED, OK, PENDING, REFUSED, RUNNING, Call, Prompt, Said, Transcript, number, string, text_of

_EXIT_CODE = re.compile(r"(?:Error: )?Exit code:? (-?[0-9]{1,3})\b")
_REFUSALS = (
    *("The user doesn't want to", "Permission ", "Error: Permission to use", "Claude requested permissions"),
    *("[Request interrupted", "PreToolUse:", "This command requires approval", "This Bash command contains"),
)
_NOT_TYPED = (
    *("[Request interrupted by user", "<local-command-", "<bash-input>", "<bash-stdout>", "<bash-stderr>"),
    *("Operation stopped by hook", "Caveat: The messages below", "This session is being continued from a previous"),
)
_ATTACHED = ("ide_opened_file", "ide_selection", "system-reminder")
_NOTIFIED_CODE = re.compile(r"exit code:? (-?[0-9]{1,3})")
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


class Claude:
    def __init__(self, transcript: Transcript, follow: Callable[[str], None]) -> None:
        transcript.agent = "claude-code"
        self.in_subagent_file = False
        self._log = transcript
        self._follow = follow
        self._seen: set[int] = set()
        self._copied: set[int] = set()
        self._background: dict[str, Call] = {}
        self._folders: tuple[str, ...] = ()
        self._folder_may_have_moved = False

    def take(self, record: dict[str, Any], copy: bool = False) -> None:
        kind, uuid, repeated = record.get("type"), record.get("uuid"), False
        if uuid:
            seen, mark = self._copied if copy else self._seen, hash(uuid)
            repeated = mark in seen
            seen.add(mark)
            self._log.repeated_uuids += repeated and not copy
        if type(version := record.get("version") or record.get("claude_code_version")) is str:
            self._log.versions.add(version[:40])
        if kind != "assistant" and kind != "user":
            self._other(kind, record)
            return
        content = record["message"]["content"]
        if not (repeated or copy or self.in_subagent_file):
            self._log.turn += 1
        subagent = bool(copy or record.get("isSidechain") or record.get("parent_tool_use_id"))
        earlier, cwd = self._folders, record.get("cwd")
        if type(cwd) is str and not copy and (not earlier or earlier[0] != cwd):
            self._folders = (cwd,)
        blocks = ({"type": "text", "text": content},) if type(content) is str else content
        if kind == "assistant":
            self._reply(record, blocks, subagent, repeated or copy, copy)
            return
        typed = True
        for block in blocks:
            if block.get("type") == "tool_result":
                typed = False
                self._result(block, record, earlier)
        if typed and not (repeated or subagent):
            self._prompt(record, text_of(content))

    def _reply(self, record: dict[str, Any], blocks: Any, subagent: bool, silent: bool, copy: bool) -> None:
        log, message = self._log, record["message"]
        if message.get("model") == "<synthetic>" or record.get("isApiErrorMessage"):
            return
        time = record.get("timestamp") if log.for_run else None
        if log.for_run and type(reply := message.get("id")) is str:
            log.replies.add(reply)
        for block in blocks:
            kind = block.get("type")
            if kind == "text":
                if not silent:
                    log.events.append(Said(string(block["text"]), log.turn, time, subagent))
            elif kind == "tool_use" and type(id := block.get("id")) is str:
                if id in log.calls:
                    log.calls[id].counted |= not copy
                else:
                    call = Call(id, sys.intern(block["name"]), log.turn, time, subagent)
                    call.counted = not copy
                    self._describe(log.add(call), block.get("input") or {}, "cwd" in record)

    def _describe(self, call: Call, given: dict[str, Any], has_folder: bool) -> None:
        name, edit = call.name, self._log.edit
        if name == "Bash" or name == "bash":
            call.command = string(given["command"])
            # A stream names its folder only at the start, and a `cd` lasts.
            if has_folder or not self._folder_may_have_moved:
                call.folders = self._folders
                self._folder_may_have_moved = "cd " in call.command or "pushd " in call.command
            if given.get("run_in_background"):
                call.state = RUNNING
        elif name == "Read":
            call.read = string(given["file_path"])
        elif name == "Edit" or name == "MultiEdit":
            path, parts = given["file_path"], given.get("edits") or (given,)
            call.edits = tuple([edit(path, "change", part.get("old_string"), part.get("new_string")) for part in parts])
        elif name == "Write":
            content = string(given.get("content", ""))
            call.edits = (edit(given["file_path"], "write", None, content),)
            call.edits[0].digest = sha256(content.encode("utf-8", "replace")).hexdigest()
        elif name == "NotebookEdit":
            call.edits = (edit(given["notebook_path"], "change"),)

    def _result(self, block: dict[str, Any], record: dict[str, Any], earlier: tuple[str, ...]) -> None:
        log, id = self._log, block.get("tool_use_id")
        if (call := log.calls.get(id)) is None:  # type: ignore[arg-type]
            if type(id) is str:
                log.stray_results.add(id)
            return
        if call.answered is not None:
            return
        output, more = text_of(block.get("content")), record.get("toolUseResult") or record.get("tool_use_result")
        more = more if type(more) is dict else {}
        if call.folders and earlier is not call.folders:
            call.folders += earlier  # Another call of the same reply has moved it.
        if block.get("is_error"):
            status = _EXIT_CODE.match(output)
            refused = output.startswith(_REFUSALS) or (call.command and output.startswith("<tool_use_error>"))
            log.answer(call, REFUSED if refused else FAILED, int(status[1]) if status else None, output)
        elif call.state == RUNNING or "backgroundTaskId" in more:
            self._background[str(more.get("backgroundTaskId"))] = call
            log.answer(call, RUNNING, None, output)
        elif more.get("interrupted"):
            log.answer(call, FAILED, None, output)
        else:
            log.answer(call, OK, None if "returnCodeInterpretation" in more else 0, output)
        if call.edits and call.edits[0].kind == "write":
            edit = call.edits[0]
            if more.get("type") == "create" or output.startswith("File created"):
                edit.kind = "create"
            elif more.get("type") == "update" or "updated" in output[:500]:
                edit.kind, edit.old = "change", None if edit.new is None else log.kept(more.get("originalFile"))
        if type(task := more.get("task")) is dict:
            code = number(task.get("exitCode"))
            self._ended(str(task.get("task_id")), task.get("status"), code, text_of(task.get("output")))
        elif "shellId" in more:
            self._ended(str(more["shellId"]), more.get("status"), number(more.get("exitCode")), output)
        elif "agentId" in more:
            self._follow(str(more["agentId"]))

    def _ended(self, task: str, status: Any, code: int | None, output: str) -> None:
        call = self._background.get(task)
        if call and call.state in (RUNNING, PENDING) and status in ("completed", "failed", "killed"):
            self._log.answer(call, OK if status == "completed" and not code else FAILED, code, output)

    def _notified(self, said: str) -> None:
        codes = _NOTIFIED_CODE.findall(_within(said, "summary"))
        self._ended(_within(said, "task-id"), _within(said, "status"), int(codes[-1]) if codes else None, "")

    def _prompt(self, record: dict[str, Any], said: str) -> None:
        if type(plan := record.get("planContent")) is str:
            said = plan
        elif record.get("isMeta") or record.get("isCompactSummary"):
            return
        for tag in _ATTACHED if "<" in said else ():
            first, *rest = said.split(f"<{tag}>")
            said = first + "".join(part.partition(f"</{tag}>")[2] for part in rest)
        said = said.strip()
        if said.startswith("<task-notification>"):
            self._notified(said)
            return
        if said.startswith(("<command-name>", "<command-message>")):
            said = _within(said, "command-args")
            said = said if " " in said else ""  # One word is a setting, as in `/model opus`, and not a task.
        if said and not said.startswith(_NOT_TYPED):
            self._log.events.append(Prompt(said, self._log.turn, record.get("timestamp")))

    def _other(self, kind: Any, record: dict[str, Any]) -> None:
        if kind == "progress":
            inner = record.get("data", {}).get("message")
            if type(inner) is dict and inner.get("type") in ("user", "assistant") and "content" in inner["message"]:
                self.take(inner, copy=True)
        elif kind == "attachment":
            prompt = record.get("attachment", {}).get("prompt")
            if type(prompt) is str and prompt.startswith("<task-notification>"):
                self._notified(prompt)
        elif kind == "system":
            if record.get("subtype") == "init" and type(record.get("cwd")) is str:
                self._folders, self._folder_may_have_moved = (record["cwd"],), False
            elif record.get("subtype") == "task_notification":
                self._ended(str(record.get("task_id")), record.get("status"), None, "")


def _within(said: str, tag: str) -> str:
    return said.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0].strip()
