"""A guest under qemu, with no network, driven through qemu's guest agent."""

import base64
import json
import shlex
import shutil
import socket
import subprocess
import time
from dataclasses import dataclass

from . import images

QEMU_OPTIONS = {
    "x86_64": ["-machine", "q35", "-cpu", "Nehalem"],
    "aarch64": ["-machine", "virt", "-cpu", "cortex-a72"],
}
CONSOLE = {"x86_64": "ttyS0", "aarch64": "ttyAMA0"}
USER_ID = 1000  # Of ana.
KERNEL_OPTIONS = "quiet panic=-1 mitigations=off cryptomgr.notests"
# A script that makes a repository of the counter example, and enters it.
COUNTER = """
cp -R /opt/source/examples/counter .; cd counter; git init -q
git config user.name $USER; git config user.email $USER@guest; git add .; git commit -qm start
"""


@dataclass
class Result:
    code: int
    out: str
    err: str

    def __repr__(self):
        return f"exit {self.code}\n--- stdout\n{self.out}\n--- stderr\n{self.err}"

    @property
    def json(self):
        return json.loads(self.out)


class Machine:
    """It has the users ana and ben, the project at /opt, and a second disk at /srv."""

    def __init__(self, arch, project_disk, folder):
        self.arch, self.project_disk, self.folder = arch, project_disk, folder
        self.system = images.system(arch)
        self.console = folder / "console.log"
        images.run("cp", "--sparse=always", self.system / "root.img", folder)
        (srv := folder / "srv").mkdir(exist_ok=True)
        (srv / "ana").mkdir(exist_ok=True)
        shutil.chown(srv / "ana", USER_ID, USER_ID)
        images.make_disk(srv, folder / "srv.img", "1G")

    def boot(self):
        self.agent, guest_end = socket.socketpair()
        options = [
            *QEMU_OPTIONS[self.arch],
            *("-nodefaults", "-no-reboot", "-display", "none", "-nic", "none", "-m", "3G"),
            # The guest's clock counts its instructions, so deadlines hold however slow or busy the host is.
            *("-icount", "shift=0"),
            *("-kernel", self.system / "kernel", "-initrd", self.system / "initrd"),
            *("-append", f"console={CONSOLE[self.arch]} {KERNEL_OPTIONS}"),
            *("-drive", f"file={self.folder}/root.img,format=raw,if=virtio,cache=unsafe"),
            *("-drive", f"file={self.project_disk},format=raw,if=virtio,readonly=on"),
            *("-drive", f"file={self.folder}/srv.img,format=raw,if=virtio,cache=unsafe"),
            *("-chardev", f"file,id=console,path={self.console},append=on", "-serial", "chardev:console"),
            *("-chardev", f"socket,id=agent,fd={guest_end.fileno()}"),
            *("-device", "virtio-serial-pci", "-device", "virtserialport,chardev=agent"),
        ]
        with guest_end:
            command = [f"qemu-system-{self.arch}", *options]
            self.qemu = subprocess.Popen(command, stdin=subprocess.DEVNULL, pass_fds=[guest_end.fileno()])
        self.replies = self.agent.makefile()
        self._ask("guest-ping")

    def cut_power(self):
        """Stop at once. What the guest has not sent to its disk is lost."""
        self.qemu.kill()
        self.qemu.wait()
        self.replies.close()
        self.agent.close()

    def reboot(self):
        self.start("systemctl reboot", user="root")
        self.qemu.wait()
        self.cut_power()
        self.boot()

    def _ask(self, command, **arguments):
        self.agent.sendall(json.dumps({"execute": command, "arguments": arguments}).encode())
        reply = self.replies.readline()
        assert reply.startswith('{"return"'), reply or self.console.read_text(errors="replace")[-5000:]
        return json.loads(reply)["return"]

    def start(self, script, user="ana"):
        """Start a shell script in a login session of its own, and return its pid."""
        script = f"export PATH=/opt/venv/bin:$PATH LANG=C.UTF-8; exec bash -e -o pipefail -c {shlex.quote(script)}"
        arguments = {"path": "/sbin/runuser", "arg": ["--login", user, "--command", script], "capture-output": True}
        return self._ask("guest-exec", **arguments)["pid"]

    def finish(self, pid):
        while not (status := self._ask("guest-exec-status", pid=pid))["exited"]:
            time.sleep(1)
        out, err = (
            base64.b64decode(status.get(f"{name}-data", "")).decode(errors="replace") for name in ("out", "err")
        )
        return Result(status.get("exitcode", -1), out, err)

    def execute(self, script, user="ana"):
        return self.finish(self.start(script, user))

    def sh(self, script, user="ana"):
        """Run a shell script, each command of which must succeed."""
        done = self.execute(script, user)
        assert done.code == 0, f"{script}\n{done}"
        return done
