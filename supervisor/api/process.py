"""A run started from Python: the child's side. It reads its request from a socket and answers there."""

import pickle
import socket

from .. import log
from ..errors import SupervisorError
from ..home import Home
from ..runner.order import supervise
from ..runner.request import prepare, read_policy
from ..settings import load_settings


def serve(fd: int) -> None:
    with socket.socket(fileno=fd) as parent, parent.makefile("rwb") as line:
        parent.set_inheritable(False)
        argv, directory, policies, options, after, detach = pickle.load(line)
        answer: object
        try:
            settings = load_settings()
            log.configure(settings.log)
            if detach == "slurm":
                from ..runner.slurm.submitting import submit as sbatch

                run = sbatch(argv, *read_policy(argv, directory, policies, options), settings, after)
                answer = Home(settings.home).run(run)
            elif detach:
                from ..daemon.client import submit

                answer = Home(settings.home).run(submit(prepare(argv, directory, policies, options, settings, after)))
            else:
                answer = supervise(prepare(argv, directory, policies, options, settings, after)).folder
        except SupervisorError as error:
            answer = error
        pickle.dump(answer, line)
