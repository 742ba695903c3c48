"""End-to-end tests of runs behind the allow-list, with real tools and real servers."""

import subprocess
import sys
import tempfile
import zipfile

import pytest

from support.inprocess import call, step_of
from support.mock_model import MockModel
from support.needs import need, need_programs
from support.project import REPOSITORY, SUPERVISOR, python, until

FETCH = "import sys, urllib.request as u; print(u.urlopen(sys.argv[1]).read().decode())"
PROBES = """
for host in other.test inner.files.test shared.files.test home.files.test mirror.test; do
  curl -s http://$host/hello; done
curl -s --noproxy '*' http://11.0.0.1/hello || echo no direct way
"""


@pytest.fixture
def internet(project):
    """Return a function that runs a command in a private network, where mock servers play the internet."""
    need_programs("curl", "git", "openssl", "busybox")
    need(project.execute("unshare", "-Urnm", "true").code == 0, "user namespaces")
    project.write(project.outside / "hello", "hello\n")

    def run_in_namespace(*argv, **env):
        script = REPOSITORY / "tests/support/small_internet.py"
        trust = dict.fromkeys(("CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"), str(project.outside / "cert.pem"))
        # In the user namespace we are user 0, and must not use the temp folder of the real root user.
        with tempfile.TemporaryDirectory(dir="/tmp") as temp:
            env |= trust | {"TMPDIR": temp}
            return project.execute("unshare", "-Urnm", sys.executable, script, project.outside, *argv, env=env)

    return run_in_namespace


def recorded_requests(record):
    return {(entry["host"], entry["port"], entry["via"], entry["allowed"]) for entry in record.data("network.request")}


def test_curl_pip_and_git_reach_what_is_allowed_and_nothing_else(project, namespaces, internet):
    (project.outside / "simple/tiny").mkdir(parents=True)
    with zipfile.ZipFile(project.outside / "simple/tiny/tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1\n")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    setup = "git init -q r && cd r && git commit -qm one --allow-empty && git update-server-info"
    assert project.execute("sh", "-c", setup, cwd=project.outside).code == 0
    work = """
    curl -sS https://files.test/hello && git clone -q https://files.test/r/.git clone &&
    python -m pip -q --disable-pip-version-check download -i https://files.test/simple tiny || exit
    """
    hosts = [f"--allow-host={host}" for host in ("files.test:443", "*.files.test", "mirror.test", "10.8.0.0/16")]
    check = "curl -f https://files.test/hello && ! curl -f http://other.test/hello"
    done = internet(SUPERVISOR, "run", *hosts, "--contract", check, "--", "sh", "-c", work + PROBES)

    assert (done.outcome, (project.root / "tiny-1-py3-none-any.whl").exists()) == ("passed", True), done
    assert done.out.splitlines() == [
        "hello",
        "supervisor: other.test:80 is not on the allow-list. Allow it with --allow-host other.test:80",
        *(
            f"supervisor: {name}.files.test:80 resolves to {address}, which is not a public address. "
            f"Allow it with --allow-host {address}:80"
            for name, address in (("inner", "10.9.0.1"), ("shared", "100.64.7.7"), ("home", "127.0.0.1"))
        ),
        "hello",
        "no direct way",
    ]
    assert {line.split()[0] for line in (project.outside / "log").read_text().splitlines()} == {"11.0.0.1", "10.8.0.1"}
    assert {("11.0.0.1", 80, "direct", False), ("mirror.test", 80, "http", True)} < recorded_requests(done)
    tunnels = [entry for entry in done.data("network.request") if entry["via"] == "tunnel"]
    senders = {
        done.argv_of(entry["command"])[0].rpartition("/")[2] if entry["command"] else entry["by_check"]
        for entry in tunnels
    }
    assert senders == {"curl", "git-remote-https", "python", True}
    assert "Allow it with --allow-host other.test:80" in done.err
    assert "Allow it with --allow-host 11.0.0.1:80, and have the program use $HTTPS_PROXY" in done.err
    assert "refused: other.test:80 is not on the allow-list" in call(project, "replay", "--failures").out


@pytest.mark.parametrize("abi", [None, "8"], ids=["tracer", "listener"])
def test_an_open_network_reaches_every_host_and_journals_each_address(project, internet, abi):
    done = internet(SUPERVISOR, "run", "--", "sh", "-c", PROBES, SUPERVISOR_LANDLOCK_ABI=abi)
    assert done.out == "hello\n" * 6, done
    addresses = ["11.0.0.2", "10.9.0.1", "100.64.7.7", "127.0.0.1", "10.8.0.1", "11.0.0.1"]
    connections = [
        (entry["host"], entry["allowed"], done.argv_of(entry["command"])[0]) for entry in done.data("network.request")
    ]
    assert connections == [(address, True, "curl") for address in addresses]
    shown = call(project, "show", "--json").json["models"]
    assert (shown["recorded"], shown["calls"], shown["unobserved"]) == (False, None, 6)


@pytest.mark.parametrize("trusted", [True, False])
def test_the_gateway_checks_its_upstreams_certificate(project, namespaces, internet, trusted):
    script = "curl -s $ANTHROPIC_BASE_URL/hello; curl -s https://files.test/hello"
    policy = (
        'network.mode = "allow-list"\nrecord.models = true\n[[model]]\napi = "anthropic"\nurl = "https://files.test"'
    )
    run = [SUPERVISOR, "run", *project.policy(policy), "--", "sh", "-c", script]
    done = internet(*run, SSL_CERT_FILE=str(project.outside / "cert.pem") if trusted else None)
    assert (done.out == "hello\n", "its certificate" in done.out) == (trusted, not trusted), done
    assert "files.test:443 is not on the allow-list. Model calls reach it through the gateway" in done.err


def test_a_local_port_and_the_gateway_are_reached_from_every_kind_of_sandbox(project, with_mounts, model):
    wget = "busybox wget -qO- -Y off"
    policy = f'record.models = true\n[[model]]\napi = "anthropic"\nurl = "{model.url}"\nkey = "REAL"'
    with MockModel() as listed:
        script = f"""{wget} {listed.url}; {wget} {model.url} || echo shut
        {wget} --post-data '{{"model":"m","messages":[]}}' $ANTHROPIC_BASE_URL/v1/messages >/dev/null
        busybox wget -qO- http://other.test/ || echo refused"""
        flags = ["--allow-host", f"localhost:{listed.server_port}", *project.policy(policy)]
        done = project.run(script, *flags, env={"REAL": "sk-made-up"})
    assert (done.out, len(listed.seen)) == ("{}shut\nrefused\n", 1), done
    assert [seen.headers["x-api-key"] for seen in model.seen] == ["sk-made-up"]
    assert recorded_requests(done) == {
        ("127.0.0.1", listed.server_port, "loopback", True),
        ("127.0.0.1", model.server_port, "direct", False),
        ("other.test", 80, "http", False),
    }
    assert f"Allow it with --allow-host localhost:{model.server_port}\n" in done.err
    assert "--post-data" in done.argv_of(done.one("model.call")["command"])


def test_a_failed_lookup_is_explained_and_a_server_inside_the_sandbox_is_not_refused(project, namespaces, model):
    code = f"""import socket
own = socket.create_server(("127.0.0.1", {model.server_port}))
socket.create_connection(own.getsockname())
socket.socket(type=socket.SOCK_DGRAM).connect(("127.0.0.53", 53))
open(0).read()"""
    running = project.start(python(code), "--allow-host", "files.test", stdin=subprocess.PIPE)
    until(lambda: any(record.data("network.request") for record in project.records()))
    done = project.finish(running)
    assert recorded_requests(done) == {("127.0.0.53", 53, "direct", False)}
    assert "own network has no DNS" in done.err and "--allow-host NAME" in done.err


def test_a_list_that_cannot_be_enforced_stops_the_run_unless_waived(project, landlock_alone, model):
    flags, fetch = ["--allow-host", "files.test"], [*python(FETCH), "http://other.test/"]
    refused = project.run(fetch, *flags)
    assert (refused.code, refused.data("command.start"), 'waive = ["network"]' in refused.err) == (125, [], True)
    waived = project.run(fetch, *flags, *project.policy('sandbox.waive = ["network"]'))
    assert ("network" in waived.one("sandbox.start")["unguarded"], "403: supervisor" in waived.err) == (True, True)
    assert recorded_requests(waived) == {("other.test", 80, "http", False)}


def test_reruns_and_bisect_use_the_allow_list_of_the_run(project, namespaces, model):
    need_programs("curl")
    allowed, other = f"curl -sf {model.url}", "curl -sf http://other.test/"
    project.write("good", "")
    flags = ["--allow-host", model.url, "--contract", f"{allowed} && ! {other} && test -e good"]
    done = project.run(f"{allowed}; rm good", *flags)
    again = project.cli("replay", "--rerun", "--at", str(step_of(done, "curl")))
    # Five requests: the agent's, three runs of the check (one on the starting tree), and the rerun step.
    assert (done.outcome, again.code, len(model.seen)) == ("failed", 0, 5), again
    found = project.cli("bisect", "last", "--allow-host", "more.test")
    assert (found.code, "rm good" in found.out, "--allow-host other.test:80" in found.err) == (0, True, True), found
