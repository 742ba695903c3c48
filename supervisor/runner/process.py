"""A run started from Python: the child's side. It reads its request from a socket and answers there."""

import pickle
import socket

from .. import log
from ..errors import SupervisorError
from ..settings import load_settings
from .order import supervise
from .request import prepare


def serve(fd: int) -> None:
    with socket.socket(fileno=fd) as parent, parent.makefile("rwb") as line:
        parent.set_inheritable(False)
        argv, directory, policies, options, after = pickle.load(line)
        answer: object
        try:
            settings = load_settings()
            log.configure(settings.log)
            answer = supervise(prepare(argv, directory, policies, options, settings, after)).folder
        except SupervisorError as error:
            answer = error
        pickle.dump(answer, line)
