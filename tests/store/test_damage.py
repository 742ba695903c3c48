"""The store after damage: nothing relies on a damaged copy, and every intact one can still be read."""

import os
import random
import sqlite3
from contextlib import closing

import pytest

from supervisor.store import pack
from supervisor.store.gc import GarbageCollector
from supervisor.store.index import PackIndex
from supervisor.store.reader import ContentMissing, Store
from supervisor.store.writer import StoreWriter
from support.independent import sha

rng = random.Random(3)
SMALL = [b"", b"a" * 32, b"text " * 200, rng.randbytes(64), rng.randbytes(999)]
CONTENTS = [*SMALL, b"line\n" * 30_000, rng.randbytes(70_000), b"last"]


@pytest.fixture(autouse=True)
def without_syncing(monkeypatch):
    for name in ("fsync", "fdatasync"):
        monkeypatch.setattr(os, name, lambda _: None)


def put_all(folder, contents=CONTENTS):
    with closing(StoreWriter(folder, 1 << 30)) as writer:
        assert all(writer.put(content)[1] for content in contents)
        writer.publish()
    return set((folder / "packs").iterdir())


def readable(folder, contents=CONTENTS):
    found = []
    with closing(Store(folder)) as store:
        for content in contents:
            try:
                found.append(store.read(sha(content)))
            except ContentMissing:
                continue
            assert found[-1] == content
    return found


def remove_index(folder):
    for path in folder.glob("index-*"):
        path.unlink()


def test_damage_to_any_field_loses_one_content_until_it_is_stored_again(tmp_path):
    (path,) = put_all(tmp_path)
    original, rng = path.read_bytes(), random.Random(4)
    with pack.PackReader(path) as reader:
        entries = reader.list_records()
    for entry in entries:
        # The digest, the kind in both ways, the length, the checksum and the payload.
        for field, bit in [(0, 1), (32, 1), (32, 2), (rng.choice([33, 34, 36]), 16), (rng.choice([37, -1]), 4)]:
            at = entry.offset + field % entry.size
            for other in set(path.parent.iterdir()) - {path}:
                other.unlink()
            path.write_bytes(original[:at] + bytes([original[at] ^ bit]) + original[at + 1 :])
            remove_index(tmp_path)
            # The empty content reads the same as any kind.
            assert len(readable(tmp_path)) == len(CONTENTS) - (field != 32 or entry.size > pack.HEADER.size)
            put_all(tmp_path)
            if rng.random() < 0.5:
                remove_index(tmp_path)
            assert readable(tmp_path) == CONTENTS


def test_records_after_a_zeroed_block_and_a_damaged_first_line_are_read(tmp_path):
    contents = [random.Random(number).randbytes(500) for number in range(30)]
    (path,) = put_all(tmp_path, contents)
    path.write_bytes(bytes(4096) + path.read_bytes()[4096:])
    remove_index(tmp_path)
    assert readable(tmp_path, contents) == contents[8:]


def test_content_of_a_record_that_was_cut_short_is_not_taken_for_records(tmp_path):
    victim = CONTENTS[-2]
    forged = pack.encode(bytes.fromhex(sha(victim)), pack.CHUNKS, bytes.fromhex(sha(b"last")))
    before = put_all(tmp_path)
    (path,) = put_all(tmp_path, [forged + b"end"]) - before
    path.write_bytes(path.read_bytes()[:-3])
    with pack.PackReader(path) as reader:
        assert reader.list_records() == []


@pytest.mark.parametrize("seed", range(3))
def test_damaged_index_is_rebuilt_and_nothing_is_stored_again(tmp_path, seed):
    rng = random.Random(seed)
    contents = [CONTENTS[-2], *(rng.randbytes(300) for _ in range(150))]
    packs = put_all(tmp_path, contents)
    (index,) = tmp_path.glob("index-*")
    original = index.read_bytes()
    for page in rng.sample(range(0, len(original), 4096), 3):
        filler = rng.choice([bytes(4096), rng.randbytes(4096)])
        index.write_bytes(original[:page] + rng.choice([b"", filler + original[page + 4096 :]]))
        if rng.random() < 0.5:
            assert readable(tmp_path, contents) == contents
        assert put_all(tmp_path, contents) == packs
        with closing(sqlite3.connect(index)) as db:
            assert db.execute("PRAGMA integrity_check").fetchone() == ("ok",)


def test_index_with_wrong_rows_is_repaired_by_the_first_reader(tmp_path):
    put_all(tmp_path)
    with closing(sqlite3.connect(next(tmp_path.glob("index-*")))) as db, db:
        db.execute("UPDATE objects SET offset = iif(offset % 2, 'x', -offset)")
    assert readable(tmp_path) == CONTENTS
    with closing(PackIndex(tmp_path)) as index:
        assert index.read(bytes.fromhex(sha(b"last"))).content == b"last"


def test_sweep_drops_a_damaged_copy_once_there_is_an_intact_one(tmp_path):
    (path,) = put_all(tmp_path, SMALL)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    put_all(tmp_path, SMALL)
    assert GarbageCollector(tmp_path).sweep({bytes.fromhex(sha(it)) for it in SMALL}, dry_run=False) > 999
    packs = set(path.parent.iterdir())
    assert put_all(tmp_path, SMALL) == packs
    with closing(Store(tmp_path)) as store:
        assert (store.check_packs(), readable(tmp_path, SMALL)) == ({}, SMALL)
