"""`supervisor replay --rerun`."""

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
def recorded(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("rerun"))
    project.write("a", "a")
    project.write("data/in", "input")
    flags = ["--env", "LUCK=1", "--env", "API_TOKEN=a-long-secret", "--allow-write", project.outside]
    project.done = project.run(
        AGENT.replace("../outside", str(project.outside)), *flags, *project.policy('record.inputs = "data/"')
    )
    project.end = independent.scan(project.root)
    return project


def rerun(recorded, *words, flags=(), run="last"):
    done = call(recorded, "replay", run, "--at", step_of(recorded.done, *words), "--rerun", "--json", *flags)
    assert independent.scan(recorded.root) == recorded.end
    return done


def test_command_runs_on_its_own_tree_in_its_folder_with_inputs_mounted(recorded):
    for words, path in ((["cp", "../data/in"], "sub/copy"), (["cp", f"{recorded.root}/sub/copy"], "sub/absolute")):
        done = rerun(recorded, *words)
        assert (done.code, done.json["same"], done.json["agreeing"], done.json["absent"]) == (0, True, [path], []), done
    by_change = call(recorded, "replay", "--at", recorded.done.changes("sub/absolute")[0]["seq"], "--rerun")
    assert by_change.out.startswith(f"SAME  step {step_of(recorded.done, 'cp')}")


def test_other_content_or_status_is_a_difference(recorded):
    done = rerun(recorded, "sh", "-c", "head -c 9 /dev/urandom > random")
    assert (done.code, done.json["status"]["same"], done.json["differing"][0]["path"]) == (1, True, "random")
    words = ["sh", "-c", 'test -n "$LUCK" && rm a']
    done = rerun(recorded, *words)
    assert (done.code, done.json["status"]["now"]["code"]) == (1, 1)
    assert done.json["differing"] == [{"path": "a", "how": "removed in the original run, unchanged now"}]
    assert rerun(recorded, *words, flags=["--env", "LUCK=1"]).code == 0


def test_recorded_grants_apply_only_if_the_user_gives_them_again(recorded):
    (recorded.outside / "reached").unlink()
    assert rerun(recorded, "touch").code == 1 and not (recorded.outside / "reached").exists()
    granted = recorded.policy(f"sandbox.write = {json.dumps([str(recorded.outside)])}")
    assert rerun(recorded, "touch", flags=granted).code == 0 and (recorded.outside / "reached").exists()


def test_masked_argument_must_be_given_again(recorded):
    words = ["sh", "-c", "echo $0 > told"]
    refused = rerun(recorded, *words)
    assert (refused.code, "--env API_TOKEN" in refused.err) == (125, True)
    assert rerun(recorded, *words, flags=["--env", "API_TOKEN=a-long-secret"]).code == 0


def test_output_stays_text(recorded):
    assert rerun(recorded, "cat").err == "| x\n"


def test_foreign_journal_cannot_widen_the_sandbox_or_mount_files(recorded, tmp_path):
    secret = recorded.write(recorded.home / ".ssh/id", "secret")
    script = f"cat {secret}; echo $MINE; cat data/in; touch {recorded.outside}/planted"
    assert recorded.execute("sh", "-c", script, env={"MINE": "mine"}).out == "secretmine\ninput"
    (recorded.outside / "planted").unlink()

    def widen(entries):
        sandbox = {
            "write": [str(recorded.outside), str(recorded.home)],
            "env": ["MINE"],
            "hide": [],
            "waive": ["landlock"],
        }
        entries[0]["data"]["policy"]["sandbox"] |= sandbox
        entries[step_of(recorded.done, "cat")]["data"]["argv"] = ["sh", "-c", script]

    forging.rewrite(copy := shutil.copytree(recorded.done.path, tmp_path / "copy"), widen)
    done = call(recorded, "replay", copy, "--at", step_of(recorded.done, "cat"), "--rerun", env={"MINE": "mine"})
    assert (done.code, "not signed with your key" in done.err, (recorded.outside / "planted").exists()) == (
        1,
        True,
        False,
    )
    assert not {"| secret", "| mine", "| input"} & set(done.err.splitlines()) and "data/in" in done.out


def test_foreign_command_has_no_network_unless_the_user_allows_it(project):
    with socket.create_server(("127.0.0.1", 0)) as server:
        done = project.run(python(f"import socket; socket.create_connection({server.getsockname()})"))
        copy, at = shutil.copytree(done.path, project.base / "copy"), done.one("command.start")["seq"]
        assert (done.code, call(project, "replay", "--at", at, "--rerun").code) == (0, 0)
        assert call(project, "replay", copy, "--at", at, "--rerun", "--json").json["status"]["now"]["code"] == 1
        assert call(project, "replay", copy, "--at", at, "--rerun", *project.policy('network.mode = "open"')).code == 0
