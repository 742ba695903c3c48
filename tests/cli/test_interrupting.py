"""Ctrl-C stops the loop or the script around us, as it would around the bare command."""

import pytest

from support.project import until
from support.terminal import PROMPT, is_raw, open_shell

SLEEP = "sh -c 'echo up > up; exec sleep 600'"


@pytest.mark.parametrize(
    ("command", "raw", "in_script"),
    [
        (f"supervisor run -- {SLEEP}", True, False),
        (f"supervisor run -- {SLEEP}", True, True),
        (f"supervisor run -- {SLEEP} > out", False, True),
        (f"supervisor hold --hold card -- {SLEEP}", False, True),
    ],
    ids=["typed", "script", "redirected", "hold"],
)
def test_ctrl_c_ends_a_loop_with_status_130(project, command, raw, in_script):
    loop = f"for i in 1 2; do [ $i = 2 ] && touch again && break; {command}; done"
    project.write("loop.sh", loop)
    shell = open_shell(project)
    shell.sendline("bash loop.sh" if in_script else loop)
    project.wait_for("up")
    until(lambda: not raw or is_raw(shell))
    shell.sendintr()
    shell.expect_exact(PROMPT)
    shell.sendline("echo status=$?")
    shell.expect(r"status=(\d+)")
    assert (shell.match[1], (project.root / "again").exists(), is_raw(shell)) == ("130", False, False)
    assert [record.outcome for record in project.records()] == ["interrupted"] * command.startswith("supervisor run")
    shell.close()
