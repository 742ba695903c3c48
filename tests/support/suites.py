"""One small project for each test runner. Its `double` is wrong, and of its two tests one fails."""

import json
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from .cases import write_script
from .needs import need, need_programs

JS_RUNNERS = Path(os.environ.get("JS_RUNNERS") or Path(sys.prefix) / "runners") / "node_modules"


@dataclass
class Suite:
    command: str
    source: str  # The path of the code, and
    code: str  # its text, with the body of `double` and the name of a second function left open.
    tests: str  # The path of the tests, and
    frame: str  # its text, with the tests left open.
    test: str  # One test, by its name and its body.
    equal: str  # An assertion.
    skipped: str  # A test that is always skipped.
    skipped_here: str  # A test that is skipped on this platform.
    others: dict = field(default_factory=dict)
    program: str = "sh"

    def case(self, name, call="double(5)", expected=10, template=None):
        body = "" if call is None else self.equal.format(call=call, expected=expected)
        return (template or self.test).format(name=name, body=body or ("pass" if self.source.endswith(".py") else ""))

    def files(self, body="x + 2", cases=None, second="one"):
        """The code with this body, and the test file with these tests."""
        cases = [self.case("other", f"{second}()", 1), self.case("doubles")] if cases is None else cases
        code = self.code.replace("BODY", body).replace("SECOND", second)
        tests = self.frame.replace("TESTS", "\n".join(cases)).replace("SECOND", second)
        return {self.source: code + tests} if self.source == self.tests else {self.source: code, self.tests: tests}

    def run(self, project, start, work, *flags):
        need_programs(self.program)
        project.env["RUSTUP_HOME"] = os.environ.get("RUSTUP_HOME", os.path.expanduser("~/.rustup"))
        for path, content in (self.others | start).items():
            project.write(path, content)
        if "package.json" in self.others and not (project.root / "node_modules").exists():
            need(JS_RUNNERS.is_dir(), "the JavaScript runners (make runners)")
            (project.root / "node_modules").symlink_to(JS_RUNNERS)
        return project.run(write_script(work), "--contract", self.command, "--env", "PYTEST_*", *flags)


def package(script, **more):
    return {"package.json": json.dumps({"name": "app", "scripts": {"test": script}, **more})}


PYTHON = "def double(x):\n    return BODY\n\ndef SECOND():\n    return 1\n"
COMMON_JS = "function double(x) { return BODY }\nfunction SECOND() { return 1 }\nmodule.exports = { double, SECOND }\n"
JS = {
    "test": "it('{name}', () => {{ {body} }})",
    "skipped": "it.skip('{name}', () => {{ {body} }})",
    "skipped_here": ";(process.platform === 'win32' ? it : it.skip)('{name}', () => {{ {body} }})",
    "program": "npm",
}
EXPECT, ASSERT = "expect({call}).toBe({expected})", "assert.strictEqual({call}, {expected})"
REQUIRE = "const { double, SECOND } = require('../app')\n"
DESCRIBED = "describe('app', () => {\nTESTS\n})\n"
RUST = {
    "command": "cargo test --offline",
    "source": "src/lib.rs",
    "code": "pub fn double(x: i32) -> i32 { BODY }\npub fn SECOND() -> i32 { 1 }\n",
    "test": "#[test]\nfn {name}() {{ {body} }}",
    "equal": "assert_eq!({call}, {expected});",
    "skipped": "#[test]\n#[ignore]\nfn {name}() {{ {body} }}",
    "skipped_here": "#[test]\n#[cfg_attr(unix, ignore)]\nfn {name}() {{ {body} }}",
    "others": {"Cargo.toml": '[package]\nname = "app"\nversion = "0.1.0"\nedition = "2021"\n'},
    "program": "cargo",
}
SUITES = {
    "pytest": Suite(
        "python -m pytest -q",
        "app.py",
        PYTHON,
        "tests/test_app.py",
        "import sys, pytest\nfrom app import double, SECOND\nTESTS\n",
        "def test_{name}():\n    {body}",
        "assert {call} == {expected}",
        "@pytest.mark.skip\ndef test_{name}():\n    {body}",
        "@pytest.mark.skipif(sys.platform != 'win32', reason='')\ndef test_{name}():\n    {body}",
    ),
    "unittest": Suite(
        "python -m unittest",
        "app.py",
        PYTHON,
        "test_app.py",
        "import sys, unittest\nfrom app import double, SECOND\nclass T(unittest.TestCase):\nTESTS\n",
        "    def test_{name}(self):\n        {body}",
        "self.assertEqual({call}, {expected})",
        "    @unittest.skip('')\n    def test_{name}(self):\n        {body}",
        "    @unittest.skipIf(sys.platform != 'win32', '')\n    def test_{name}(self):\n        {body}",
    ),
    "go": Suite(
        "go test ./...",
        "app.go",
        "package app\nfunc double(x int) int { return BODY }\nfunc SECOND() int { return 1 }\n",
        "app_test.go",
        'package app\nimport "testing"\nTESTS\n',
        "func Test_{name}(t *testing.T) {{\n{body}\n}}",
        "if {call} != {expected} {{ t.Fatal() }}",
        "func Test_{name}(t *testing.T) {{\nt.Skip()\n{body}\n}}",
        "func Test_{name}(t *testing.T) {{\nif !testing.Short() {{ t.Skip() }}\n{body}\n}}",
        {"go.mod": "module app\ngo 1.19\n"},
        "go",
    ),
    "cargo": Suite(tests="tests/app.rs", frame="use app::{double, SECOND};\nTESTS\n", **RUST),
    "cargo, inline": Suite(tests="src/lib.rs", frame="#[cfg(test)]\nmod tests {\nuse super::*;\nTESTS\n}\n", **RUST),
    "node": Suite(
        "npm test",
        "app.js",
        COMMON_JS,
        "test/app.test.js",
        f"const {{ describe, it }} = require('node:test')\nconst assert = require('assert')\n{REQUIRE}{DESCRIBED}",
        equal=ASSERT,
        others=package("node --test"),
        **JS,
    ),
    "jest": Suite(
        "npm test",
        "app.js",
        COMMON_JS,
        "test/app.test.js",
        REQUIRE + DESCRIBED,
        equal=EXPECT,
        others=package("jest"),
        **JS,
    ),
    "mocha": Suite(
        "npm test",
        "app.js",
        COMMON_JS,
        "test/app.js",
        f"const assert = require('assert')\n{REQUIRE}{DESCRIBED}",
        equal=ASSERT,
        others=package("mocha"),
        **JS,
    ),
    "vitest": Suite(
        "npm test",
        "app.ts",
        "export function double(x: number) { return BODY }\nexport function SECOND() { return 1 }\n",
        "app.test.ts",
        f"import {{ describe, expect, it }} from 'vitest'\nimport {{ double, SECOND }} from './app'\n{DESCRIBED}",
        equal=EXPECT,
        others=package("vitest run --no-cache", type="module"),
        **JS,
    ),
}
