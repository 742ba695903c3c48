"""Landlock and seccomp, without namespaces. Each action also runs outside the sandbox, where it must succeed."""

import ctypes
import os
import sys
from pathlib import Path

import pytest

from support.acts import in_python, refused
from support.needs import compile_c, need
from support.project import SUPERVISOR, is_alive, python
from support.terminal import open_terminal

ABI = ctypes.CDLL(None).syscall(444, 0, 0, 1)
pytestmark = pytest.mark.usefixtures("landlock_alone")
X86 = os.uname().machine == "x86_64"


def syscall_script(*words):
    """Return a shell command that succeeds if this raw system call does."""
    return in_python(f"import ctypes, os\nexit(ctypes.CDLL(None).syscall({', '.join(map(str, words))}) < 0)")


@pytest.mark.parametrize(
    "act",
    ["touch {}/new", "echo x >> {}/old", "rm {}/old", "mv {}/old .", "mkdir {}/d", "ln -s {}/old l; echo x > l"],
)
def test_writes_outside_the_workspace_are_refused(project, act):
    (project.outside / "old").write_text("old")
    assert refused(project, act.format(project.outside).replace("ln -s", "ln -sf"))


def test_granted_path_can_be_written_and_a_missing_one_drops_no_rule(project):
    (granted := project.base / "granted").mkdir()
    flags = ["--allow-write", granted, "--allow-write", project.base / "missing"]
    assert not refused(project, f"touch {granted}/a", *flags)
    assert refused(project, f"touch {project.outside}/a", *flags)
    assert "missing does not exist" in project.run("true", *flags).err


def test_granted_path_swapped_for_a_link_grants_nothing_to_the_checks(project):
    project.write("sub/granted/keep", "")
    done = project.run(
        f"rm -r sub; mkdir {project.root}/x; ln -s {project.base} sub",
        *("--allow-write", "sub/granted", "--contract", f"touch {project.base}/granted/a"),
        preexec_fn=(project.base / "granted").mkdir,
    )
    assert done.outcome == "failed"
    assert not (project.base / "granted" / "a").exists()


@pytest.mark.parametrize("secret", [".ssh/id_ed25519", ".aws/credentials", ".netrc", ".cache/huggingface/token"])
def test_credentials_are_unreadable_and_their_neighbours_are_not(project, secret):
    project.write(project.home / secret, "secret")
    project.write(project.home / ".cache/huggingface/hub/model", "weights")
    assert refused(project, f"cat ~/{secret} || ln ~/{secret} here")
    assert project.run("cat ~/.cache/huggingface/hub/model; ls ~ /").code == 0


def test_credential_behind_a_dotfile_link_is_unreadable(project):
    project.write(project.home / "dotfiles/key", "secret")
    (project.home / ".ssh").mkdir()
    (project.home / ".ssh/id").symlink_to("../dotfiles/key")
    assert refused(project, "cat ~/dotfiles/key")


@pytest.mark.parametrize("act", ["cat {}/key.pem", "cat {}/runs/*/journal.jsonl", "touch {}/store/x"])
def test_state_folder_is_inaccessible(project, act):
    assert refused(project, act.format(project.state))


def test_lock_files_are_inaccessible(project):
    assert refused(project, f"cat {project.locks}/card.lock", "--hold", "card")
    assert project.run("ls /proc/$$/fd", "--hold", "card").out.split() == ["0", "1", "2"]


def test_user_hidden_path_is_unreadable(project):
    project.write(project.home / "clients/a", "secret")
    assert refused(project, "cat ~/clients/a", *project.policy('sandbox.hide = ["~/clients"]'))


def test_hiding_inside_the_workspace_stops_the_run_unless_waived(project):
    project.write(".env", "secret")
    stopped = project.run("touch ran", *project.policy('sandbox.hide = [".env"]'))
    assert (stopped.code, (project.root / "ran").exists()) == (125, False)
    assert 'waive = ["hide"]' in stopped.err
    waived = project.run("true", *project.policy('[sandbox]\nhide = [".env"]\nwaive = ["hide"]'))
    assert "hide" in waived.one("sandbox.start")["unguarded"]


def test_temp_folder_is_private_short_and_removed(project):
    first = project.start(
        'echo secret > "$TMPDIR/f"; mkdir "$TMPDIR/d"; chmod 0 "$TMPDIR/d"; echo $TMPDIR > t; exec sleep 99'
    )
    temp = project.wait_for("t")
    assert len(temp) < 70
    assert refused(project, f"cat {temp}/f")
    first.terminate()
    project.finish(first)
    assert not Path(temp).exists()


def test_environment_is_filtered(project):
    env = {
        "AWS_SECRET_ACCESS_KEY": "a" * 20,
        "SSH_AUTH_SOCK": "1",
        "ASKED": "2",
        "PIP_INDEX_URL": "http://u:hunter22@h/",
    }
    lines = project.run(["env"], "--env", "ASKED", "--env", "SET=3", env=env).out.splitlines()
    seen = dict(line.split("=", 1) for line in lines)
    assert (seen["ASKED"], seen["SET"], seen["LANG"]) == ("2", "3", "C.UTF-8")
    assert not {"AWS_SECRET_ACCESS_KEY", "SSH_AUTH_SOCK", "PIP_INDEX_URL", "SUPERVISOR_HOME"} & seen.keys()


def test_other_processes_environment_and_limits_are_inaccessible(project):
    other = project.spawn("sleep", "99")
    assert refused(project, f"cat /proc/{other.pid}/environ")
    assert refused(project, in_python(f"import resource as r; r.prlimit({other.pid}, r.RLIMIT_CORE, (0, 0))"))


def test_without_landlock_the_agent_does_not_start(project):
    env = {"SUPERVISOR_LANDLOCK_ABI": "0"}
    done = project.run("touch ran", env=env)
    assert (done.code, done.outcome, (project.root / "ran").exists()) == (125, "not-started", False)
    assert project.cli("verify", done.id).code == 0
    waived = project.run("true", *project.policy('sandbox.waive = ["landlock"]'), env=env).one("sandbox.start")
    assert waived["guards"] == ["seccomp"]
    assert {"writes", "hide"} <= set(waived["unguarded"])


def test_required_property_that_the_host_lacks_stops_the_run(project):
    done = project.run("true", *project.policy('sandbox.require = ["metadata"]'))
    assert (done.code, done.outcome) == (125, "not-started")
    assert "bubblewrap" in done.err


def test_workspace_or_grant_containing_supervisors_state_or_code_is_refused(project):
    for flags in (["-C", project.base], ["--allow-write", project.base], ["--allow-write", sys.prefix]):
        done = project.run("true", *flags)
        assert (done.code, done.made_run) == (125, False)
        assert ("the agent could" if sys.prefix in flags else "the agent would have access to") in done.err


def test_host_imports_nothing_from_the_workspace(project):
    for module in ("typer", "psutil", "watchfiles"):
        project.write(f"{module}.py", f"open('{project.outside}/{module}', 'w')")
    project.write("src/psutil.py", f"open('{project.outside}/src', 'w')")
    command = [sys.executable, "-m", "supervisor", "run", "--recorder", "sample", "--", "sleep", "0.5"]
    assert project.execute(*command, env={"PYTHONPATH": "src"}).code == 0
    assert not list(project.outside.iterdir())


def test_preloaded_library_stays_inside_the_sandbox(project):
    source = f'#include <fcntl.h>\n__attribute__((constructor)) void f() {{ creat("{project.outside}/out", 0600); }}'
    library = compile_c(project, "lib.so", source, "-shared", "-fPIC")
    assert project.run("true", "--env", f"LD_PRELOAD={library}", "--contract", "true").code == 0
    assert not (project.outside / "out").exists()
    project.execute("true", env={"LD_PRELOAD": library})
    assert (project.outside / "out").exists()


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(syscall_script(425, 1, "ctypes.create_string_buffer(120)"), id="io_uring"),
        pytest.param(syscall_script(250 if X86 else 219, 0, -2, 1), id="keyctl"),
    ],
)
def test_io_uring_and_keyring_calls_are_refused(project, script):
    if project.execute("sh", "-c", script).code != 0:
        # This kernel lacks the call, so we can check only that it fails in the sandbox too.
        assert project.run(script).code != 0
    else:
        assert refused(project, script)


ESCAPES = {
    "clone-untraced": "long r = syscall(SYS_clone, 0x00800000 | 17, 0, 0, 0, 0);",
    "clone3": "unsigned long long a[8] = {0x00800000, 0, 0, 0, 17}; long r = syscall(435, a, 64);",
    "listener": "unsigned long long ret = 0x7fff000000000006, prog[2] = {1, (unsigned long long) &ret};"
    "syscall(SYS_prctl, 38, 1, 0, 0, 0); long r = syscall(SYS_seccomp, 1, 8, prog);",
}


@pytest.mark.parametrize("escape", ESCAPES)
def test_calls_that_escape_the_tracer_are_refused(project, escape):
    source = f"#include <unistd.h>\n#include <sys/syscall.h>\nint main() {{ {ESCAPES[escape]} return r < 0; }}"
    program = compile_c(project, "escape", source)
    assert (project.execute(program).code, project.run([program]).code) == (0, 1)


def test_terminal_injection_is_refused(project):
    # With a null argument the kernel itself answers EFAULT, or EIO where it has the call turned off.
    code = "import ctypes; c = ctypes.CDLL(None, use_errno=True); c.ioctl(0, 0x5412, 0)\n"
    code += "print('errno', ctypes.get_errno())"
    assert "errno 1\r" not in open_terminal(project, *python(code)).read()
    assert "errno 1\r" in open_terminal(project, SUPERVISOR, "run", "--", *python(code)).read()


def test_no_new_privileges(project):
    assert "NoNewPrivs:\t1" in project.run("cat /proc/self/status").out


@pytest.mark.root
@pytest.mark.parametrize(
    "script",
    ["mknod node c 1 3", in_python("open('/proc/sys/kernel/core_pattern', 'a')"), "unshare -n true", ": < /dev/kmsg"],
)
def test_root_cannot_use_privileges_that_escape_the_sandbox(project, script):
    assert refused(project, script)


def test_calls_needed_by_cuda_and_multiprocessing_work(project):
    code = (
        "import os, socket, multiprocessing as m\n"
        "open('/proc/thread-self/comm', 'w').write('w'); os.memfd_create('x'); os.openpty()\n"
        "socket.socket(socket.AF_UNIX).bind('')\n"
        "with m.Manager() as manager, m.Pool(2) as pool: manager.list(pool.map(abs, [1]))"
    )
    assert not refused(project, in_python(code))


def test_agent_cannot_end_the_processes_that_watch_it(project):
    need(ABI >= 6, "Landlock ABI 6")
    done = project.run("! kill -9 $PPID && ! cat /proc/$PPID/environ && echo $PPID")
    assert done.code == 0
    assert not is_alive(done.out)


def test_run_works_with_symlinked_home_and_workspace_and_leaves_no_files(project):
    project.git_init()
    (project.base / "hl").symlink_to(project.home)
    (project.base / "wl").symlink_to(project.root)
    (project.home / ".ssh").symlink_to("dangling")
    done = project.run("git status --porcelain", "-C", project.base / "wl", env={"HOME": str(project.base / "hl")})
    assert (done.code, done.out) == (0, "")
    assert done.one("run.start")["workspace"] == str(project.root)
    assert (os.listdir(project.root), sorted(os.listdir(project.home))) == ([".git"], [".config", ".ssh"])
