"""A key is declared once, and its flag, its keyword and the repository's right to set it follow from that."""

import shutil
import sys

import pytest

import supervisor
from supervisor.policy.load import resolve_policy
from supervisor.policy.schema import find_marker, walk_keys
from supervisor.policy.types import RepoMaySet
from support.project import REPOSITORY

NEW_KEYS = """\
    colour: Annotated[Label | None, Flag("colour", "NAME", "Paint the run.", check="Paint the checks.")] = None
    tags: Annotated[Many[Label], RepoMaySet(always), Flag("add_tag", "TAG", "Tag the run.", hold=True)] = ()
    quiet: Annotated[bool, Flag("be_quiet", None, "Print less.")] = False
"""
RUN_FROM_PYTHON = """
import inspect, json, supervisor
result = supervisor.run(["true"], colour="blue", add_tag="one", be_quiet=True)
limits = json.loads((result.path / "journal.jsonl").read_text().splitlines()[0])["data"]["policy"]["limits"]
print(limits["colour"], limits["tags"], limits["quiet"], inspect.signature(supervisor.run).parameters["be_quiet"])
"""
# Adding to this list lets every cloned repository set the key. Be sure that no value of it widens the sandbox.
REPOSITORY_KEYS = {
    "": "world sandbox network hold limits record contract anchor lane callsites",
    "sandbox": "namespaces hooks hide require",
    "network": "mode",
    "hold": "resources holder purpose timeout",
    "limits": "timeout idle memory disk_free processes attempts cost tokens model_calls grace",
    "record": "ignore inputs keep budget reads models recorder",
    "contract": "protect scope artifacts check metric allow_edited allow_removed allow_already_failing ignore_exit "
    "fail_on",
    "contract.check": "name run timeout junit baseline allow_edited allow_removed allow_already_failing min_tests "
    "must_fail_before rulings",
    "contract.metric": "file key min max",
    "lane": "name budget trust emits role tool pattern",
    "callsites": "calls transparent wrappers senders routes ids prompts ignore",
}


@pytest.fixture
def python(project):
    """Run Python with a copy of the source in which only schema.py differs: `[limits]` has three more keys."""
    copy = project.outside / "source"
    for name in ("supervisor", "sandbox", "policies"):
        shutil.copytree(REPOSITORY / name, copy / name)
    schema = copy / "supervisor/policy/schema.py"
    before, grace, after = schema.read_text().partition("    grace: ")
    schema.write_text(before + NEW_KEYS + grace + after)
    return lambda *arguments: project.execute(sys.executable, *arguments, env={"PYTHONPATH": str(copy)})


def test_new_key_has_its_flag_in_the_commands_that_it_names(python):
    run, check, hold = (python("-m", "supervisor", name, "--help").out for name in ("run", "check", "hold"))
    assert "Paint the run." in run and "Paint the checks." in check and "--colour" not in hold
    assert "--add-tag TAG" in run and "--add-tag TAG" in hold and "--add-tag" not in check
    assert "this many free GPUs" in run and "this many free GPUs" in hold
    flags = ["--colour", "red", "--add-tag", "one", "--add-tag", "two", "--be-quiet"]
    policy = python("-m", "supervisor", "run", "--dry-run", *flags, "true").out
    from_flags = [line.partition("#")[0].strip() for line in policy.splitlines() if line.endswith("# flags")]
    assert from_flags == ['colour = "red"', '"one",', '"two",', "quiet = true"]
    assert "--colour: it is empty" in python("-m", "supervisor", "run", "--colour", " ", "true").err


def test_new_key_is_a_keyword_in_python(python):
    done = python("-c", RUN_FROM_PYTHON)
    assert done.out == "blue ['one'] True be_quiet: bool = False\n", done


def test_unknown_keyword_is_a_type_error():
    with pytest.raises(TypeError, match=r"run\(\) got an unexpected keyword argument 'timout'"):
        supervisor.run(["true"], timout="1h")


def test_repository_may_set_a_new_key_only_if_it_is_declared_so(project, python):
    project.write("supervisor.toml", '[limits]\ncolour = "red"\ntags = ["one"]')
    done = python("-m", "supervisor", "run", "--dry-run", "true")
    assert "ignoring limits.colour. " in done.err
    assert '"one",' in done.out and "colour" not in done.out


def test_repository_may_set_exactly_the_listed_keys():
    listed = {f"{table}.{name}".lstrip(".") for table, names in REPOSITORY_KEYS.items() for name in names.split()}
    assert {key for key, field in walk_keys() if find_marker(field, RepoMaySet)} == listed


def test_repository_may_hold_names_but_not_devices(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.home))
    project.write("supervisor.toml", 'hold.resources = ["database", "/dev/ttyUSB0", "GPU-1234"]\nhold.gpus = 0')
    resolved = resolve_policy(project.root, "agent", [], {})
    assert resolved.policy.hold.resources == ("database",)
    assert "ignoring the devices in hold.resources. " in resolved.notices[0]


def test_ignored_image_is_reported_even_if_it_is_named_like_the_default_backend(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.home))
    project.write("supervisor.toml", '[sandbox]\nimage = "workspace"\nbackend = "workspace"')
    assert "ignoring sandbox.image. " in resolve_policy(project.root, "agent", [], {}).notices[0]
