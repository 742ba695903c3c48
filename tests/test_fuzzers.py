"""Each target of benchmarks/fuzz still runs, and what they have found stays mended. atheris is not needed."""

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
    specimens = target.Specimens(tmp_path_factory.mktemp("fuzz"))
    specimens.make()
    with mock.patch.dict(os.environ, specimens.env, clear=True):
        yield {name: kind(specimens) for name, kind in targets.TARGETS.items()}, specimens, target.command


def test_every_target_holds_for_its_seeds_and_a_few_changes(fuzz):
    chance = random.Random(3)

    def scramble(data):
        at = chance.randrange(len(data) + 1)
        return data[:at] + chance.randbytes(1) + data[at + 1 :]

    for name, target in fuzz[0].items():
        seeds = list(target.seeds())
        assert seeds and all(seeds), name
        for data in (*seeds, *(target.mutate(chance.choice(seeds), chance, scramble) for _ in range(5))):
            target.check(data)


def test_export_that_lacks_its_list_of_files_is_not_our_own_failure(fuzz, tmp_path):
    _, specimens, command = fuzz
    with zipfile.ZipFile(specimens.export) as whole, zipfile.ZipFile(tmp_path / "cut.zip", "w") as cut:
        for name in whole.namelist():
            cut.writestr(name, whole.read(name)[: 20 if name.endswith(".pack") else None])
    assert command("replay", tmp_path / "cut.zip", "--to", tmp_path / "cut")[0] == 125
    assert command("replay", specimens.export, "--to", tmp_path / "whole")[0] == 0
