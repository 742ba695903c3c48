"""Time a Unix `connect` and a TCP `sendmsg`, outside and under the seccomp listener of Landlock ABI 4."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

SENDER = """import os, socket, statistics, threading, time
server = socket.create_server(("127.0.0.1", 0))
client, reader = socket.create_connection(server.getsockname()), server.accept()[0]
if not os.fork():
    client.close()
    while reader.recv(1 << 20): pass
    os._exit(0)
def send():
    began = time.perf_counter()
    client.sendmsg([bytes(24), bytes(1000)])
    return time.perf_counter() - began
unix = socket.create_server("s", family=socket.AF_UNIX)
def connect():
    with socket.socket(socket.AF_UNIX) as caller:
        began = time.perf_counter()
        caller.connect("s")
        took = time.perf_counter() - began
    unix.accept()[0].close()
    return took
def measure(title, call=send): print(f"  {title:28}{statistics.median(call() for _ in range(1500)) * 1e6:5.0f} us")
measure("connect, as a data loader", connect)
os.unlink("s")
measure("sendmsg, TCP alone")
datagram = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
measure("and a Unix datagram socket")
threading.Thread(target=time.sleep, args=(600,), daemon=True).start()
measure("and a second thread")
"""


def main() -> None:
    with tempfile.TemporaryDirectory() as base:
        (work := Path(base, "work")).mkdir()
        env = os.environ | {"SUPERVISOR_LANDLOCK_ABI": "4", "SUPERVISOR_HOME": f"{base}/state"}
        supervised = [sys.executable, "-m", "supervisor", "run", "--"]
        for title, prefix in (("outside", []), ("Landlock ABI 4", supervised)):
            command = [*prefix, sys.executable, "-c", SENDER]
            done = subprocess.run(command, cwd=work, env=env, capture_output=True, text=True, check=True)
            print(title, done.stdout, sep="\n", end="")


if __name__ == "__main__":
    main()
