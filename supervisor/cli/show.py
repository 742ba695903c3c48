from .shared import JsonOption, RunArgument, opened, write, write_json


def show(run: RunArgument = "last", json: JsonOption = False) -> None:
    """Sum up a run: its outcome and why.

    \b
    Example:
      supervisor show last
    """
    from ..replay.finding import state_of
    from ..verdict.report import report
    from .summary import summary

    with opened(run) as (_, folder, facts):
        state = state_of(folder, facts)
        if json:
            write_json(report(facts, state, folder))
        else:
            write(summary(facts, state, folder, fd=1, in_full=True) + "\n")
