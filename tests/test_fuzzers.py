"""Every target in benchmarks/fuzz runs, and the bugs that they found stay fixed. These tests do not need atheris."""

import importlib
import os
import random
import zipfile
from unittest import mock

import pytest

from support.project import REPOSITORY


@pytest.fixture(scope="module")
def fuzz(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(REPOSITORY / "benchmarks/fuzz")
        targets, target = importlib.import_module("targets"), importlib.import_module("target")
    sample = target.SampleRun(tmp_path_factory.mktemp("fuzz"))
    sample.make()
    with mock.patch.dict(os.environ, sample.env, clear=True):
        yield {name: cls(sample) for name, cls in targets.TARGETS.items()}, sample, target.run_command


def test_every_target_passes_its_seeds_and_a_few_mutations(fuzz):
    rng = random.Random(3)

    def mutate_bytes(data):
        at = rng.randrange(len(data) + 1)
        return data[:at] + rng.randbytes(1) + data[at + 1 :]

    for name, target in fuzz[0].items():
        seeds = list(target.seeds())
        assert seeds and all(seeds), name
        for data in (*seeds, *(target.mutate(rng.choice(seeds), rng, mutate_bytes) for _ in range(5))):
            target.check(data)


def test_inputs_that_once_broke_a_parser_are_handled(fuzz):
    start = b'{"kind": "start", "session": "s", "runner": "go", "prefix": "", "worker": false}\n'
    result = start + b'{"kind": "result", "outcome": "passed", "seconds": %s}'
    for name, data in [
        ("runners", start + b'{"kind": "finish", "status": Infinity}'),
        ("runners", result % b"NaN"),
        ("runners", result % (b"9" * 400)),
        ("tools", b"[include]\npath = a\0b\n[core]\nhookspath = /\0\n"),
        ("agents", b"a: !!bool x"),
        ("agents", b"a: !!timestamp x"),
        ("agents", b'key = """k\\\n  \\u0031"""\n'),
    ]:
        fuzz[0][name].check(data)


def test_export_with_a_truncated_pack_is_not_an_internal_error(fuzz, tmp_path):
    _, sample, run_command = fuzz
    with zipfile.ZipFile(sample.export) as whole, zipfile.ZipFile(tmp_path / "cut.zip", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 20 if name.endswith(".pack") else None])
    assert run_command("replay", tmp_path / "cut.zip", "--to", tmp_path / "cut")[0] == 125
    assert run_command("replay", sample.export, "--to", tmp_path / "whole")[0] == 0
