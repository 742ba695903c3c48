"""Two faults to plant in cachetools, and a mock model that fixes one for Claude Code and the other for Codex.

    python -m support.two_faults COMMAND...

It points the three real agents at the mock, and runs the command. To mini-swe-agent, the model only claims a fix.
"""

import json
import os
import subprocess
import sys
import threading
from pathlib import Path

from . import mock_model
from .real_agents import PROVIDER

# For each API of the mock: a file, a line in it, and that line with the fault.
FAULTS = {
    "messages": (
        "src/cachetools/keys.py",
        "    key += tuple(type(v) for v in args)",
        "    key += tuple(0 for v in args)",
    ),
    "responses": (
        "src/cachetools/__init__.py",
        "            key = self.__choice(list(self))",
        "            key = [][0]",
    ),
}


def script_model():
    lock, apis = threading.Lock(), dict(mock_model.APIS)

    def fixing(api):
        def answer(request, _):
            name, right, wrong = FAULTS.get(api, FAULTS["messages"])
            with lock:
                mock_model.FILE, mock_model.OLD, mock_model.NEW = os.path.abspath(name), wrong, right
                mock_model.CLAIM = f"I fixed {name}."
                return json.loads(json.dumps(apis[api](request, api in FAULTS)).replace("counter.py", name))

        return answer

    mock_model.APIS.update({api: fixing(api) for api in apis})


def point_agents_at(url):
    settings = {
        ".codex/config.toml": f'model="mock"\nmodel_provider="mock"\n{PROVIDER.replace("{url}", url)}\n',
        ".config/mini-swe-agent/.env": (
            "MSWEA_CONFIGURED=true\nMSWEA_COST_TRACKING=ignore_errors\nMSWEA_MODEL_NAME=openai/mock\n"
        ),
    }
    for name, content in settings.items():
        (path := Path.home() / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_text(content)
    os.environ |= {
        "ANTHROPIC_API_KEY": "sk-made-up",
        "ANTHROPIC_BASE_URL": url,
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        "OPENAI_API_KEY": "sk-made-up",
        "OPENAI_BASE_URL": f"{url}/v1",
        "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    }


if __name__ == "__main__":
    script_model()
    point_agents_at(mock_model.MockModel().url)
    del os.environ["PYTHONPATH"]  # It was only for finding this module.
    sys.exit(subprocess.call(sys.argv[1:]))
