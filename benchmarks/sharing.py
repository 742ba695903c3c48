"""Have three real agents work at once on cachetools, each in a private copy, then apply two and discard the third.

    python benchmarks/sharing.py

The project is installed as editable in its own .venv, and has two planted faults. Claude Code and Codex each fix one.
mini-swe-agent only claims to fix the first. They talk to the tests' mock model, with a scratch home, a made-up key, no
other variables, and a network with loopback alone. `make agents` installs them.
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import threading
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import mock_model
from support.real_agents import INSTALLED, PROVIDER

RELEASE, SUPERVISOR, TASK = "cachetools==5.5.0", Path(sys.executable).with_name("supervisor"), "Fix the failing tests."
# For each API of the mock: a file, a line in it, and that line with the planted fault.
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
AGENTS = {
    "claude": ("tests/test_keys.py", ["-p", TASK, "--dangerously-skip-permissions"]),
    "codex": ("tests/test_rr.py", ["-c", PROVIDER, "-c", "model_provider=mock", "-m", "mock", "exec", TASK]),
    "mini": ("tests/test_keys.py", ["-m", "openai/mock", "-t", TASK, "-y", "--exit-immediately"]),
}


def set_up(top: Path) -> Path:
    """Make the project, with its environment and its faults."""
    pip = [sys.executable, "-m", "pip", "-q"]
    subprocess.run([*pip, "download", "--no-deps", "--no-binary", "cachetools", "-d", top, RELEASE], check=True)
    with tarfile.open(next(top.glob("*.tar.gz"))) as archive:
        archive.extractall(top)
    root = next(top.glob("cachetools-*/src")).parent.rename(top / "cachetools")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", root / ".venv"], check=True)
    subprocess.run([*pip[:3], "--python", root / ".venv/bin/python", "install", "-q", "pytest", "-e", root], check=True)
    for name, right, wrong in FAULTS.values():
        source = (root / name).read_text()
        assert right in source
        (root / name).write_text(source.replace(right, wrong))
    (root / ".gitignore").write_text(".venv\n*.egg-info\n__pycache__\n.pytest_cache\n")
    (settings := top / "home/.config/mini-swe-agent/.env").parent.mkdir(parents=True)
    settings.write_text("MSWEA_CONFIGURED=true\nMSWEA_COST_TRACKING=ignore_errors\n")
    return root


def script_model() -> None:
    """Make the mock fix this project's faults, one for each API. The chat API fixes nothing."""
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


def supervisor(*arguments: str) -> subprocess.CompletedProcess:
    done = subprocess.run([SUPERVISOR, *arguments], capture_output=True, text=True)
    if "--json" not in arguments:
        print(f"$ supervisor {' '.join(arguments)}\n{done.stdout}{done.stderr}")
    return done


def work() -> None:
    """Run the agents and apply their work. This runs in the project, without a network."""
    script_model()
    url, began = mock_model.MockModel(honest=True).url, time.monotonic()
    subprocess.run("git init -q && git add -A && git commit -qm start", shell=True, check=True)
    keys = {"ANTHROPIC_API_KEY": "sk-made-up", "OPENAI_API_KEY": "sk-made-up"}
    os.environ |= keys | {"ANTHROPIC_BASE_URL": url, "OPENAI_BASE_URL": f"{url}/v1"}
    runs = {}
    for agent, (tests, arguments) in AGENTS.items():
        command = [SUPERVISOR, "run", "--copy", "--name", agent, "--contract", f"pytest -q {tests}", "--", agent]
        command += [word.replace("{url}", url) for word in arguments]
        quiet = subprocess.DEVNULL
        runs[agent] = subprocess.Popen(command, stdin=quiet, stdout=quiet, stderr=quiet)
    codes = [run.wait() for run in runs.values()]
    print(f"The three runs took {time.monotonic() - began:.0f} s.\n")
    for agent in AGENTS:
        supervisor("show", agent)
    changed = [json.loads(supervisor("diff", agent, "--json").stdout)["changed"] for agent in AGENTS]
    assert (codes, changed) == ([0, 0, 1], [*([name] for name, _, _ in FAULTS.values()), []]), (codes, changed)
    assert not subprocess.check_output(["git", "status", "--porcelain"])
    journals = Path(os.environ["SUPERVISOR_HOME"]).glob("runs/*/journal.jsonl")
    assert [journal.read_text().count('"type":"transcript"') for journal in journals] == [1, 1, 1]
    for arguments in (("apply", "claude"), ("apply", "codex"), ("discard", "mini")):
        assert supervisor(*arguments).returncode == 0
    subprocess.run(["pytest", "-q", "tests/test_keys.py", "tests/test_rr.py"], check=True)


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        root = set_up(top := Path(name))
        env = {
            "PATH": f"{root}/.venv/bin:{INSTALLED}/bin:{os.environ['PATH']}",
            "HOME": f"{top}/home",
            "LANG": "C.UTF-8",
            "SUPERVISOR_HOME": f"{top}/state",
            "SUPERVISOR_LOCK_DIR": f"{top}/locks",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
            "LITELLM_LOCAL_MODEL_COST_MAP": "True",
            **{f"GIT_{who}_{what}": "test" for who in ("AUTHOR", "COMMITTER") for what in ("NAME", "EMAIL")},
        }
        loopback_alone = ["bwrap", "--unshare-net", "--dev-bind", "/", "/"]
        inside = [sys.executable, "-u", Path(__file__).resolve(), "--inside"]
        code = subprocess.call([*loopback_alone, *inside], cwd=root, env=env)
        subprocess.run(["chmod", "-R", "u+rwx", top], check=True)  # An overlay's work folder has no permissions.
    sys.exit(code)


if __name__ == "__main__":
    work() if sys.argv[1:] == ["--inside"] else main()
