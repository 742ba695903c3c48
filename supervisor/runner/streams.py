"""The agent's standard input, output and error."""

import os

from ..recording.output import KeptOutput
from ..recording.pump import Pump
from .signals import Signals
from .terminal import Terminal

DELIVERY_SECONDS = 1.0


class Streams:
    """Input that is no terminal is handed over as it is. Output always passes through us, to be kept."""

    def __init__(self, output: KeptOutput, signals: Signals) -> None:
        self.terminal: Terminal | None = None
        self.pumps: list[Pump] = []
        self._theirs: list[int] = []
        given = {0: 0}

        if terminals := [fd for fd in (1, 2, 0) if os.isatty(fd)]:
            self.terminal = terminal = Terminal(terminals[0], signals)
            self.pumps.append(Pump(os.dup(terminal.master), output.add, terminals[0], terminal.convert))
            given |= dict.fromkeys(terminals, terminal.slave)
        for fd in (1, 2):
            if fd == 2 and os.path.sameopenfile(1, 2):
                given[2] = given[1]  # One pipe keeps their order.
            elif fd not in given:
                source, given[fd] = os.pipe()
                self._theirs.append(given[fd])
                self.pumps.append(Pump(source, output.add, fd))
        self.stdio = given[0], given[1], given[2]

    def handed_over(self) -> None:
        while self._theirs:
            os.close(self._theirs.pop())

    def close(self) -> None:
        self.handed_over()
        for pump in self.pumps:
            pump.finish()
        for pump in self.pumps:
            pump.delivered(within=DELIVERY_SECONDS)
        if self.terminal:
            self.terminal.close()
