"""Work in a private copy survives a power cut once it is signed, and in the workspace once it is applied."""

import pytest

from support.needs import need_programs

# The workspace has a disk of its own. A copy of the disk's file lacks all that the kernel has not yet written to it.
SCRIPT = """
truncate -s 100M disk; /sbin/mkfs.ext4 -q disk; mkdir mnt; mount -o loop disk mnt; top=$PWD
cut_power() { cd $top; cp disk written; umount mnt; mv written disk; mount -o loop disk mnt; cd mnt/work; }
mkdir mnt/work; cd mnt/work; echo old > a; echo old > b; git init -q; git add .; git commit -qm start; sync -f .
supervisor run --copy "$@" -- sh -c 'echo new > a; git commit -qam work; seq 2000000 > model.pt'
cut_power
supervisor apply last >&2
cut_power
git fsck --no-dangling; git log --format=%s; git status --short; cat a b; seq 2000000 | cmp - model.pt
"""


@pytest.mark.root
def test_power_cuts_after_the_verdict_and_after_apply_lose_nothing(project):
    need_programs("git")
    flags = ["--contract", "true", *project.policy('record.keep = "1MiB"')]
    done = project.execute("unshare", "-m", "sh", "-ec", SCRIPT, "sh", *flags)
    assert (done.code, done.out) == (0, "work\nstart\n?? model.pt\nnew\nold\n"), done
