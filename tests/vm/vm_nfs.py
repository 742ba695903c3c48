"""A home on NFS 4.2, with the state folder, the key and the workspace in it. The guest is its own server."""

import pytest

from vm.machine import COUNTER

SERVE = """
mkdir -p /srv/homes /var/lib/nfs; touch /var/lib/nfs/etab; install -d -o ben -g ben -m 750 /srv/homes/ben
echo '/srv/homes 127.0.0.1(rw,fsid=0,root_squash,no_subtree_check)' > /etc/exports
printf '[nfsd]\\nvers3=n\\ngrace-time=10\\n' > /etc/nfs.conf
systemctl start nfs-server
mount -t nfs4 127.0.0.1:/ben /home/ben
"""


@pytest.fixture
def on_nfs(guest):
    guest.sh(SERVE, user="root")
    yield lambda script: guest.sh(script, user="ben")
    guest.sh("umount --lazy /home/ben; systemctl stop nfs-server; rm -r /srv/homes", user="root")


def test_run_replay_and_prune_on_nfs(on_nfs):
    done = on_nfs(f"{COUNTER} supervisor run --hold card --contract 'pytest -q' -- ./agent.sh 2>&1")
    assert "PASSED" in done.out and "namespaces" in done.out, done
    on_nfs("cd counter; supervisor restore last; git diff --exit-code")
    assert "AUTHENTIC" in on_nfs("supervisor verify last --deep; supervisor prune last").out
    assert on_nfs("find -name '.nfs*'").out == ""


def test_queued_copy_is_applied_on_nfs(on_nfs):
    job = "./agent.sh && git commit -qam fix"
    on_nfs(f"""
        {COUNTER}
        supervisor wait $(supervisor run --detach --copy --contract 'grep -F += counter.py' -- sh -c '{job}')
        supervisor daemon --stop
        supervisor apply last
    """)
    assert on_nfs("cd counter; git log --format=%s; git status --short").out == "fix\nstart\n"
    assert on_nfs("find .local/state/supervisor/copies -mindepth 1; find -name '.nfs*'").out == ""
