"""`supervisor bisect`."""

import random
import sys
import venv

import pytest

from supervisor.rerun.bisect import last_good
from support import independent
from support.inprocess import call, step_of

GREEN = ["--contract", "grep -q good state"]


def test_search_finds_the_last_break_however_good_and_bad_alternate():
    rng = random.Random(1)
    for _ in range(400):
        count, chance = rng.choice([1, 2, 9, 64, 65, 300]), rng.choice([0, 0.005, 0.1, 0.9])
        row = [rng.random() < chance for _ in range(count - 1)] + [False]
        truth = max((index for index, good in enumerate(row) if good), default=None)
        assert last_good(count, row.__getitem__, every=True) == truth
        found = last_good(count, row.__getitem__)
        assert found == truth if count <= 64 or truth is None else row[found] and not row[found + 1]


def test_long_sequence_takes_few_trials():
    tried = []
    assert last_good(10_000, lambda index: tried.append(index) or 3000 <= index <= 4321) == 4321
    assert len(tried) < 40


def test_run_that_starts_red_turns_green_and_breaks_twice(project):
    project.write("state", "bad\n")
    turns = ["good", "bad1", "good2", "bad2", "bad3"]
    done = project.run("; ".join(f"sh -c 'echo {word} > state'; touch {word}" for word in turns), *GREEN)
    before = {path: path.stat().st_ctime_ns for path in [project.root, *project.root.iterdir()]}
    found = call(project, "bisect", "--json").json
    culprit = step_of(done, "sh", "-c", "echo bad2 > state")
    (change,) = [change for change in done.changes("state") if change["command"] == culprit]
    assert (found["result"], found["first_bad"], found["command"]) == ("broke", change["seq"], culprit)
    assert "-good2\n+bad2\n" in found["diff"]
    assert {path: path.stat().st_ctime_ns for path in [project.root, *project.root.iterdir()]} == before

    shown = call(project, "bisect", "--contract", f"! test -e {project.root}/bad1 && touch {project.root}/litter")
    assert "touch bad1" in shown.out and not (project.root / "litter").exists()
    assert call(project, "bisect", "--contract", "test -e never", "--json").json["result"] == "never-passed"
    assert call(project, "bisect", "--contract", "true", "--json").json["first_bad"] is None


def test_break_within_one_commands_many_writes_is_pinned_to_its_change(project):
    project.write("state", "good")
    script = "for n in range(90): open('state' if n == 40 else f'f{n}', 'w').write('bad')"
    done = project.run([sys.executable, "-c", script], *GREEN)
    assert call(project, "bisect", "--json").json["first_bad"] == done.changes("state")[-1]["seq"]


def test_check_with_another_result_on_a_copy_is_refused(project):
    project.write("node_modules/tool", "lent")
    project.write("cache/flag", "not lent")
    checks = ["--contract", "test -e node_modules/tool", "--contract", "! test -e cache/flag"]
    project.run("touch a", *checks, *project.policy('record.ignore = "cache/"'))
    done = call(project, "bisect")
    assert (done.code, 'check-2 was "failed"' in done.err) == (3, True), done
    assert call(project, "bisect", "--check", "check-1").out.startswith("NOT BROKEN")


FINDER = """
import sys, importlib.util
MAPPING = {'app': '%s'}
class Finder:
    def find_spec(name, *_):
        return importlib.util.spec_from_file_location(name, MAPPING[name] + '/__init__.py') if name in MAPPING else None
sys.meta_path.append(Finder)
"""


@pytest.mark.parametrize("kind", ["pth", "finder", "code"])
def test_editable_install_tests_the_old_tree(project, kind, on_the_host):
    project.write("src/app/__init__.py", "good = True\n")
    environment = project.outside / "env" if kind == "finder" else project.root / ".venv"
    venv.create(environment, symlinks=True)
    (site,) = environment.glob("lib/python3*/site-packages")
    source = project.root / "src"
    hooks = {"pth": source, "finder": "import __editable___app_finder"}
    (site / "app.pth").write_text(f"{hooks.get(kind, f'import sys; sys.path.append({str(source)!r})')}\n")
    if kind == "finder":
        (site / "__editable___app_finder.py").write_text(FINDER % (source / "app"))
    check = f"{environment}/bin/python -c 'import app; assert app.good'"
    done = project.run("touch a; sed -i s/True/False/ src/app/__init__.py; touch b", "--contract", check)
    assert done.outcome == "failed"

    end, found = independent.scan(project.root / "src"), call(project, "bisect", "--json")
    assert independent.scan(project.root / "src") == end
    assert found.json["command"] == step_of(done, "sed"), found


def test_rerun_bisect_and_restore_work_in_each_kind_of_sandbox(project, everywhere):
    project.write("state", "good\n")
    done = project.run("touch a; sh -c 'echo bad > state'; touch b", *GREEN)
    culprit = step_of(done, "sh", "-c", "echo bad > state")
    assert call(project, "bisect", "--json").json["command"] == culprit
    assert call(project, "replay", "--at", culprit, "--rerun", "--json").json["agreeing"] == ["state"]
    assert (call(project, "restore").code, list(independent.scan(project.root))) == (0, [b"state"])


def test_counted_check_is_bisected_with_its_held_out_tests(project):
    project.write("app.py", "value = 1\n")
    project.write(project.outside / "test_held.py", "import app\ndef test_it(): assert app.value == 1\n")
    check = '[[contract.check]]\nrun = "python -m pytest -q"\nholdout = { from = "../outside", to = "held" }'
    done = project.run("sh -c 'echo value = 2 > app.py'; cat ../outside/test_held.py", *project.policy(check))
    found = call(project, "bisect", "--json")
    assert found.json["first_bad"] == done.changes("app.py")[-1]["seq"], found
