from ..console import say
from ..home import Home
from .shared import JsonOption, RunArgument, opened, settings, write_json


def wait(run: RunArgument = "last", json: JsonOption = False) -> int:
    """Wait for a run's end, and exit as it did.

    Ctrl-C ends the waiting, and leaves the run alone.

    \b
    Example:
      supervisor wait "$(supervisor run --detach -- ./agent.sh)"
    """
    from ..daemon.warning import tell_if_unattended
    from ..errors import SupervisorError
    from ..outcome.rules import judge
    from ..replay.finding import find_run
    from ..runner.after import wait_until_ended
    from ..verdict.report import report
    from .summary import summary

    home = Home(settings().home)
    found = find_run(run, home)
    tell_if_unattended(home, [found.path.name])
    wait_until_ended(found, home)
    with opened(found) as (_, folder, facts):
        if facts.end is None:
            raise SupervisorError(
                f"run {facts.run} is not sealed, and nothing here will seal it. See: supervisor verify"
            )
        if json:
            write_json(report(facts, "done", folder))
        else:
            say(summary(facts, "done", folder, fd=2))
        return judge(facts).exit_code
