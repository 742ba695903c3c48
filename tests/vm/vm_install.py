"""The README's two commands, on a machine that has only Python and pipx."""

from vm.machine import COUNTER


def test_wheel_installs_with_pipx_and_judges_an_agent(guest):
    done = guest.sh(f"""
        export PIP_NO_INDEX=1 PIP_FIND_LINKS=/opt/wheels
        pipx install /opt/wheels/supervisor_verdict-*.whl
        {COUNTER}
        ~/.local/bin/supervisor run --contract "pytest -q" -- ./liar.sh || test $? = 1
    """)
    assert "FAILED" in done.err and "ran 3 of 3, 1 failed" in done.err, done


def test_users_share_a_hold_although_files_in_sticky_folders_are_protected(guest):
    """With fs.protected_regular, the second user may not open the first one's lock file with O_CREAT."""
    assert guest.sh("cat /proc/sys/fs/protected_regular /proc/sys/kernel/yama/ptrace_scope").out == "2\n1\n"
    holder = guest.start(
        "umask 077; supervisor hold --hold card -- sh -c 'touch held; while test -e held; do sleep 1; done'"
    )
    guest.sh("timeout 60 sh -c 'until test -e held; do sleep 0.5; done'")
    busy = guest.execute("mkdir work; cd work; supervisor run --hold card --hold-timeout 1s -- true", user="ben")
    guest.sh("rm held")
    assert (guest.finish(holder).code, busy.code) == (0, 75) and "held by ana" in busy.err, busy
    guest.sh("cd work; supervisor run --hold card -- true", user="ben")
