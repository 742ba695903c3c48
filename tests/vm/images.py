"""Build a guest's kernel, root disk and project disk on the host, and cache them under build/vm.

Nothing of the guest's architecture runs here. Packages are only unpacked, and `guest/` replaces their scripts.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from support.project import BIN, REPOSITORY

CACHE = REPOSITORY / "build/vm"
GUEST_FILES = Path(__file__).parent / "guest"
DEBIAN_ARCH = {"x86_64": "amd64", "aarch64": "arm64"}
# The guest's Python too, so the host can compile its byte code.
PYTHON = "/usr/bin/python3.11"
PACKAGES = """
    base-files base-passwd bash coreutils dash debianutils diffutils findutils grep gzip hostname libc-bin login mawk
    mount ncurses-base perl-base sed tar util-linux procps iproute2 kmod udev systemd systemd-sysv dbus-user-session
    libpam-systemd qemu-guest-agent busybox-static bubblewrap git make gcc libc6-dev curl openssl strace python3 pipx
    nfs-kernel-server docker.io rootlesskit slirp4netns uidmap fuse-overlayfs podman crun
"""
TEST_TOOLS = ("pytest", "pytest-timeout", "pexpect", "pyte", "rfc8785", "markdown-it-py")
BOOT_MODULES = ("virtio_pci", "virtio_blk", "virtio_console")


def run(*argv, **options):
    return subprocess.run(argv, check=True, stdout=subprocess.PIPE, text=True, **options).stdout


def cached(path, inputs, build):
    """Return `path`, after calling `build(path)` unless it was last built from the same inputs."""
    stamp, digest = path.with_name(f"{path.name}.stamp"), hashlib.sha256(repr(inputs).encode()).hexdigest()
    if not stamp.exists() or stamp.read_text() != digest:
        stamp.unlink(missing_ok=True)
        shutil.rmtree(path, ignore_errors=True)
        path.mkdir(parents=True)
        build(path)
        stamp.write_text(digest)
    return path


def make_disk(folder, disk, size):
    disk.unlink(missing_ok=True)
    run("/sbin/mke2fs", "-q", "-t", "ext4", "-E", "lazy_itable_init=0", "-d", folder, disk, size)


def unpack_debian(arch, root):
    packages = ",".join([*PACKAGES.split(), f"linux-image-cloud-{DEBIAN_ARCH[arch]}"])
    options = ["--variant=extract", f"--arch={DEBIAN_ARCH[arch]}", "--hook-dir=/usr/share/mmdebstrap/hooks/merged-usr"]
    run("mmdebstrap", *options, f"--include={packages}", "bookworm", root)
    run(PYTHON, "-m", "compileall", "-q", root / "usr/lib/python3.11", root / "usr/lib/python3")


def build_system(root, folder):
    """Write `kernel`, `initrd` and `root.img` to the folder."""
    (kernel,) = root.glob("boot/vmlinuz-*")
    version = kernel.name.removeprefix("vmlinuz-")
    shutil.copy(kernel, folder / "kernel")
    run("/sbin/depmod", "-b", root, version)
    run("sh", "-eu", GUEST_FILES / "configure.sh", cwd=root)
    make_disk(root, folder / "root.img", "6G")

    with tempfile.TemporaryDirectory() as initrd:
        shutil.copy(root / "bin/busybox", initrd)
        shutil.copy(GUEST_FILES / "init", initrd)
        needed = run("/sbin/modprobe", "-d", root, "-S", version, "--show-depends", "-a", *BOOT_MODULES).splitlines()
        for index, module in enumerate(dict.fromkeys(line.split()[1] for line in needed if line.startswith("insmod"))):
            shutil.copy(module, f"{initrd}/{index:02}.ko")
        run(
            "cpio",
            "--quiet",
            "-o",
            "-H",
            "newc",
            "-O",
            folder / "initrd",
            input="\n".join(os.listdir(initrd)),
            cwd=initrd,
        )


def system(arch):
    root = cached(CACHE / arch / "root", PACKAGES, lambda path: unpack_debian(arch, path))
    inputs = [PACKAGES, BOOT_MODULES, *(path.read_bytes() for path in sorted(GUEST_FILES.iterdir()))]
    return cached(CACHE / arch / "system", inputs, lambda path: build_system(root, path))


def build_environment(arch, wheel, folder):
    """Download the wheels that the guest needs, which fails if one is not published, and install them in `venv`."""
    platforms = [f"--platform=manylinux_2_{minor}_{arch}" for minor in range(17, 37)]
    download = ["download", "-q", "--only-binary=:all:", "--python-version=3.11", f"--platform=manylinux2014_{arch}"]
    run(sys.executable, "-m", "pip", *download, *platforms, "-d", folder / "wheels", wheel, *TEST_TOOLS)
    run(PYTHON, "-m", "venv", "--without-pip", folder / "venv")


def project_disk(arch):
    """Return the disk for /opt: this checkout in `source`, and its wheel in `wheels` and installed in `venv`."""
    with tempfile.TemporaryDirectory() as dist:
        run(BIN / "hatchling", "build", "-t", "wheel", "-d", dist, cwd=REPOSITORY)
        (wheel,) = Path(dist).iterdir()
        inputs = [(REPOSITORY / "pyproject.toml").read_text(), TEST_TOOLS]
        opt = cached(CACHE / arch / "opt", inputs, lambda path: build_environment(arch, wheel, path))
        wheel = shutil.copy(wheel, opt / "wheels")

    target = [f"--python={opt}/venv/bin/python", f"--python-platform={arch}-manylinux_2_36", "--link-mode=copy"]
    source = ["--no-cache", "--no-index", f"--find-links={opt}/wheels", "--reinstall-package=supervisor-verdict"]
    run(BIN / "uv", "pip", "install", "-q", "--compile-bytecode", *target, *source, wheel, *TEST_TOOLS)
    scripts = [path for path in (opt / "venv/bin").iterdir() if not path.is_symlink()]
    run("sed", "-i", f"1s|^#!{opt}/|#!/opt/|", *scripts)

    shutil.rmtree(opt / "source", ignore_errors=True)
    (opt / "source").mkdir()
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=REPOSITORY).splitlines()
    run("cp", "-P", "--parents", "-t", opt / "source", *filter(os.path.lexists, files), cwd=REPOSITORY)
    run(PYTHON, "-m", "compileall", "-q", opt / "source/tests/support")
    make_disk(opt, CACHE / arch / "project.img", "1G")
    return CACHE / arch / "project.img"
