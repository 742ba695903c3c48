"""A run started from Python: the child's side. It reads its request from a socket and answers there."""

import pickle
import socket

from .. import log
from ..errors import SupervisorError
from ..runner.order import supervise
from ..runner.request import prepare
from ..settings import load_settings


def serve(fd: int) -> None:
    with socket.socket(fileno=fd) as parent, parent.makefile("rwb") as line:
        parent.set_inheritable(False)
        argv, directory, policies, options, after, detach = pickle.load(line)
        answer: object
        try:
            settings = load_settings()
            log.configure(settings.log)
            request = prepare(argv, directory, policies, options, settings, after)
            if detach:
                from ..daemon.client import submit

                answer = request.home.run(submit(request))
            else:
                answer = supervise(request).folder
        except SupervisorError as error:
            answer = error
        pickle.dump(answer, line)
