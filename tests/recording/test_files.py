"""Guarantees 2 to 6 of docs/recording.md: file versions, the commands that wrote them, and the final tree."""

import os
import random
import signal
import subprocess

import pytest

from supervisor.store.reader import Store
from support import independent
from support.independent import sha
from support.needs import with_private_mounts
from support.project import python, until
from support.recorded import run_and_check, without_empty

MIB = 1 << 20


def store_bytes(project):
    return sum(path.stat().st_size for path in (project.state / "store/packs").iterdir())


def test_every_overwritten_version_is_recorded_and_stored(project):
    done = run_and_check(project, "for i in $(seq 200); do echo $i > f; done")
    contents = [b"%d\n" % i for i in range(1, 201)]
    assert without_empty(done.versions("f")) == [sha(content) for content in contents]
    store = Store(project.state / "store")
    assert [store.read(sha(content)) for content in contents] == contents


LOSSES = {
    "unlink": "os.unlink('d/f')",
    "truncate": "os.truncate('d/f', 0)",
    "ftruncate": "f.truncate(0)",
    "replace": "open('g', 'w').close(); os.replace('g', 'd/f')",
    "dirfd": "os.unlink('f', dir_fd=os.open('d', os.O_RDONLY))",
    "proc-fd": "open('g', 'w').close(); os.replace('g', f'/proc/self/fd/{os.open(\"d\", os.O_RDONLY)}/f')",
    "dev-fd": "open(f'/dev/fd/{f.fileno()}', 'w')",
    "symlink": "os.symlink(os.path.abspath('d/f'), link := os.environ['TMPDIR'] + '/l'); open(link, 'w')",
    "outside-hard-link": "os.link('d/f', os.environ['TMPDIR'] + '/l'); f.write('x'); f.truncate(5); "
    "open(os.environ['TMPDIR'] + '/l', 'w')",
    "folder-moved-out": "os.rename('d', os.environ['TMPDIR'] + '/d')",
}


@pytest.mark.parametrize("loss", LOSSES)
def test_version_is_recorded_before_it_is_lost(project, landlock_alone, loss):
    code = f"import os; os.mkdir('d'); f = open('d/f', 'w'); f.write('brief'); f.flush(); {LOSSES[loss]}"
    done = run_and_check(project, python(code))
    assert sha(b"brief") in done.versions("d/f")
    assert {change["command"] for change in done.data("file.change")} == {done.one("command.start")["seq"]}


def test_change_names_the_command_behind_it(project):
    done = run_and_check(
        project, "seq 3 > out; cp out a; mv a b; chmod +x b; ln -s b l; rm out; ls nothing 2> err; true"
    )
    last = {change["path"]: done.argv_of(change["command"])[0] for change in done.data("file.change")}
    assert last == {"out": "rm", "a": "mv", "b": "chmod", "l": "ln", "err": "ls"}
    assert done.argv_of(done.changes("out")[-2]["command"]) == ["seq", "3"]


def test_file_held_open_is_read_at_each_command(project):
    done = run_and_check(project, "exec 3> log; for i in 1 2 3; do echo $i >&3; /bin/true; done")
    assert without_empty(done.versions("log")) == [sha(b"1\n"), sha(b"1\n2\n"), sha(b"1\n2\n3\n")]


@pytest.mark.parametrize("recorder", ["trace", "sample"])
def test_writes_through_a_mapping_are_seen(project, recorder):
    project.write("f", b"-")
    code = (
        "import mmap, os, time\nwith open('f', 'r+b') as f: m = mmap.mmap(f.fileno(), 1)\n"
        "for i in range(10): m[0] = 48 + i; time.sleep(.08); os.system('true')"
    )
    done = run_and_check(project, python(code), "--recorder", recorder)
    assert recorder == "sample" or done.versions("f") == [sha(b"%d" % i) for i in range(10)]


def test_change_with_the_same_size_and_modification_time_is_detected(project):
    os.utime(project.write("f", "old"), (1, 1))
    run_and_check(project, "true")
    os.utime(project.write("f", "new"), (1, 1))
    done = run_and_check(project, "printf two > f; touch -d @1 f", "--recorder", "sample")
    assert (done.changes("f")[0]["before"]["sha256"], done.versions("f")[-1]) == (sha(b"new"), sha(b"two"))


def test_all_names_of_a_hard_link_change_together(project):
    os.link(project.write("a", "1"), project.root / "b")
    done = run_and_check(project, "echo 2 > a; /bin/true; ln a c; echo 3 >> c; /bin/true")
    assert without_empty(done.versions("b")) == [sha(b"2\n"), sha(b"2\n3\n")]
    assert all(change["command"] for change in done.data("file.change"))


def test_file_and_folder_can_trade_places(project):
    project.write("a/b", "1")
    run_and_check(project, python("import os; os.unlink('a/b'); os.rmdir('a'); open('a', 'w')"))
    run_and_check(project, "rm a; mkdir -p a/b; echo 2 > a/b/c", "--recorder", "sample")


@pytest.mark.parametrize("recorder", ["trace", "sample"])
def test_odd_names_are_recorded_and_special_files_are_not(project, recorder):
    script = (
        r"touch $'caf\xe9' $'a\nb' $'\e[31m' -- -rf; mkdir $'d\xff'; mkfifo p; ln -s l l; ln -s .. up;"
        r"ln -s /dev/zero z; sleep 1.2; touch after $'d\xff/f'"
    )
    done = run_and_check(project, ["bash", "-c", script], "--recorder", recorder)
    added = project.cli("show", "--json").json["changes"]["added"]
    names = [b"\x1b[31m", b"-rf", b"a\nb", b"after", b"caf\xe9", b"d\xff/f", b"l", b"up", b"z"]
    assert list(map(independent.raw, added)) == names
    assert "\x1b" not in done.err
    assert project.cli("verify").code == 0


def test_link_in_place_of_a_folder_is_not_followed(project):
    project.write("d/f", "plain")
    project.write(project.outside / "f", "secret")
    done = run_and_check(project, f"exec 3>> d/f; mv d e; ln -s {project.outside} d; /bin/true")
    assert sha(b"secret") not in (done.path / "journal.jsonl").read_text()


def test_very_long_path_is_recorded_and_too_deep_folder_is_listed_as_unreadable(project):
    code = (
        "import os\ntop = os.getcwd()\nfor _ in range(30): os.mkdir('n' * 200); os.chdir('n' * 200)\nopen('f', 'w')\n"
        "os.chdir(top)\nfor _ in range(300): os.mkdir('d'); os.chdir('d')\nopen('f', 'w')"
    )
    done = project.run(python(code))
    assert done.changes("/".join(["n" * 200] * 30 + ["f"]))
    assert "folders deep" in done.snapshot("after")["unreadable"][0]["why"]


@pytest.mark.nonroot
def test_unreadable_paths_are_listed_and_never_removed(project):
    for path in ("d/a", "f", "g", "node_modules/p/x"):
        project.write(path, "x")
    (project.root / "node_modules/p").chmod(0)
    done = project.run("chmod 0 d f; touch new")
    after = done.snapshot("after")
    assert [(item["path"], item["folder"]) for item in after["unreadable"]] == [("d", True), ("f", False)]
    assert [change["path"] for change in done.data("file.change")] == ["new"]
    assert "read 2 of 5" in done.err


def test_huge_sparse_file_is_listed_and_not_waited_for(project):
    done = project.run("truncate -s 1T huge; touch after")
    assert "sparse" in done.snapshot("after")["unreadable"][0]["why"]
    assert done.changes("after")


def test_ignored_paths_are_counted_and_not_recorded(project):
    project.write("env3/pyvenv.cfg", "")
    project.write(".gitignore", "checkpoints/")
    folders = "node_modules/x a/__pycache__ .venv env3/lib wandb checkpoints sub/venv"
    done = project.run(
        f"mkdir -p {folders}; for d in {folders}; do echo > $d/f; done; touch sub/pyvenv.cfg",
        *project.policy('record.ignore = ["wandb/"]'),
    )
    assert {change["path"] for change in done.data("file.change")} == {"checkpoints/f", "sub/venv/f", "sub/pyvenv.cfg"}
    assert done.data("command.exit")[-1]["ignored_writes"] == 5


def test_edit_from_outside_is_journalled_while_the_run_goes_on_with_no_command(project):
    process = project.start("echo up > up; until [ -e go ]; do sleep .1; done")
    project.wait_for("up")
    for path in ("first", "new/folder/second", "new/folder/third"):
        project.write(path, "x")
        until(lambda path=path: project.records()[0].changes(path), path)
    project.write("go", "")
    assert project.finish(process).changes("new/folder/third")[-1]["command"] is None


def test_entries_reach_the_file_while_the_agent_is_idle(project):
    project.start(python("import time; f = open('log', 'w'); f.write('x'); f.flush(); time.sleep(600)"))
    until(lambda: project.records() and sha(b"x") in project.records()[0].versions("log"))


def test_events_lost_while_we_were_stopped_are_found_by_the_closing_scan(project):
    script = (
        "sleep 1; echo up > up; until [ -e go ]; do sleep .05; done;"
        "for i in $(seq 20); do mkdir -p d$i/a/b; echo x > d$i/a/b/f; done; echo done > done"
    )
    project.write("one", "")
    project.write("two", "")
    process = project.start(script, "--recorder", "sample")
    project.wait_for("up")
    process.send_signal(signal.SIGSTOP)
    # The test fills inotify's queue, since the agent would wait for the stopped host before it had done so.
    with open("/proc/sys/fs/inotify/max_queued_events") as limit:
        for number in range(min(int(limit.read()), 100_000) + 1):
            (project.root / ("one", "two")[number % 2]).touch()
    project.write("go", "")
    project.wait_for("done")
    process.send_signal(signal.SIGCONT)
    assert project.finish(process).snapshot("after")["tree"] == independent.digest(independent.scan(project.root))


def test_run_goes_on_by_scanning_when_watches_run_out(project):
    script = f"""echo 0 > /proc/sys/user/max_inotify_watches
        until grep -qs '"watching"' {project.state}/runs/*/journal.jsonl; do sleep .05; done |
        supervisor run --recorder sample -- sh -c 'touch a; cat'"""
    done = with_private_mounts(project, script)
    assert done.changes("a")
    assert "watching" in [gap["what"] for gap in done.data("record.gap")]


def test_files_above_keep_and_inputs_are_hashed_and_not_stored(project):
    rng = random.Random(1)
    project.write("data/train", rng.randbytes(100_000))
    project.write(project.outside / "big", rng.randbytes(3 * MIB))
    policy = project.policy('[record]\nkeep = "2MiB"\ninputs = ["data/"]')
    # A partial copy would be below `keep`, so the copy is made in an ignored folder.
    script = f"mkdir .tox; cp {project.outside}/big .tox; mv .tox/big weights; /bin/true"
    done = run_and_check(project, script, *policy)
    change = done.changes("weights")[-1]
    assert (change["after"]["stored"], done.argv_of(change["command"])[0]) == (False, "mv")
    assert next(end for end in done.data("command.exit") if end["command"] == change["command"])["pending"] == 1
    assert store_bytes(project) < 10_000


def test_file_above_keep_is_hashed_in_the_background(project):
    project.start("head -c 3M /dev/zero > weights; exec sleep 600", *project.policy('record.keep = "2MiB"'))
    until(lambda: project.records() and sha(bytes(3 * MIB)) in project.records()[0].versions("weights"))


def test_large_file_is_read_before_it_is_lost(project):
    code = f"for byte in b'abc':\n with open('f', 'wb') as f: f.write(bytes([byte]) * {2 * MIB})"
    versions = run_and_check(project, python(code)).versions("f")
    assert {sha(bytes([byte]) * 2 * MIB) for byte in b"abc"} <= set(versions)


def test_growing_log_shares_its_unchanged_parts(project):
    project.write("log", random.Random(1).randbytes(800_000))
    done = run_and_check(project, "for i in $(seq 40); do /bin/echo $i >> log; done")
    assert len(done.changes("log")) == 40
    assert store_bytes(project) < 2 * 800_000


def test_past_the_budget_files_are_hashed_only(project):
    script = "for i in 1 2 3; do head -c 40000 /dev/urandom > f$i; done"
    done = run_and_check(project, script, *project.policy('record.budget = "100KB"'))
    assert [done.changes(f"f{i}")[-1]["after"]["stored"] for i in (1, 2, 3)] == [True, True, False]
    assert done.one("record.gap")["what"] == "contents"
    assert "not in the patch: f3" in project.cli("diff").err


def test_unchanged_input_is_hashed_once_across_runs(project):
    project.write("data/train", bytes(200 * MIB))
    policy = project.policy('record.inputs = ["data/"]')

    def bytes_read():
        process = project.start("echo up; read _", *policy, stdin=subprocess.PIPE)
        process.stdout.readline()
        with open(f"/proc/{process.pid}/io") as io:
            read = int(io.readline().split()[1])
        project.finish(process)
        return read

    assert (bytes_read() > 200 * MIB, bytes_read() > 100 * MIB) == (True, False)
