"""The commands of the four guides and of docs/copies.md run as they stand, and end as the pages say."""

import subprocess
import sys

import pytest

from support.guides import Reader, blocks_of
from support.holds import FakeGpus
from support.inprocess import call
from support.needs import need, need_programs
from support.project import BIN, REPOSITORY, until
from support.queueing import DaemonDriver
from support.real_agents import INSTALLED
from support.third_party import unpack
from support.two_faults import FAULTS

THREE_AGENTS = "Three agents at once"
# In place of examples/finetune/train.py, which needs PyTorch. One job of the sweep trains until it is stopped.
TRAIN = """
import json, math, pathlib, signal, sys
lr = float(dict(zip(sys.argv[1::2], sys.argv[2::2])).get("--lr", 0.003))
(out := pathlib.Path("out")).mkdir(exist_ok=True)
if lr == 0.001 and not (out / "checkpoint.pt").exists():
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    print("training")
    signal.sigwait([signal.SIGTERM])
    (out / "checkpoint.pt").write_text("saved")
else:
    (out / "metrics.jsonl").write_text(json.dumps({"eval_loss": 0.2 + 0.3 * (math.log10(lr) + 2) ** 2}) + "\\n")
    (out / "model.pt").write_text(str(lr))
"""


@pytest.fixture
def clone(project):
    """Make the project's folder look like a clone, and end any daemon that a page starts."""
    need_programs("git", "bash")
    project.execute("cp", "-R", REPOSITORY / "examples", ".")
    project.env["SUPERVISOR_DASHBOARD"] = "false"
    yield project
    DaemonDriver(project).close()


def show(project, run):
    return call(project, "show", run, "--json").json


def outcomes(project):
    return [(row["name"], row["outcome"]) for row in call(project, "ps", "--all", "--json").json]


def test_coding_agent_overnight(clone):
    clone.write(clone.outside / "claude", (REPOSITORY / "examples/counter/agent.sh").read_text(), 0o755)
    clone.env["PATH"] = f"{clone.outside}:{clone.env['PATH']}"
    reader = Reader(clone, blocks_of("overnight.md"))
    assert reader.follow("supervisor diff") == []
    assert "+        self.value += step" in reader.output and "-= step" in (reader.folder / "counter.py").read_text()
    assert reader.follow() == []
    assert (outcomes(clone), show(clone, "fix")["copy_state"]) == ([("fix", "passed")], "applied")


def test_fine_tuning_on_a_shared_rig(clone):
    FakeGpus(clone, 4)
    clone.write("examples/finetune/train.py", TRAIN)
    clone.write("examples/finetune/evaluate.py", "float(open('out/model.pt').read())\n")
    reader = Reader(clone, blocks_of("finetune.md"))
    assert reader.follow("--group sweep --name") == []
    until(lambda: "training" in call(clone, "logs", "lr-0.001").out)
    assert reader.follow("supervisor retry") == []
    assert [outcome for name, outcome in outcomes(clone) if name == "lr-0.001"] == ["interrupted", "passed"]
    assert reader.follow("supervisor compare") == ["1 supervisor wait lr-$lr"]
    assert call(clone, "compare", "--group", "sweep", "--json").json["best"] == show(clone, "lr-0.01")["run"]
    assert reader.follow("supervisor apply") == []
    assert ((reader.folder / "out/model.pt").read_text(), show(clone, "lr-0.01")["pinned"]) == ("0.01", True)
    assert reader.follow() == []


def test_gate_in_ci(clone):
    reader = Reader(clone, blocks_of("ci.md"))
    assert reader.follow("inc() == 2") == ["3 sh ~/gate.sh"]
    assert "inc() == 2" in (clone.home / "report.md").read_text()
    assert reader.follow() == []
    assert outcomes(clone) == [(None, "review"), (None, "passed")]
    assert "0 commands" not in (clone.home / "report.md").read_text()


def test_recovery_after_a_failure(clone):
    reader = Reader(clone, blocks_of("recovery.md"))
    (failed,) = reader.follow("supervisor show")
    assert "to undo its changes: supervisor restore" in reader.output
    assert reader.follow("supervisor bisect") == []
    assert call(clone, "diff", clone.run_paths()[0], "--from", "").code == 125  # The reader forgot to set `good`.
    assert failed.startswith("1 supervisor run") and not (reader.folder / "notes").exists()
    # The reader copies the step from what bisect printed: it is the last one before the second edit.
    broke = clone.records()[0].changes("counter.py")[-1]["seq"]
    assert f" {broke - 1}" in reader.output
    clone.env["good"] = str(broke - 1)
    assert reader.follow("notes/ideas.txt &&") == []
    assert all(part in reader.output for part in ("3 passed", "Three weeks of ideas", "experiment"))
    assert clone.execute("git", "log", "--format=%s", cwd=reader.folder).out == "Fix inc\nStart\n"
    assert reader.follow() == []


def test_several_copies_and_a_queued_job(clone):
    reader = Reader(clone, [block for block in blocks_of("copies.md") if block[0] != THREE_AGENTS])
    assert reader.follow("--copies") == []
    assert "-seed 1\n+seed 2\n" in reader.output and not (clone.root / "seed.txt").exists()
    assert reader.follow() == []
    assert (clone.root / "result.txt").read_text() == "first version\n"
    assert "second version" in (clone.root / "job.sh").read_text()


@pytest.mark.nonroot
@pytest.mark.timeout(400)
def test_three_real_agents_work_at_once_on_a_project_with_an_editable_install(project, namespaces):
    need(all((INSTALLED / "bin" / name).exists() for name in ("claude", "codex", "mini")), "make agents")
    unpack(project, "cachetools")
    for name, right, wrong in FAULTS.values():
        project.write(name, (project.root / name).read_text().replace(right, wrong))
    project.write(".gitignore", ".venv\n__pycache__\n.pytest_cache\n")
    project.git_init()
    # What `pip install pytest -e .` leaves, without a download.
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv := project.root / ".venv"], check=True)
    site, ours = (next(top.glob("lib/*/site-packages")) for top in (venv, BIN.parent))
    project.write(site / "__editable__.cachetools.pth", f"{project.root}/src\n{ours}\n")
    project.write(venv / "bin/pytest", f"#!{venv}/bin/python\nimport pytest\nexit(pytest.console_main())\n", 0o755)
    project.env["PATH"] = f"{venv}/bin:{INSTALLED}/bin:{project.env['PATH']}"
    loopback_alone = ["bwrap", "--unshare-net", "--dev-bind", "/", "/"]
    model = ["env", f"PYTHONPATH={REPOSITORY}/tests", sys.executable, "-m", "support.two_faults"]

    reader = Reader(project, [block for block in blocks_of("copies.md") if block[0] == THREE_AGENTS])
    assert reader.follow("mini -t", under=[*loopback_alone, *model]) == []
    assert dict(outcomes(project)) == {"claude": "passed", "codex": "passed", "mini": "failed"}
    changed = [show(project, name)["changes"]["changed"] for name in ("claude", "codex", "mini")]
    assert changed == [*([name] for name, _, _ in FAULTS.values()), []]
    assert [len(record.data("transcript")) for record in project.records()] == [1, 1, 1]
    assert project.execute("git", "status", "--porcelain").out == ""

    assert reader.follow("apply claude") == [] and len(project.records()) == 3
    assert reader.follow() == []
    assert [outcome for _, outcome in outcomes(project)[3:]] == ["passed"]  # The recheck of Codex's work.
    states = [show(project, name)["copy_state"] for name in ("claude", "codex", "mini")]
    assert states == ["applied", "applied", "discarded"]
    assert project.execute("pytest", "-q", "tests/test_keys.py", "tests/test_rr.py").code == 0
