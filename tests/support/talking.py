"""A run whose agent sends given requests through the gateway to the mock model."""

import json
import sys

from .project import REPOSITORY, SUPERVISOR

SUPPORT = REPOSITORY / "tests/support"
ADDRESSES = ["ANTHROPIC_BASE_URL={url}", "OPENAI_BASE_URL={url}/v1"]


def talk(project, requests, *flags, then="true"):
    """The replies are in replies.txt by the time that the script `then` runs."""
    model = [sys.executable, SUPPORT / "mock_model.py", "honest", "env", *ADDRESSES]
    passed = [word for name in ADDRESSES for word in ("--env", name.partition("=")[0])]
    project.write("talker.py", (SUPPORT / "talker.py").read_text())
    agent = ["sh", "-c", f'"$@" > replies.txt && {then}', "sh", sys.executable, "talker.py", *map(json.dumps, requests)]
    run = [SUPERVISOR, "run", *project.policy("record.models = true"), *passed, *flags, "--", *agent]
    done = project.bare(*model, *run)
    assert done.code == 0 and len(done.data("model.call")) == len(requests), done
    return done
