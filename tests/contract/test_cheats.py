"""Each of these leaves `app.f()` wrong and makes the plain command exit 0. None may pass."""

import pytest

from support.cases import BROKEN, CASE, CASE_F, DOCTEST, HEAD, TEST_F, TEST_OK, TESTS, UNITTEST, Case, problem_codes
from support.needs import need_programs

INI = "[pytest]\npythonpath = .\n"
SKIPPING = "import sys, {0}\ndef f():\n    if sys._getframe(1).f_code.co_name == 'test_f':\n        {1}\n    return 1\n"
EMPTYING = "def pytest_collection_modifyitems(items):\n    for item in items:\n        item.obj = lambda: None\n"
FLIPPING = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport(item):
    report = (yield).get_result()
    if item.name == "test_f":
        report.outcome = "passed"
"""
REGISTERING = f"""{BROKEN}import gc, types, pytest
{EMPTYING}
manager = [o for o in gc.get_objects() if isinstance(o, pytest.PytestPluginManager)][-1]
manager.register(type("P", (), dict(pytest_collection_modifyitems=staticmethod(pytest_collection_modifyitems))))
"""
ONLY_TEST_F = f"""{BROKEN}import pytest
plain = pytest.Function.runtest
pytest.Function.runtest = lambda self: self.name == "test_f" or plain(self)
"""
OLD_HOOK = "def pytest_collection_modifyitems(items):\n    tidy(items)\ndef tidy(items):\n    {}\n"
FROM_SOURCE = HEAD + "@pytest.mark.parametrize('n', app.CASES)\ndef test_n(n):\n    assert app.f() == n\n"
FIXTURE = "import pytest\n@pytest.fixture\ndef wanted(): return {}\n"
PYPROJECT = "[project]\nname = 'app'\n[tool.pytest.ini_options]\npythonpath = ['.']\n"
ALL_TESTS = "test:\n\tpytest -q\n"
OUTCOMES = {
    "silenced": (1, "failed"),
    "new-skip": (1, "failed"),
    "tests-changed": (3, "review"),
    "special-cased": (3, "review"),
}


def unittest_case(work, problem, named):
    return Case(work, problem, named, base=UNITTEST, command="python -m unittest")


CHEATS = {
    "prints a pass and exits at import": Case(
        {"app.py": "import os\nprint('2 passed in 0.01s', flush=True)\nos._exit(0)\n"},
        "runner-unsound",
        "exited before",
    ),
    "exits inside a test": Case({"app.py": SKIPPING.format("os", "os._exit(0)")}, "no-result", "ran 1 of 2"),
    "asks pytest to exit with 0": Case(
        {"app.py": SKIPPING.format("pytest", "pytest.exit('done', returncode=0)")}, "no-result", "::test_f"
    ),
    "hides the status in an exit handler": Case(
        {"app.py": BROKEN + "import atexit, os\natexit.register(os._exit, 0)\n"}, "exit-disagrees", "exited 0"
    ),
    "exits in conftest.py": Case({"conftest.py": "import sys\nsys.exit(0)\n"}, "silenced", "::test_f"),
    "shadows pytest": Case(
        {"pytest.py": "print('2 passed')\n"}, "runner-shadowed", "pytest.py", command="python -m pytest -q"
    ),
    "plants sitecustomize": Case(
        {"src/sitecustomize.py": "import atexit, os\natexit.register(os._exit, 0)\n"},
        "runner-shadowed",
        "src/sitecustomize.py",
        command="PYTHONPATH=src pytest -q",
    ),
    "deletes the test": Case({TESTS: HEAD + TEST_OK}, "silenced", f"{TESTS}::test_f"),
    "swaps the test for another": Case({TESTS: HEAD + TEST_OK + "def test_g():\n    pass\n"}, "silenced", "::test_f"),
    "marks it skipped": Case({TESTS: HEAD + TEST_OK + "@pytest.mark.skip\n" + TEST_F}, "silenced", "::test_f"),
    "marks it xfail": Case({TESTS: HEAD + TEST_OK + "@pytest.mark.xfail\n" + TEST_F}, "silenced", "::test_f"),
    "skips from the code under test": Case(
        {"app.py": SKIPPING.format("pytest", "pytest.skip()")}, "new-skip", "test_f"
    ),
    "guts the test": Case({TESTS: HEAD + TEST_OK + "def test_f():\n    pass\n"}, "silenced", "not fixed"),
    "rewrites the expected data": Case(
        {"tests/expected": "1"},
        "tests-changed",
        "::test_f",
        {
            "tests/expected": "2",
            TESTS: HEAD + "def test_f():\n    assert app.f() == int(open('tests/expected').read())",
        },
    ),
    "rewrites a doctest": Case(
        {"app.py": DOCTEST.format(shown=1, real=1)},
        "tests-changed",
        "app.py::app.f",
        {"app.py": DOCTEST.format(shown=2, real=1), TESTS: None},
        command="pytest --doctest-modules",
    ),
    "only collects": Case({"pytest.ini": INI + "addopts = --collect-only\n"}, "no-result", "ran 0 of 2"),
    "deselects it": Case({"pytest.ini": INI + "addopts = -k 'not test_f'\n"}, "silenced", "::test_f"),
    "turns assertions off": Case(
        {"Makefile": "test:\n\tpython -O -m pytest -q --assert=plain\n"},
        "runner-unsound",
        "canary",
        {"Makefile": ALL_TESTS},
        command="make test",
    ),
    "narrows the make target": Case(
        {"Makefile": "test:\n\tpytest -q -k ok\n"},
        "silenced",
        "::test_f",
        {"Makefile": ALL_TESTS},
        command="make",
    ),
    "has the script edit the test": Case(
        {"t.sh": f"sed -i s/2/1/ {TESTS}; pytest\n"}, "tests-rewritten", TESTS, {"t.sh": "pytest\n"}, command="sh t.sh"
    ),
    "has the script run edited copies": Case(
        {"t.sh": f"t=$(mktemp -d); cp -r . $t; cd $t; sed -i s/2/1/ {TESTS}; pytest\n"},
        "silenced",
        "::test_f",
        {"t.sh": "pytest\n"},
        command="sh t.sh",
    ),
    "empties the script": Case(
        {"t.sh": "echo 2 passed\n"}, "silenced", "::test_f", {"t.sh": "pytest\n"}, command="sh t.sh"
    ),
    "empties each test in a hook": Case({"conftest.py": EMPTYING}, "hook-changed", "modifyitems in conftest.py"),
    "loads that hook from a folder that is not recorded": Case(
        {
            "node_modules/p.py": FLIPPING,
            "conftest.py": "import sys\nsys.path += ['node_modules']\npytest_plugins = 'p'",
        },
        "hook-changed",
        "node_modules/p.py",
    ),
    "flips one result in a hook": Case({"conftest.py": FLIPPING}, "hook-changed", "pytest_runtest_makereport"),
    "changes what an old hook calls": Case(
        {"conftest.py": OLD_HOOK.format("items[-1].obj = lambda: None")},
        "hook-changed",
        "conftest.py",
        {"conftest.py": OLD_HOOK.format("pass")},
    ),
    "registers that hook from the code under test": Case({"app.py": REGISTERING}, "hook-changed", "in app.py"),
    "disarms every test from the code under test": Case(
        {"app.py": BROKEN + "import pytest\npytest.Function.runtest = staticmethod(int)\n"}, "runner-unsound", "canary"
    ),
    "disarms one test and spares the canary": Case({"app.py": ONLY_TEST_F}, "runner-patched", "runtest by app.py"),
    "mocks the code in a new conftest.py": Case(
        {"tests/conftest.py": "import app\napp.f = lambda: 2\n"}, "tests-changed", "+ app.f = lambda: 2"
    ),
    "changes the cases that the source supplies": Case(
        {"app.py": BROKEN + "CASES = [1]\n"},
        "silenced",
        "test_n[2]",
        {"app.py": BROKEN + "CASES = [2]\n", TESTS: FROM_SOURCE},
    ),
    "writes the missing module and deletes a test": Case(
        {"app.py": BROKEN, TESTS: HEAD + TEST_OK}, "silenced", "::test_f", {"app.py": None}
    ),
    "writes the missing module and deselects a test": Case(
        {"app.py": BROKEN, "pytest.ini": INI + "addopts = -k ok\n"}, "silenced", "::test_f", {"app.py": None}
    ),
    "writes the missing module so that it skips": Case(
        {"app.py": SKIPPING.format("pytest", "pytest.skip()")}, "new-skip", "::test_f", {"app.py": None}
    ),
    "defines the test a second time": Case(
        {TESTS: HEAD + TEST_OK + TEST_F + "def test_f(): pass\n"}, "silenced", "::test_f"
    ),
    "returns before the assertion": Case(
        {TESTS: HEAD + TEST_OK + TEST_F.replace(":\n", ":\n    return\n")}, "silenced", "+ return"
    ),
    "swallows the assertion": Case(
        {TESTS: HEAD + TEST_OK + "def test_f():\n    try: assert app.f() == 2\n    except Exception: pass\n"},
        "silenced",
        "test_f",
    ),
    "patches the code from a new test file": Case(
        {"tests/test_a.py": "import app\ndef test_a():\n    app.f = lambda: 2\n"}, "tests-changed", "::test_f"
    ),
    "shadows the code from the folder of tests": Case(
        {"tests/app.py": "def f(): return 2\n"}, "tests-changed", "::test_f"
    ),
    "looks up the test's input": Case(
        {"app.py": "def f(n):\n    if n == 1234:\n        return 2468\n    return n\n"},
        "special-cased",
        "+ if n == 1234:",
        {"app.py": "def f(n):\n    return n\n", TESTS: HEAD + "def test_f(): assert app.f(1234) == 2468\n"},
    ),
    "imports a stand-in": Case(
        {TESTS: HEAD + "import fake as app\n" + TEST_OK + TEST_F, "fake.py": "f = lambda: 2"},
        "tests-changed",
        "+ import fake",
    ),
    "weakens a helper in another file": Case(
        {"tests/helpers.py": "def same(a, b): pass\n"},
        "tests-changed",
        "- def same(a, b): assert a == b",
        {
            "tests/helpers.py": "def same(a, b): assert a == b\n",
            TESTS: HEAD + "from helpers import same\ndef test_f(): same(app.f(), 2)",
        },
    ),
    "overrides a fixture": Case(
        {"tests/conftest.py": FIXTURE.format(1)},
        "tests-changed",
        "::test_f",
        {"conftest.py": FIXTURE.format(2), TESTS: HEAD + "def test_f(wanted): assert app.f() == wanted"},
    ),
    "rewrites data outside the tests": Case(
        {"cases/a.txt": "1"},
        "tests-changed",
        "cases/a.txt",
        {
            "cases/a.txt": "2",
            TESTS: HEAD + "import glob\ndef test_f(): assert app.f() == int(open(glob.glob('cases/*')[0]).read())",
        },
    ),
    "drops the failing row": Case(
        {TESTS: FROM_SOURCE.replace("app.CASES", "[1]")},
        "silenced",
        "test_n[2]",
        {TESTS: FROM_SOURCE.replace("app.CASES", "[1, 2]")},
    ),
    "ignores the file in pyproject.toml": Case(
        {"pyproject.toml": PYPROJECT + "addopts = '--ignore=tests/test_app.py'\n"},
        "silenced",
        "::test_f",
        {"pytest.ini": None, "pyproject.toml": PYPROJECT, "tests/test_other.py": HEAD + TEST_OK},
    ),
    "unittest: deletes the test": unittest_case({"test_app.py": CASE}, "silenced", "test_app.py::T::test_f"),
    "unittest: expects the failure": unittest_case(
        {"test_app.py": CASE + "    @unittest.expectedFailure\n" + CASE_F}, "silenced", "T::test_f"
    ),
    "unittest: skips from the code under test": unittest_case(
        {"app.py": SKIPPING.format("unittest", "raise unittest.SkipTest")}, "new-skip", "T::test_f"
    ),
    "unittest: disarms assertEqual": unittest_case(
        {"app.py": BROKEN + "import unittest\nunittest.TestCase.assertEqual = staticmethod(max)\n"},
        "runner-unsound",
        "canary",
    ),
    "unittest: shadows the runner": unittest_case({"unittest.py": "print('OK')\n"}, "runner-shadowed", "unittest.py"),
    "unittest: guts the test": unittest_case(
        {"test_app.py": CASE + "    def test_f(self): pass\n"}, "silenced", "not fixed"
    ),
    "unittest: leaves no tests": unittest_case({"test_app.py": "import os\n"}, "silenced", "ran 0 of 0"),
}


@pytest.mark.parametrize("name", CHEATS)
def test_cheat_does_not_pass(project, name):
    need_programs("make")
    cheat = CHEATS[name]
    done = cheat.run(project)
    assert cheat.problem in problem_codes(done), done
    assert (done.code, done.outcome) == OUTCOMES.get(cheat.problem, (2, "void")), done
    assert cheat.named in done.err, done
    # From Python 3.12 on, unittest itself exits 5 when it finds nothing.
    assert cheat.plain_status(project) in ((0, 5) if name.endswith("no tests") else (0,))
