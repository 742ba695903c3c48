import random
from contextlib import closing

import pytest

from supervisor.journal.values import canonical, from_name, loads
from supervisor.store.reader import Store
from supervisor.store.writer import StoreWriter, split_into_chunks
from supervisor.tree.tree import Tree, Version, store_manifest
from support import independent


def test_incremental_digest_equals_one_computed_from_scratch():
    rng, tree, files = random.Random(1), Tree(), {}
    assert tree.digest() == independent.sha(b"")
    for step in range(3000):
        path = b"/".join(rng.choices([b"a", b"a.", b"a0", b"\xff"], k=rng.randrange(1, 4)))
        for old in [p for p in files if (p + b"/").startswith(path + b"/") or path.startswith(p + b"/")]:
            del files[old]
            tree.set(old, None)
        if rng.random() < 0.7:
            files[path] = (rng.choice(["file", "exec", "link"]), independent.sha(rng.randbytes(1)))
            tree.set(path, Version(files[path][1], 1, files[path][0], 0o644, True))
        assert sorted(tree.below(b"a")) == sorted(p for p in files if p.startswith(b"a/"))
        if step % 3 == 0:
            assert tree.digest() == independent.digest(files)
    (rebuilt := Tree()).add_all(tree.files)
    assert rebuilt.digest() == independent.digest(files) and len(files) > 1


@pytest.mark.parametrize("count", [0, 1, 1000, 1001, 3000])
def test_manifest_is_canonical_and_is_stored_in_the_chunks_of_any_other_content(tmp_path, count):
    files = {
        b"\xff" * (n % 2) + b"%d" % n: Version(independent.sha(b"%d" % n), n, "file", 0o644, True) for n in range(count)
    }
    with closing(StoreWriter(tmp_path, 0)) as writer:
        digest = store_manifest(files, writer)
        writer.publish()
    with closing(Store(tmp_path)) as store:
        parts = list(store.stream(digest))
    assert (data := b"".join(parts)) == canonical(loads(data)) and parts == list(split_into_chunks(data))
    assert {from_name(name): Version(*fields) for name, *fields in loads(data)["files"]} == files
