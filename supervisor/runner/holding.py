"""A run's holds."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

from ..backends.workspace import Backend
from ..holds import taking
from .record import Run


@contextmanager
def take_holds(run: Run) -> Iterator[Backend]:
    """Yields the back end, since nothing may be launched without the holds."""
    request, wanted = run.request, run.request.policy.hold
    # Other users read the label, so by default it gives away no more than the program's name.
    purpose = request.environment.mask.within(wanted.purpose or os.path.basename(request.argv[0]))
    with taking.take_holds(wanted, request.lock_folder, purpose, run.id, run.journal, run.heed) as locks:
        yield Backend(request.resolved, request.confinement, request.settings.landlock_abi, run.id, locks)
