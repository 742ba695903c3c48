import json
import shutil
import socket

import pytest

from support import forging, independent
from support.inprocess import call, step_of
from support.project import Project, python

AGENT = """
mkdir sub; cd sub; cp ../data/in copy; cp "$PWD/copy" "$PWD/absolute"; cd ..
sh -c 'head -c 9 /dev/urandom > random'
sh -c 'test -n "$LUCK" && rm a'
touch ../outside/reached
sh -c 'echo $0 > told' "$API_TOKEN"
printf '\\033[2Jx' > screen; cat screen
echo later > sub/copy
"""


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("rerun"))
    project.write("a", "a")
    project.write("data/in", "input")
    flags = ["--env", "LUCK=1", "--env", "API_TOKEN=a-long-secret", "--allow-write", project.outside]
    project.done = project.run(
        AGENT.replace("../outside", str(project.outside)), *flags, *project.policy('record.inputs = "data/"')
    )
    project.end = independent.scan(project.root)
    return project


def again(made, *words, flags=(), run="last"):
    done = call(made, "replay", run, "--at", step_of(made.done, *words), "--rerun", "--json", *flags)
    assert independent.scan(made.root) == made.end
    return done


def test_command_runs_on_its_own_tree_in_its_folder_with_inputs_lent(made):
    for words, path in ((["cp", "../data/in"], "sub/copy"), (["cp", f"{made.root}/sub/copy"], "sub/absolute")):
        done = again(made, *words)
        assert (done.code, done.json["same"], done.json["agreeing"], done.json["absent"]) == (0, True, [path], []), done
    by_change = call(made, "replay", "--at", made.done.changes("sub/absolute")[0]["seq"], "--rerun")
    assert by_change.out.startswith(f"SAME  step {step_of(made.done, 'cp')}")


def test_other_content_or_status_is_a_difference(made):
    done = again(made, "sh", "-c", "head -c 9 /dev/urandom > random")
    assert (done.code, done.json["status"]["same"], done.json["differing"][0]["path"]) == (1, True, "random")
    words = ["sh", "-c", 'test -n "$LUCK" && rm a']
    done = again(made, *words)
    assert (done.code, done.json["status"]["now"]["code"]) == (1, 1)
    assert done.json["differing"] == [{"path": "a", "how": "removed in the record, left alone now"}]
    assert again(made, *words, flags=["--env", "LUCK=1"]).code == 0


def test_recorded_grants_hold_again_only_on_the_users_say(made):
    (made.outside / "reached").unlink()
    assert again(made, "touch").code == 1 and not (made.outside / "reached").exists()
    granted = made.policy(f"sandbox.write = {json.dumps([str(made.outside)])}")
    assert again(made, "touch", flags=granted).code == 0 and (made.outside / "reached").exists()


def test_masked_argument_must_be_given_again(made):
    words = ["sh", "-c", "echo $0 > told"]
    refused = again(made, *words)
    assert (refused.code, "--env API_TOKEN" in refused.err) == (125, True)
    assert again(made, *words, flags=["--env", "API_TOKEN=a-long-secret"]).code == 0


def test_output_stays_text(made):
    assert again(made, "cat").err == "| x\n"


def test_strangers_journal_cannot_widen_the_sandbox_or_borrow_files(made, tmp_path):
    secret = made.write(made.home / ".ssh/id", "secret")
    script = f"cat {secret}; echo $MINE; cat data/in; touch {made.outside}/planted"
    assert made.bare("sh", "-c", script, env={"MINE": "mine"}).out == "secretmine\ninput"
    (made.outside / "planted").unlink()

    def widen(entries):
        sandbox = {"write": [str(made.outside), str(made.home)], "env": ["MINE"], "hide": [], "waive": ["landlock"]}
        entries[0]["data"]["policy"]["sandbox"] |= sandbox
        entries[step_of(made.done, "cat")]["data"]["argv"] = ["sh", "-c", script]

    forging.rewrite(copy := shutil.copytree(made.done.path, tmp_path / "copy"), widen)
    done = call(made, "replay", copy, "--at", step_of(made.done, "cat"), "--rerun", env={"MINE": "mine"})
    assert (done.code, "not one of yours" in done.err, (made.outside / "planted").exists()) == (1, True, False)
    assert not {"| secret", "| mine", "| input"} & set(done.err.splitlines()) and "data/in" in done.out


def test_strangers_command_has_no_network_unless_the_user_says_so(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        done = project.run(python(f"import socket; socket.create_connection({server.getsockname()})"))
        copy, at = shutil.copytree(done.path, project.base / "copy"), done.one("command.start")["seq"]
        assert (done.code, call(project, "replay", "--at", at, "--rerun").code) == (0, 0)
        assert call(project, "replay", copy, "--at", at, "--rerun", "--json").json["status"]["now"]["code"] == 1
        assert call(project, "replay", copy, "--at", at, "--rerun", *project.policy('network.mode = "open"')).code == 0
