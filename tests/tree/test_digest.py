import random

from supervisor.journal.values import canonical, from_name, loads
from supervisor.tree import tree as manifest
from supervisor.tree.tree import Tree, Version
from support import independent


def test_incremental_digest_equals_one_computed_from_scratch(monkeypatch):
    monkeypatch.setattr(manifest, "ROWS_PER_BATCH", 1)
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
    decoded = manifest.Tree()
    encoded = manifest.encode(tree.files)
    assert encoded == canonical(loads(encoded)) and len(tree.files) > 1
    decoded.add_all({from_name(name): Version(*fields) for name, *fields in loads(encoded)["files"]})
    assert decoded.digest() == independent.digest(files)
