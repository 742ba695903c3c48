import json
import os
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from supervisor.api.hold import Hold
from supervisor.errors import HoldBusy
from supervisor.procfs import start_ticks
from support.holds import try_hold
from support.project import python


@pytest.fixture
def path(project, monkeypatch):
    monkeypatch.setenv("SUPERVISOR_LOCK_DIR", str(project.locks))
    return project.root / "card.lock"


def foreign_label(pid, ticks):
    """Return a label as another library writes it: with no boot id and no kernel lock."""
    return json.dumps({"holder": "other", "purpose": "eval", "pid": pid, "pid_started_at": ticks, "since": "noon"})


def test_hold_excludes_names_its_holder_and_leaves_no_file(path):
    other = Hold(path)
    assert (other.is_free(), other.whose()) == (True, None)
    with Hold(path, holder="a", purpose="sweep") as first:
        assert (other.is_free(), other.whose().holder, first.whose()["purpose"]) == (False, "a", "sweep")
        with pytest.raises(HoldBusy, match="held by a"):
            other.take(timeout=0.05)
        other.let_go()
        assert path.exists()
    other.take(timeout=0).let_go()
    assert os.listdir(path.parent) == []


def test_unlinking_on_release_never_gives_two_holders(project, path):
    code = (
        "import os; from supervisor.api.hold import Hold\nfor _ in range(300):\n"
        " hold = Hold('card.lock')\n while True:\n  try: hold.take(timeout=0); break\n  except Exception: pass\n"
        " os.mkdir('m'); os.rmdir('m'); hold.let_go()"
    )
    assert [project.finish(p).code for p in [project.spawn(*python(code)) for _ in range(3)]] == [0, 0, 0]
    assert os.listdir(project.root) == []


def test_threads_take_turns(path):
    def turn(_):
        with Hold(path):
            (path.parent / "m").mkdir()
            time.sleep(0.002)
            (path.parent / "m").rmdir()
        return True

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(turn, range(30)))


def test_hold_is_freed_by_killing_its_holder_but_not_by_a_forked_child(project, path):
    code = (
        "import os, time; from supervisor.api.hold import Hold\nhold = Hold('card.lock').take()\n"
        "if os.fork() == 0: hold.let_go(); os._exit(0)\nos.wait(); print(flush=True); time.sleep(600)"
    )
    process = project.spawn(*python(code))
    process.stdout.readline()
    assert Hold(path).whose().pid == process.pid
    process.kill()
    Hold(path).take(timeout=30).let_go()


@pytest.mark.parametrize("encode", [str.encode, lambda text: b"\xef\xbb\xbf" + text.encode() + b"\r\n\r\n"])
def test_live_foreign_holder_is_respected_whatever_the_clock_does(path, monkeypatch, encode):
    path.write_bytes(saved := encode(foreign_label(os.getpid(), start_ticks(os.getpid()))))
    monkeypatch.setattr(psutil._pslinux, "boot_time", lambda: time.time() + 3600)
    assert (Hold(path).state, Hold(path).whose().holder) == ("held", "other")
    with pytest.raises(HoldBusy):
        Hold(path).take(timeout=0)
    assert path.read_bytes() == saved


@pytest.mark.parametrize(
    "content", [foreign_label(os.getpid(), "1"), foreign_label(2**22 + 1, "1"), ""], ids=["reused", "dead", "empty"]
)
def test_foreign_holder_that_has_gone_is_replaced(path, content):
    path.write_text(content)
    with Hold(path, holder="me", timeout=0) as hold:
        assert hold.whose().holder == "me"


@pytest.mark.parametrize("content", [foreign_label(1, None), foreign_label("1", "1"), "my notes", "[1]"])
def test_file_that_cannot_be_judged_is_not_free_and_is_not_touched(path, content):
    path.write_text(content)
    assert (Hold(path).state, Hold(path).is_free(), Hold(path).whose() is None) == ("cannot-decide", False, False)
    with pytest.raises(HoldBusy, match="cannot tell"):
        Hold(path).take(timeout=0)
    assert path.read_text() == content


def test_path_in_the_machines_folder_is_that_resource_and_is_never_unlinked(project, path):
    with Hold(project.locks / "card.lock", holder="script"):
        (status_file := project.root / "out").touch()
        # Start it as an orphan: as our descendant, it would inherit the hold.
        orphan = "until [ -e go ]; do sleep .02; done; supervisor hold --hold card --hold-timeout 0 true; echo $? > out"
        project.execute("sh", "-c", f"( ({orphan}) & ); touch go")
        assert status_file.read_text() == "75\n"
        assert try_hold(project, "--hold", "card").code == 0
    assert (project.locks / "card.lock").read_text() == ""
