"""`--image` on rootless engines, started by the user's systemd, with cgroup v2."""

import pytest

ENGINES = {
    "docker": """
        systemd-run --user --unit docker -p Delegate=yes -p KillMode=mixed -E PATH=/usr/bin:/usr/sbin \
            /usr/share/docker.io/contrib/dockerd-rootless.sh --bridge=none --iptables=false
        docker context create rootless --docker host=unix://$XDG_RUNTIME_DIR/docker.sock; docker context use rootless
        until docker version; do systemctl --user is-active docker; sleep 2; done
    """,
    "podman": "systemctl --user start podman.socket",
}
IMAGE = (
    "mkdir -p image/bin; cp /bin/busybox image/bin; for n in sh cat sleep touch; do ln -s busybox image/bin/$n; done"
)
AGENT = "echo x > made; sleep 2; ! touch /x && ! cat /home/ana/.netrc && ! touch protected"
WATCH_LIMIT = "timeout 120 sh -c 'until grep -rsx 32768 --include pids.max /sys/fs/cgroup/user.slice; do sleep 1; done'"


@pytest.mark.parametrize("engine", ENGINES)
def test_rootless_engine_guards_a_run_whose_files_are_the_users(guest, engine):
    done = guest.sh(f"""
        trap 'podman unshare rm -rf ~/.local/share/{{docker,containers}}' EXIT
        {ENGINES[engine]}
        {IMAGE}; tar -cC image . | {engine} import - busybox:test
        echo secret > .netrc; mkdir work; cd work; touch protected
        {WATCH_LIMIT} > ~/capped &
        supervisor run --image busybox:test --protect protected --contract 'test -s made' -- sh -c '{AGENT}'
        test -O made; test -s ~/capped; test -z "$({engine} ps --all --quiet)"
        systemctl --user stop '{engine}.*'
    """)
    assert "PASSED" in done.err and "landlock, seccomp, container" in done.err and "unguarded" not in done.err, done
