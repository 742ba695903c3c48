from .. import text
from .shared import JsonOption, paint, settings, write, write_json

COLOURS = {"ok": "green", "missing": "yellow", "broken": "red"}


def doctor(json: JsonOption = False) -> int:
    """Try everything that a run depends on, and print the fix for what is missing.

    It tries each guard, the recorder, Docker, the GPU driver, the lock folder and the key.
    Runs work without what is "missing". Exits 125 if something is "broken".

    \b
    Example:
      supervisor doctor
    """
    from ..runner.doctor import BROKEN, examine

    trials = []
    for trial in examine(settings()):
        trials.append(trial)
        if not json:
            write(f"{paint(f'{trial.state:8}', COLOURS[trial.state], 1)}{trial.name:12}{text.printable(trial.found)}\n")
            write(f"{'fix: ':>20}{text.printable(trial.fix)}\n" if trial.fix else "")
    if json:
        write_json({"trials": [trial._asdict() for trial in trials]})
    return 125 if any(trial.state == BROKEN for trial in trials) else 0
