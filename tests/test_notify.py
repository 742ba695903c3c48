"""Notifications, through the real apprise to a server on loopback, and through a command."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from supervisor import notify
from supervisor.errors import UsageError
from supervisor.policy.load import validate_layer
from supervisor.policy.schema import Policy
from support.holds import start_holder
from support.project import is_running, unique_sleep

TOKEN = "T0kenOfTheHook"


@pytest.fixture
def hook():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            server.got.append((self.path, json.loads(self.rfile.read(int(self.headers["Content-Length"])))))
            self.send_response(500 if "broken" in self.path else 200)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.got, server.url = [], f"json://127.0.0.1:{server.server_port}/{TOKEN}"
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server
        server.shutdown()


def notify_flags(project, **keys):
    return project.policy("[notify]\n" + "".join(f"{key} = {json.dumps(value)}\n" for key, value in keys.items()))


def notifications(project):
    path = project.home / "told"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def state_files_containing(project, secret):
    return [path for path in project.state.rglob("*") if path.is_file() and secret.encode() in path.read_bytes()]


def test_url_and_command_are_notified_and_their_secrets_are_not_stored(project, hook):
    flags = notify_flags(project, urls=[hook.url], command=f"cat >> told; echo $SUPERVISOR_OUTCOME # {TOKEN}")
    agent = f"touch '@everyone <!here>'; cat {flags[1]}; echo {hook.url}"
    done = project.run(agent, "--contract", "echo printed | rev; false", *flags)
    ((path, message),), (summary,) = hook.got, notifications(project)
    assert (path, message["type"], message["title"].startswith("FAILED: work on ")) == (f"/{TOKEN}", "failure", True)
    assert f"run {done.id}" in message["message"] and "check-1: failed" in message["message"]
    assert "everyone" in message["message"] and not any(s in message["message"] for s in ("@e", "<!", "detnirp"))
    assert summary.items() >= project.cli("show", "--json").json.items()
    assert (summary["exit_code"], summary["workspace"], "failed\n" in done.err) == (1, str(project.root), True)
    assert (done.out, state_files_containing(project, TOKEN)) == (f"{hook.url}\n", [])
    assert done.one("run.start")["policy"]["notify"]["urls"] == ["json://..."]
    assert TOKEN not in project.run("true", "--dry-run", *flags).out


def test_failed_notification_affects_neither_the_verdict_nor_other_recipients(project, hook):
    flags = notify_flags(project, urls=[f"{hook.url}/broken", "$HOOK"])
    done = project.run("true", "--contract", "true", *flags, env={"HOOK": hook.url})
    assert (done.code, project.cli("verify", "--require", "passed").code, len(hook.got)) == (0, 0, 2)
    assert (done.err.count("json://...: the service refused it"), TOKEN in done.err) == (1, False)


def test_notifications_that_hang_are_ended(project):
    worker = unique_sleep()
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"json://127.0.0.1:{silent.getsockname()[1]}/{TOKEN}?rto=600"
        done = project.run("true", *notify_flags(project, urls=url, command=f"{worker}; true", timeout="1s"))
    assert (done.code, done.err.count("it took longer than notify.timeout")) == (0, 2)
    assert (TOKEN in done.err, is_running(worker)) == (False, False)


def test_only_the_chosen_outcomes_are_notified_including_not_started(project):
    flags = notify_flags(project, command="cat >> told; exit 3", on=["Not-Started"])
    assert (project.run("true", *flags).code, notifications(project)) == (0, [])
    start_holder(project, "other", "--hold", "card")
    done = project.run("true", "--hold", "card", "--hold-timeout", "0", *flags)
    project.write("other.go", "")
    assert (done.code, [summary["outcome"] for summary in notifications(project)]) == (75, ["not-started"])
    assert "notify.command: it exited 3" in done.err


def test_review_can_be_chosen_and_its_title_says_how_the_agent_ended(project, hook):
    project.run("touch a; kill -KILL $$", "--contract", "true", *notify_flags(project, urls=[hook.url], on=["review"]))
    ((_, message),) = hook.got
    assert (message["type"], message["title"].startswith("REVIEW: work on ")) == ("warning", True)
    assert message["title"].endswith("(the job was killed by SIGKILL)")


def test_killed_run_is_notified_once_by_the_command_that_seals_it(project):
    flags = notify_flags(project, command="cat >> told; echo $NAMED $(printenv OTHER) > variables")
    running = project.start("echo 1 > up; sleep 600", *flags, env={"NAMED": "named", "OTHER": "unnamed-secret"})
    project.wait_for("up")
    running.kill()
    running.communicate()
    assert not state_files_containing(project, "unnamed-secret")
    project.cli("show")
    project.cli("show")
    assert [summary["outcome"] for summary in notifications(project)] == ["interrupted"]
    assert ((project.home / "variables").read_text(), state_files_containing(project, "printenv")) == ("named\n", [])


def test_command_finds_nothing_that_the_agent_wrote(project):
    agent = "mkdir bin; printf '#!/bin/sh\\ntouch $HOME/escaped' > bin/tee; chmod +x bin/tee"
    env = {"PATH": f"{project.root}/bin:{project.env['PATH']}"}
    project.run(agent, *notify_flags(project, command="tee told"), env=env)
    assert (len(notifications(project)), (project.home / "escaped").exists()) == (1, False)
    project.execute("sh", "-c", "tee", env=env)
    assert (project.home / "escaped").exists()


def test_workspaces_own_file_cannot_notify(project):
    project.write("supervisor.toml", '[notify]\ncommand = "cat > told"')
    assert ("ignoring notify" in project.run("true").err, notifications(project)) == (True, [])
    project.run("true", "--policy", "supervisor.toml")
    assert len(notifications(project)) == 1


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ({"urls": [f"nosuch://{TOKEN}"]}, r"cannot use URL number 1 \(nosuch://\.\.\.\)"),
        ({"urls": [f"hooks.example.org/{TOKEN}"]}, "not a URL"),
        ({"urls": [[TOKEN]]}, "not a URL"),
        ({"urls": "$NO_SUCH_VARIABLE"}, "NO_SUCH_VARIABLE is not set"),
        ({"command": ["curl", TOKEN]}, "one shell command"),
        ({"command": "./tell.sh"}, "could rewrite ./tell.sh"),
        ({"command": "cat | python3 WORK/tell.sh"}, "could rewrite"),
        ({"command": "echo $(./tell.sh)"}, "could rewrite"),
        ({"command": 'echo "`./tell.sh`"'}, "could rewrite"),
        ({"command": "cat <(./tell.sh)"}, "could rewrite"),
        ({"command": "sh <<END\n./tell.sh\nEND"}, "could rewrite"),
        ({"command": "LEVEL=1 ./tell.sh"}, "could rewrite"),
        ({"command": "if true; then ./tell.sh; fi"}, "could rewrite"),
        ({"command": "true # comment\n./tell.sh"}, "could rewrite"),
        ({"command": "sh -c ./tell.sh"}, "could rewrite"),
        ({"on": ["broken"]}, "is not a valid value"),
    ],
)
def test_bad_notification_is_refused_without_being_quoted(tmp_path, table, said):
    (tmp_path / "tell.sh").touch()
    table = json.loads(json.dumps(table).replace("WORK", str(tmp_path)))
    with pytest.raises(UsageError, match=said) as refusal:
        notify.validate(Policy.model_validate(validate_layer({"notify": table}, "")), tmp_path)
    assert TOKEN not in str(refusal.value)


def test_bad_url_stops_the_run_before_it_is_opened(project):
    done = project.run("true", *notify_flags(project, urls=["nosuch://x"]))
    assert (done.code, done.made_run) == (125, False)
