"""The timeline that `supervisor replay` prints."""

import json
import os
import re
import subprocess
import sys

import pytest

from support.inprocess import call, step_of
from support.project import SUPERVISOR, Project, until

AGENT = """
uname; ls; grep nothing a
mkdir sub; cd sub; cp ../a b; cd ..
sh -c 'echo it broke here; sleep .2; exit 3'
sed -i s/1/2/ a
"""


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("timeline"))
    project.write("a", "1\n")
    project.done = project.run(AGENT, "--contract", "echo not good enough; false")
    return project


def line_with(done, words):
    (line,) = [line for line in done.out.splitlines() if words in line and "uname; ls" not in line]
    return line


def test_commands_are_a_tree_with_their_folder_status_changes_and_output(recorded):
    shown = call(recorded, "replay")
    copy, change, failure = (line_with(shown, words) for words in ("$ cp", "+ sub/b", "$ sh -c 'echo it"))
    assert copy.split()[0] == str(step_of(recorded.done, "cp")) and "[in sub, exit 0, " in copy
    assert next(line for line in shown.out.splitlines() if "$" in line).index("$") < copy.index("$") < change.index("+")
    assert " ! " in failure and "exit 3" in failure and " ! " not in copy
    assert "| it broke here" in shown.out and "| not good enough" in shown.out


def test_installed_python_command_is_shown_as_it_was_typed(project):
    project.write("bin/tool", f"#!{sys.executable} -E\n", 0o755)
    project.run('PATH="$PWD/bin:$PATH"; tool -q; true')
    assert "$ tool -q  [exit 0" in call(project, "replay").out


def test_housekeeping_and_temporary_files_are_folded_until_asked_for(recorded):
    folded, unfolded = call(recorded, "replay").out, call(recorded, "replay", "--all").out
    assert "minor command" in folded and "minor command" not in unfolded
    for line in ("$ uname", "$ grep nothing a", "+ sed"):
        assert line not in folded and line in unfolded
    assert "showed 9 of 9 commands" in unfolded


def test_filters_keep_only_matching_steps(recorded):
    def kept(*flags):
        steps = call(recorded, "replay", "--json", *flags).json["steps"]
        return [step["text"].split()[0] for step in steps if step["kind"] in ("command", "change")]

    assert kept("--failures") == ["sh", "sh"]
    assert kept("--path", "./sub/") == ["sh", "cp", "sub/b"]
    assert kept("--from", step_of(recorded.done, "mkdir"), "--at", step_of(recorded.done, "cp")) == [
        "sh",
        "mkdir",
        "cp",
    ]


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        (["replay", "--at", "9999"], "from 0 to"),
        (["replay", "--at", "-1"], "from 0 to"),
        (["replay", "--from", "9", "--at", "3"], "Swap"),
        (["replay", "--rerun"], "--at SEQ"),
        (["replay", "--at", "0", "--rerun"], "no command"),
        (["replay", "--to", "x", "--rerun"], "cannot be combined"),
        (["replay", "--to", "a"], "it is a file"),
        (["replay", "--path", "../x"], "--path"),
        (["replay", "a"], "not a run or an export"),
        (["verify", "a"], "not a receipt"),
        (["diff", "--from", "x"], "--from"),
        (["restore", "last", "sub/bb"], 'did you mean "sub/b"'),
        (["restore", "last", "../home"], "not in the run's workspace"),
        (["bisect", "--check", "x"], "check-1"),
        (["prune"], "--older-than"),
        (["prune", "--max-size", "big"], "not a size"),
        (["receipt", "-o", "no/such/folder"], "cannot write"),
        (["receipt", "-o", "../state/key.pem"], "overwrite"),
        (["receipt", "-o", "r", "--reveal", "contract.declar"], 'did you mean "contract.declare"'),
        (["receipt", "-o", "r", "--keep-secret"], "verify-proof"),
        (["export", "-o", "r", "--format", "sigstor"], 'did you mean "sigstore"'),
        (["anchor"], "no time stamp authority"),
        (["anchor", "--url", "file:///etc/passwd"], "http or https"),
        (["verify", "--anchored-within", "1h"], "--tsa-root"),
        (["verify", "--contract", "a"], "not valid TOML"),
    ],
)
def test_mistake_exits_125_and_names_the_fix(recorded, arguments, said):
    done = call(recorded, *arguments)
    assert (done.code, done.out, len(done.err.replace("\nhint: ", " ").splitlines())) == (125, "", 1), done
    assert said in done.err
    assert sorted(path.name for path in recorded.root.iterdir()) == ["a", "sub"]


@pytest.mark.parametrize("ending", ["exit", "killed"])
def test_live_run_is_followed_to_its_end(project, ending):
    agent = project.start("echo up > up; read go; touch late", stdin=subprocess.PIPE)
    project.wait_for("up")
    until(lambda: "+ up" in call(project, "replay").out)
    assert "[running]" in call(project, "replay").out
    follower = project.spawn(SUPERVISOR, "replay", "--follow", "--json")
    assert json.loads(follower.stdout.readline())["seq"] == 0
    agent.kill() if ending == "killed" else agent.stdin.close()
    said = [json.loads(line)["text"] for line in follower.stdout]
    assert follower.wait() == 0
    assert (said[-1], "late" in said) == (
        ("outcome: unchecked", True) if ending == "exit" else ("outcome: interrupted", False)
    )


PRINTERS = """for round in 1 2 3 4 5; do
    sed -i s/1/2/ a; grep -c 2 a; ls /missing; echo done; (echo sub; /bin/echo own); printf part; cat /missing
done
sh -c 'until [ -e go ]; do echo beat >> beats.log; sleep .01; done' > server.log 2>&1 &
sleep .2 & sleep .05; echo beside; touch go; wait"""


@pytest.mark.parametrize("streams", ["two pipes", "one pipe", "terminal"])
def test_output_stands_under_the_command_that_printed_it(project, streams):
    project.write("a", "1\n")
    master, slave = os.openpty()
    with open(master), open(slave):
        options = {"two pipes": {}, "one pipe": {"stderr": subprocess.STDOUT}}
        project.run(PRINTERS, **options.get(streams, {"stdout": slave, "stderr": slave}))
    printed, commands = set(), {}
    for step in call(project, "replay", "--json").json["steps"]:
        if step["kind"] == "command":
            commands[step["depth"]] = step["text"].split()[0]
        elif step["kind"] == "output":
            printed |= {(commands[step["depth"] - 1], line.split(":")[0]) for line in step["text"].splitlines()}
    by_shell = {("sh", line) for line in ("done", "sub", "part", "beside")}
    assert printed == {("grep", "1"), ("ls", "ls"), ("/bin/echo", "own"), ("cat", "cat"), *by_shell}


def test_repeated_writes_to_a_log_are_one_row_but_edits_between_commands_are_not(project):
    project.run("for i in 1 2 3 4; do echo $i >> train.log; echo $i >> code.py; sleep 0; done")
    rows = [line.split(None, 2)[2] for line in call(project, "replay").out.splitlines() if re.search(" [+~] ", line)]
    assert sorted(rows) == ["+ code.py", "+ train.log (4 writes)", *["~ code.py"] * 3]
    assert call(project, "replay", "--all").out.count("~ train.log") == 3
