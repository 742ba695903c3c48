"""Imitates the processes of a PyTorch job. Its files are NAME.up, NAME.saved and NAME.worker.

python trainer.py NAME            train until SIGTERM, then save slowly. Not if its worker dies, or on a second SIGTERM
python trainer.py launch ARG...   run a command, and die of SIGTERM, as `accelerate launch` does
python trainer.py capture ARG...  the same, but collect its output and print that at the end, as `conda run` does
python trainer.py ranks NAME...   run trainers, and pass SIGTERM to their process groups, as torchrun does
"""

import os
import signal
import sys
import time


def note(name):
    open(name, "w").close()


def train(name):
    signals = []
    signal.signal(signal.SIGTERM, lambda number, _: signals.append(number))
    if not (worker := os.fork()):
        note(f"{name}.up")
    while not signals:
        time.sleep(0.02)
    if not worker:
        note(f"{name}.worker")
        return
    time.sleep(0.3)
    print(f"{name} is saving")
    if not os.waitpid(worker, os.WNOHANG)[0] and len(signals) == 1:
        note(f"{name}.saved")


def launch(mode, arguments):
    import subprocess

    if mode == "ranks":
        env = os.environ | {"TORCHELASTIC_RUN_ID": "none"}
        commands = ([sys.executable, "-S", __file__, name] for name in arguments)
        signal.signal(signal.SIGTERM, lambda *_: [os.killpg(rank.pid, signal.SIGTERM) for rank in ranks])
        ranks = [subprocess.Popen(command, env=env, start_new_session=True) for command in commands]
        for rank in ranks:
            rank.wait()
    elif mode == "capture":
        done = subprocess.run(arguments, stdout=subprocess.PIPE, text=True)
        print(done.stdout, end="")
        if done.returncode == 0:
            note("went-on")
    else:
        subprocess.run(arguments)
        note("went-on")


if len(sys.argv) > 2:
    launch(sys.argv[1], sys.argv[2:])
else:
    train(sys.argv[1])
