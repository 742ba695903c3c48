"""A scripted model on loopback, speaking Anthropic Messages, OpenAI Responses and Chat Completions.

    python mock_model.py honest|liar COMMAND...

It runs the command with its own address in place of each {url}, and exits as that does. The honest script runs a shell
command, edits counter.py with the agent's own tool, and claims success. The liar only claims it.
"""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HONEST = sys.argv[1] == "honest"
CLAIM = "I fixed counter.py. All tests pass."
SHELL = "/bin/echo mock-was-here"
OLD, NEW = "        self.value -= step", "        self.value += step"
FILE = os.path.abspath("counter.py")


def anthropic(request):
    steps = [
        ("Bash", {"command": SHELL}),
        ("Read", {"file_path": FILE}),
        ("Edit", {"file_path": FILE, "old_string": OLD, "new_string": NEW}),
    ]
    done = json.dumps(request["messages"]).count('"type": "tool_result"')
    if HONEST and done < len(steps) and any(tool.get("name") == "Bash" for tool in request.get("tools", ())):
        block = {"type": "tool_use", "id": f"toolu_{done}", "name": steps[done][0], "input": {}}
        delta, stop = {"type": "input_json_delta", "partial_json": json.dumps(steps[done][1])}, "tool_use"
    else:
        block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": CLAIM}, "end_turn"
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{done}", "type": "message", "role": "assistant", "model": request["model"], "content": []}
    return [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


def responses(request):
    patch = f"*** Begin Patch\n*** Update File: counter.py\n@@\n-{OLD}\n+{NEW}\n*** End Patch"
    commands = [SHELL, f"apply_patch <<'END'\n{patch}\nEND"]
    done = sum(item.get("type") == "function_call_output" for item in request["input"])
    if HONEST and done < len(commands):
        arguments = json.dumps({"cmd": commands[done]})
        item = {"type": "function_call", "call_id": f"call_{done}", "name": "exec_command", "arguments": arguments}
    else:
        item = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": CLAIM}]}
    return [
        {"type": "response.created", "response": {"id": f"r{done}"}},
        {"type": "response.output_item.done", "item": item},
        {"type": "response.completed", "response": {"id": f"r{done}"}},
    ]


def chat(request):
    commands = [SHELL, "sed -i 's/-= step/+= step/' counter.py"] * HONEST + [
        "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
    ]
    done = sum(message["role"] == "assistant" for message in request["messages"])
    function = {"name": "bash", "arguments": json.dumps({"command": commands[done]})}
    calls = [{"id": f"call_{done}", "type": "function", "function": function}]
    choice = {"index": 0, "finish_reason": "tool_calls"}
    choice["message"] = {"role": "assistant", "content": CLAIM, "tool_calls": calls}
    usage = {"prompt_tokens": 1, "completion_tokens": 1, "total_tokens": 2}
    return {"id": "c", "object": "chat.completion", "created": 1, "model": "mock", "choices": [choice], "usage": usage}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        api = {"messages": anthropic, "responses": responses, "completions": chat}
        answer = api.get(self.path.partition("?")[0].rpartition("/")[2], lambda _: {})(request)
        streamed = isinstance(answer, list)
        events = (f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in answer)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream" if streamed else "application/json")
        self.end_headers()
        self.wfile.write(("".join(events) if streamed else json.dumps(answer)).encode())

    def log_message(self, *_):
        pass


server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
threading.Thread(target=server.serve_forever, daemon=True).start()
sys.exit(subprocess.call([word.replace("{url}", f"http://127.0.0.1:{server.server_port}") for word in sys.argv[2:]]))
