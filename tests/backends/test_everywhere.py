"""One suite for all three set-ups: Landlock alone, namespaces, and a container with nothing but busybox."""

import os
import socket

import pytest

from support import independent
from support.acts import refused
from support.project import growing_limits, is_running, unique_sleep, until
from support.terminal import PROMPT, is_raw, open_shell

GUARDS = {"landlock": [], "namespaces": ["namespaces"], "docker": ["container"]}
SHORT_GRACE = 'limits.grace = "0.3s"'


def test_work_is_recorded_checked_and_signed(project, everywhere):
    script = "cat > a; echo 2 > a; mkdir d; mv a d/b; /bin/echo out; echo err >&2; exit 7"
    done = project.run(script, "--contract", "grep 2 d/b", "--world", "w", input=b"1\0\n", umask=0o077)
    assert (done.outcome, done.out, done.one("agent.exit")["code"], "err\n" in done.err) == ("review", "out\n", 7, True)
    assert {independent.sha(b"1\0\n"), independent.sha(b"2\n")} <= set(done.versions("a"))
    assert done.snapshot("after")["tree"] == independent.digest(independent.scan(project.root))
    assert done.changes("d/b")[-1]["after"]["mode"] == 0o600
    assert ["/bin/echo", "out"] in [command["argv"] for command in done.data("command.start")]
    assert not done.data("record.gap")
    verdict = project.cli("verify", "--json").json
    assert verdict["guards"] == ["landlock", "seccomp", *GUARDS[everywhere]]
    assert verdict["unguarded"] == (["metadata", "protect"] if everywhere == "landlock" else [])
    assert (verdict["recorder"], verdict["world"]) == ("trace", "w")
    assert verdict["backend"] == ("docker" if everywhere == "docker" else "workspace")


def test_nothing_outside_can_be_written_and_no_secret_read(project, everywhere):
    project.write(project.home / ".ssh/id", "secret")
    other = project.spawn("sleep", "600")
    commands = [f"echo >> {project.home}/.profile", f"cat {project.home}/.ssh/id", f"cat {project.state}/key.pem"]
    commands += [f"cat {project.locks}/card.lock", f"kill -CONT {other.pid}"]
    script = " || ".join(f"({command})" for command in commands)
    assert refused(project, script, "--hold", "card")
    assert project.execute("sh", "-c", " && ".join(commands)).code == 0
    assert not refused(project, f"touch {project.outside}/a", "--allow-write", project.outside)


def test_shared_memory_is_large(project, everywhere):
    assert project.run("head -c 268435456 /dev/zero > /dev/shm/$$; r=$?; rm /dev/shm/$$; exit $r").code == 0


@pytest.mark.parametrize("recorder", ["trace", "sample"])
def test_timeout_ends_the_agent_and_its_background_processes(project, everywhere, recorder):
    worker = unique_sleep()
    script = f"""setsid sh -c 'trap "" TERM; {worker}' & sleep 600"""
    for seconds in growing_limits(0.4):
        done = project.run(script, "--timeout", str(seconds), "--recorder", recorder, *project.policy(SHORT_GRACE))
        assert (done.code, is_running(worker)) == (124, False)
        if worker.split() in [command["argv"] for command in done.data("command.start")]:
            break


def test_hold_of_a_killed_supervisor_is_free_only_after_its_processes_end(project, everywhere):
    worker = unique_sleep()
    first = project.start(f"setsid {worker} & wait", "--hold", "card", "--recorder", "sample")
    until(lambda: is_running(worker))
    worker_is_gone = f"! cat /proc/[0-9]*/cmdline 2>/dev/null | tr '\\0' ' ' | grep -q '{worker[:-1]}[{worker[-1]}]'"
    assert project.execute("sh", "-c", worker_is_gone).code == 1
    second = project.spawn("flock", project.locks / "card.lock", "sh", "-c", worker_is_gone)
    first.kill()
    assert project.finish(second).code == 0


def test_terminal_has_its_size_and_job_control(project, everywhere):
    shell = open_shell(project)
    shell.sendline("supervisor run -- sh -c 'stty size > /dev/stdout; read a; echo got-$a; read a'")
    shell.expect("30 120")
    shell.sendcontrol("z")
    shell.expect("Stopped")
    shell.expect_exact(PROMPT)
    shell.sendline("fg")
    until(lambda: is_raw(shell))
    shell.sendline("word")
    shell.expect("got-word")
    shell.sendintr()
    shell.expect("INTERRUPTED")


def test_tmp_and_pids_are_private_and_nothing_is_left_in_the_workspace(project, with_mounts, tmp_path_factory):
    name = f"/tmp/left-{os.urandom(4).hex()}"
    flags = project.policy('[sandbox]\nhide = ["missing"]\n[contract]\nprotect = ["absent/"]')
    done = project.run(f"touch {name} && ls -A . /run/user 2>/dev/null; echo $$", *flags)
    assert (int(done.out.split()[-1]) < 20, done.out.split()[:-1]) == (True, [".:"])
    assert not os.path.exists(name) and not os.listdir(project.root)


def test_protected_paths_and_hooks_are_read_only(project, with_mounts):
    for path in ("tests/t", "a/conftest.py", "supervisor.toml"):
        project.write(path, "")
    project.git_init()
    project.write(".claude/settings.json", "")  # A checkout may change one that git tracks.
    commands = ["echo >> tests/t", "touch tests/new", "mv tests x", "rm a/conftest.py", "echo >> supervisor.toml"]
    commands += ["touch .git/hooks/pre-commit", "echo >> .claude/settings.json"]
    done = project.run(
        " || ".join(f"({command})" for command in commands), "--protect", "tests/", "--protect", "conftest.py"
    )
    assert (done.code != 0, done.data("file.change")) == (True, [])
    assert "which is protected" in done.err
    assert project.execute("sh", "-ec", "; ".join(commands)).code == 0


def test_path_inside_the_workspace_is_hidden_from_agent_and_checks(project, with_mounts):
    project.write(".env", "secret")
    project.write("sub/keys/id", "secret")
    script = "mv sub moved; cat .env || cat sub/keys/id || cat moved/keys/id"
    assert refused(project, script, *project.policy('sandbox.hide = [".env", "sub/keys"]'))


def test_no_network_keeps_loopback_inside(project, namespaces):
    with socket.create_server(("127.0.0.1", 0)) as server:
        connect_to_host = f"python3 -c 'import socket; socket.create_connection({server.getsockname()!r})'".replace(
            "'127.0.0.1'", '"127.0.0.1"'
        )
        no_network = project.policy('network.mode = "none"')
        assert not refused(project, connect_to_host)
        assert refused(project, connect_to_host, *no_network)
    connect_to_self = (
        'import socket; s = socket.create_server(("127.0.0.1", 0)); socket.create_connection(s.getsockname())'
    )
    assert not refused(project, f"python3 -c '{connect_to_self}'", *no_network)


def test_no_network_stops_the_run_where_it_cannot_be_enforced(project, landlock_alone):
    done = project.run("touch ran", *project.policy('network.mode = "none"'))
    assert (done.code, (project.root / "ran").exists(), "supervisor doctor" in done.err) == (125, False, True)
    waived = project.run("true", *project.policy('network.mode = "none"\nsandbox.waive = ["network"]'))
    assert "network" in waived.one("sandbox.start")["unguarded"]


@pytest.mark.parametrize("stub", ["echo 'bwrap: setting up uid map: Permission denied' >&2; exit 1", "exit 0"])
def test_broken_bubblewrap_is_not_used(project, stub):
    project.write(project.outside / "bwrap", f"#!/bin/sh\n{stub}\n", 0o755)
    env = {"PATH": f"{project.outside}:{project.env['PATH']}"}
    done = project.run("true", env=env)
    assert (done.one("sandbox.start")["guards"], "no namespaces" in done.err) == (["landlock", "seccomp"], True)
    assert project.run("true", *project.policy('sandbox.require = ["namespaces"]'), env=env).code == 125


def test_run_starts_with_symlinked_home_hooks_and_dotfiles(project, on_the_host):
    project.git_init()
    (project.root / ".git/hooks").rename(project.root / "hooks")
    (project.root / ".git/hooks").symlink_to("../hooks")
    (project.base / "hl").symlink_to(project.home)
    (project.home / ".ssh").symlink_to("dangling")
    project.write(project.home / "notes", "mine")
    assert project.run("cat ~/notes", env={"HOME": str(project.base / "hl")}).out == "mine"
