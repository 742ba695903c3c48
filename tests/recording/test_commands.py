"""Guarantee 1 of docs/recording.md: each exec is recorded once, with its arguments, folder and status."""

import os
import shutil
import subprocess

import pytest

from support.independent import raw
from support.needs import compile_c, need_programs
from support.project import SUPERVISOR, python, until


def exit_statuses(record):
    starts, exits = record.data("command.start"), record.data("command.exit")
    assert sorted(end["command"] for end in exits) == [start["seq"] for start in starts]
    return [(record.argv_of(end["command"]), end["code"], end["signal"]) for end in exits]


def test_commands_have_their_folder_parent_and_status(project):
    script = "mkdir d; cd d; /bin/false; no-such-command; sh -c 'kill -9 $$'; env sh -c 'exit 3'; true"
    done = project.run(script)
    assert exit_statuses(done) == [
        (["mkdir", "d"], 0, None),
        (["/bin/false"], 1, None),
        (["sh", "-c", "kill -9 $$"], None, 9),
        (["sh", "-c", "exit 3"], 3, None),
        (["env", "sh", "-c", "exit 3"], 3, None),
        (["sh", "-c", script], 0, None),
    ]
    main, mkdir, false, _, env, replaced = done.data("command.start")
    assert (main["parent"], false["parent"], replaced["parent"]) == (None, main["seq"], env["seq"])
    assert (mkdir["cwd"], false["cwd"]) == (str(project.root), str(project.root / "d"))
    assert (false["exe"], replaced["pid"]) == (os.path.realpath("/bin/false"), env["pid"])


def test_arguments_of_any_size_and_content_are_recorded_exactly(project):
    words = [b"", b"caf\xe9", b"a\nb", *[b"x" * 100_000] * 9, b""]
    done = project.run([b"true", *words])
    assert [raw(word) for word in done.one("command.start")["argv"]] == [b"true", *words]
    assert [raw(word) for word in done.one("run.start")["argv"]] == [b"true", *words]


def test_parallel_make_logs_each_exec_once(project):
    need_programs("make")
    targets = " ".join(f"t{n}" for n in range(500))
    project.write("Makefile", f"all: {targets}\nt%:\n\t@touch $@\n")
    done = project.run(["make", "-j16"])
    assert done.code == 0
    assert sorted(argv[1] for argv, _, _ in exit_statuses(done) if argv[0] == "touch") == sorted(targets.split())
    assert [done.argv_of(change["command"]) for change in done.data("file.change")] == [
        ["touch", change["path"]] for change in done.data("file.change")
    ]
    assert len(done.data("file.change")) == 500


def test_exec_from_a_thread_is_recorded(project):
    code = (
        "import os, threading, time\n"
        "for _ in range(3): threading.Thread(target=time.sleep, args=(99,)).start()\n"
        "threading.Thread(target=os.execv, args=('/bin/sh', ['sh', '-c', 'exit 5'])).start(); time.sleep(99)"
    )
    done = project.run(python(code))
    assert [(argv[-1], status) for argv, status, _ in exit_statuses(done)] == [("exit 5", 5), (code, 5)]


def test_stop_and_continue_work_as_untraced(project):
    code = (
        "import os, signal, subprocess\nchild = subprocess.Popen(['sleep', '99'])\n"
        "child.send_signal(signal.SIGSTOP); print(os.WIFSTOPPED(os.waitpid(child.pid, os.WUNTRACED)[1]))\n"
        "os.kill(child.pid, signal.SIGCONT); print(os.WIFCONTINUED(os.waitpid(child.pid, os.WCONTINUED)[1]))\n"
        "child.terminate(); print(child.wait())"
    )
    assert project.run(python(code)).out == project.execute(*python(code)).out == "True\nTrue\n-15\n"


def test_busy_writers_do_not_starve_their_parent(project):
    done = project.run("for i in 1 2 3 4 5 6; do (while :; do : > /dev/null; done) & done; /bin/echo alive; kill 0")
    assert done.out == "alive\n"


def test_undumpable_process_is_still_recorded(project):
    done = project.run(python("import ctypes; assert ctypes.CDLL(None).prctl(4, 0, 0, 0, 0) == 0; open('f', 'w')"))
    assert done.changes("f")[0]["command"] == done.one("command.start")["seq"]
    assert not done.data("record.gap")


@pytest.mark.nonroot
def test_execute_only_program_is_recorded(project):
    shell = shutil.copy("/bin/sh", project.outside / "sh")
    os.chmod(shell, 0o111)
    done = project.run(f"mkdir d; cd d; {shell} -c 'echo 1 > f; echo 2 > f'; true")
    hidden = done.data("command.start")[-1]
    assert (hidden["argv"][1:], hidden["cwd"]) == (["-c", "echo 1 > f; echo 2 > f"], str(project.root / "d"))
    assert [(change["after"]["size"], change["command"]) for change in done.changes("d/f")][-2:] == [
        (2, hidden["seq"])
    ] * 2
    assert done.one("record.gap")["what"] == "paths"


def test_debugger_is_explained_under_tracing_and_works_when_sampled_or_in_a_check(project):
    need_programs("strace")
    leaky = compile_c(project, "asan", "int main() { return 0; }", "-fsanitize=address")
    for script in ("strace -o /dev/null true", leaky):
        traced = project.run(script, "--contract", script, "--ignore-exit")
        assert traced.one("agent.exit")["code"] != 0
        assert (traced.outcome, "--recorder sample" in traced.err) == ("passed", True)
        assert project.run(script, "--recorder", "sample").code == 0


def test_where_ptrace_is_forbidden_commands_are_sampled_with_a_notice(project):
    need_programs("strace")
    script = "echo a > f; cat; exit 4"
    # A process has only one tracer.
    strace = ("strace", "-f", "-o", "/dev/null", "-e", "trace=none")
    process = project.spawn(*strace, SUPERVISOR, "run", "sh", "-c", script, stdin=subprocess.PIPE)
    (done,) = until(lambda: [record for record in project.records() if len(record.data("command.start")) > 1])
    ended = project.finish(process)
    assert ended.code == 4
    assert "will be sampled" in ended.err
    assert project.cli("show", "--json").json["recorder"] == "sample"
    assert exit_statuses(done) == [(["cat"], None, None), (["sh", "-c", script], 4, None)]
    assert done.changes("f")[-1]["command"] is None
    assert done.changes("f")[-1]["seq"] < done.data("command.exit")[-1]["seq"]
