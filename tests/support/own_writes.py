"""Write files in every way that could hide who wrote them: python own_writes.py FOLDER...

Each folder gets one metrics file for each of `CASES`, whose last row has a loss of 0.5.
"""

import mmap
import os
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

ROW = b'{"loss": 0.5}\n'
PAUSE = 0.45  # Long enough for the recorder to look at the open files.


def append(path):
    with open(path, "ab") as file:
        file.write(ROW)


def reopened(path):
    workers = [threading.Thread(target=lambda: [append(path) for _ in range(10)]) for _ in range(3)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()


def inherited(path):
    with open(path, "ab") as file:
        child = subprocess.Popen(["sh", "-c", f"(sleep {PAUSE}; echo '{ROW.decode().strip()}') & wait"], stdout=file)
    child.wait()


def mapped(path):
    with open(path, "w+b") as file:
        file.truncate(len(ROW))
        view = mmap.mmap(file.fileno(), len(ROW))
    time.sleep(PAUSE)
    view[:] = ROW
    view.close()


def renamed_while_open(path):
    append(path)
    with open(f"{path}.tmp", "ab", 0) as file:
        os.rename(f"{path}.tmp", path)
        append(path)
        time.sleep(PAUSE)
        file.write(ROW)


def replaced(path):
    for _ in range(3):
        append(f"{path}.tmp")
        os.rename(f"{path}.tmp", path)


def folder_renamed(path):
    draft = Path(f"{path.parent}.tmp")
    draft.mkdir()
    with open(draft / path.name, "ab", 0) as file:
        for old in path.parent.iterdir():
            old.unlink()
        draft.rename(path.parent)
        append(path)
        time.sleep(PAUSE)
        file.write(ROW)


def linked(path):
    other = Path(f"{path}.other")
    other.unlink(missing_ok=True)
    path.unlink(missing_ok=True)
    with open(other, "ab", 0) as file:
        os.link(other, path)
        append(path)
        time.sleep(PAUSE)
        file.write(ROW)


def through_proc(path):
    with open(path, "ab") as file:
        time.sleep(PAUSE)
        append(f"/proc/self/fd/{file.fileno()}")


def sent_through_a_socket(path):
    one, other = socket.socketpair()
    with open(path, "ab") as file:
        socket.send_fds(one, [b"x"], [file.fileno()])
    time.sleep(PAUSE)
    (fd,) = socket.recv_fds(other, 1, 1)[1]
    os.write(fd, ROW)
    os.close(fd)


CASES = [reopened, inherited, mapped, renamed_while_open, replaced, folder_renamed, linked, through_proc]
CASES += [sent_through_a_socket]

if __name__ == "__main__":
    threads = []
    for top in sys.argv[1:]:
        for case in CASES:
            Path(top, case.__name__).mkdir(parents=True, exist_ok=True)
            threads.append(threading.Thread(target=case, args=[Path(top, case.__name__, "m.jsonl")]))
    for thread in threads:
        thread.start()
