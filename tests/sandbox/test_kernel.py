import os
import re
import shlex
from pathlib import Path

from supervisor import install
from support.needs import need
from support.project import python

HEADERS = [Path("/usr/include/x86_64-linux-gnu/asm/unistd_64.h"), Path("/usr/include/asm-generic/unistd.h")]
# Makes two files executable through their ACLs, by `setxattr` and by `setxattrat`. Then calls `file_setattr`.
SET_MODES = """import ctypes, errno, os, struct
acl = struct.pack("I" + "HHi" * 3, 2, 1, 7, -1, 4, 5, -1, 32, 5, -1)
os.setxattr("old", "system.posix_acl_access", acl)
libc, value = ctypes.CDLL(None, use_errno=True), ctypes.create_string_buffer(acl)
arguments = struct.pack("QII", ctypes.addressof(value), len(acl), 0)
for call in (463, -100, b"new", 0, b"system.posix_acl_access", arguments, 16), (469, -1, 0, 0, 0, 0):
    failed = libc.syscall(*(ctypes.c_long(word) if isinstance(word, int) else word for word in call))
    print(errno.errorcode[ctypes.get_errno()] if failed else "done")
"""


def test_syscall_numbers_match_the_kernel_headers_on_both_architectures(project):
    need(HEADERS[1].exists(), "the kernel's headers")
    code = f"import json, runpy, sys; print(json.dumps(runpy.run_path('{install.SANDBOX}/kernel.py')[sys.argv[1]]))"
    table, known = (project.execute(*python(code), name).json for name in ("SYSCALLS", "KNOWN_SYSCALLS"))
    del table["fchmodat2"]  # Newer than some headers.
    for column, header in enumerate(HEADERS):
        if header.exists():
            in_header = dict(re.findall(r"#define __NR(?:3264)?_(\w+)\s+(\d+)", header.read_text()))
            for name, numbers in table.items():
                assert numbers[column] == (int(in_header[name]) if name in in_header else None), name
            # 244 starts a block for the calls of single architectures, and from 403 to 423 they are for 32-bit ones.
            numbers = {*map(int, in_header.values())} - {244 if column else None, *range(403, 424)}
            allowed = {number for first, last in [*known.values()][column] for number in range(first, last + 1)}
            assert {number for number in numbers if number <= 462} <= allowed
            assert allowed - numbers <= {335, 336, *range(max(numbers), 463)}  # Newer than some headers.


def test_unknown_calls_fail_with_enosys_and_a_mode_set_by_a_known_one_is_recorded(project):
    project.write("old", "x")
    project.write("new", "x")
    done = project.run(python(SET_MODES), "--contract", shlex.join(python(SET_MODES)))
    assert (done.code, done.out.split()[:2]) == (0, ["ENOSYS", "ENOSYS"]), done
    changes = [(entry["path"], bool(entry["command"])) for entry in done.data("file.change")]
    assert changes == [("old", True)]
    assert not os.access(project.root / "new", os.X_OK)
    # Without the filter, a kernel that has `setxattrat` changes the other file too.
    if project.execute(*python(SET_MODES)).out.split()[0] != "ENOSYS":
        assert os.access(project.root / "new", os.X_OK)


def test_sandbox_imports_only_the_standard_library(project):
    code = f"import sys; sys.path.append('{install.SANDBOX.parent}'); import sandbox.keeper"
    executable, *rest = python(code)
    assert project.execute(executable, "-IS", *rest).code == 0
