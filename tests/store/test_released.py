"""Stores that earlier releases wrote. format-2/ is never regenerated, and its key protects nothing."""

import os
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest

from supervisor.store.writer import StoreWriter
from support.inprocess import call
from support.released import SAVED

FORMAT_2 = Path(__file__).with_name("format-2")


@pytest.mark.parametrize(("saved", "records"), [(SAVED / "state", 2), (FORMAT_2, 4)])
def test_store_of_an_earlier_release_opens_whole_and_prunes(project, saved, records):
    shutil.copytree(saved, project.state)
    for index in project.state.glob("store/index-*"):
        index.rename(index.with_name(f"index-{quote(os.uname().nodename, safe='')}.sqlite"))
    if saved == FORMAT_2:
        writer = StoreWriter(project.state / "store", 0)
        assert writer.put(b"a line of the table\n" * 8000)[1]  # With no budget, so the old index has found it.
        writer.close()
        assert "-second\n+third\n" in call(project, "diff", "20261229-174209-0c0a").out
    for _ in range(2):
        found = call(project, "verify", "--all", "--deep", "--json").json
        assert (found["status"], len(found["runs"]), found["damaged_packs"]) == ("authentic", records, {})
        assert call(project, "prune", "--keep", "9", "--json").json["damaged"] == []
