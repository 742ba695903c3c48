"""A process that seals the runs which lost their supervisor."""

from .. import console
from ..home import Home
from ..runner.living import seal_dead_runs
from ..settings import load_settings
from .logfile import JOBS_LOG, appending

if __name__ == "__main__":
    home = Home(load_settings().home)
    console.divert(appending(home.queue / JOBS_LOG, "-"))
    seal_dead_runs(home)
