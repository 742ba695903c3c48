"""The dashboard's worker process. It reads a JSON job from each line of stdin, and writes a status, size and body."""

import contextlib
import gzip
import json
import os
import signal
import sys
from functools import lru_cache

from .. import console
from ..errors import SupervisorError
from ..fs import write_all
from ..holds.lockfile import choose_lock_folder
from ..holds.status import overview
from ..journal.values import Json
from ..replay.history import open_store
from ..runs.lookup import read_facts, read_if_queued, state_of
from ..settings import Settings, load_settings
from ..state_dir import RunFolder, StateDir
from ..verdict.report import run_json
from .group import GroupPages
from .metrics import render_metrics
from .output import PagedLog, list_logs
from .overview import RunReader, as_usage_error, describe_unreadable
from .render import render_run_page, render_template
from .report import build_report, find_mask
from .run_list import Query, RunList

NICENESS = 5


class NotFound(Exception):
    pass


def main() -> None:
    """Answer each JSON request on standard input with a status, a length and the rendered body."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The daemon handles Ctrl-C.
    os.nice(NICENESS)
    settings = load_settings()
    console.configure_log(settings.log)
    views = Views(settings)
    with contextlib.suppress(BrokenPipeError):
        for line in sys.stdin.buffer:
            job = json.loads(line)
            try:
                status, body = 200, views.render(job)
                body = gzip.compress(body, 1) if job["gzip"] else body
            except (SupervisorError, NotFound) as error:
                status, body = (
                    404 if isinstance(error, NotFound) else 422,
                    str(error).encode("utf-8", "backslashreplace"),
                )
            write_all(1, b"%d %d\n" % (status, len(body)))
            write_all(1, body)


class Views:
    """Builds the body of each kind of response, and keeps what it has read for the next request."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._home = settings, StateDir(settings.home)
        self._run_list = RunList(self._home)
        self._groups = GroupPages(self._home, self._run_list)
        self._reader = lru_cache(maxsize=4)(RunReader)

    def render(self, job: Json) -> bytes:
        settings = self._settings
        match job["view"]:
            case "overview":
                query = Query(**job["query"])
                runs = self._run_list.describe(job["rows"], query)
                return render_template("overview.html", overview=runs, query=query, holds=_holds_or_error(settings))
            case "group":
                if not (group := self._groups.describe(job["query"]["group"], job["rows"])):
                    raise NotFound("there is no such group. The first page lists the groups.")
                return render_template("group.html", group=group)
            case "holds":
                return _encode_json_line(overview(choose_lock_folder(settings.lock_dir), settings.gpu_ignore))
            case "metrics":
                return render_metrics(job["rows"], _holds_or_error(settings))
            case "page":
                return self._run_page(self._home.run(job["run"]))
        with as_usage_error(folder := self._home.run(job["run"])):
            if job["view"] == "output":
                return _encode_json_line(self._output(folder, job["query"]))
            if job["view"] == "report":
                return _encode_json_line(build_report(folder, self._home))
            if pending := read_if_queued(folder):
                return _encode_json_line(run_json(pending.facts, "queued", folder))
            facts = read_facts(folder)
            return _encode_json_line(run_json(facts, state_of(folder, facts), folder))

    def _run_page(self, folder: RunFolder) -> bytes:
        try:
            with as_usage_error(folder):
                return render_run_page(build_report(folder, self._home), served=True)
        except SupervisorError as error:
            damage = describe_unreadable(folder, self._home, error)
            return render_template("damaged.html", run=folder.path.name, damage=damage)

    def _output(self, folder: RunFolder, query: Json) -> Json:
        if query["log"] not in list_logs(folder):
            raise NotFound("this run has no such log. Its report lists them under `logs`.")
        with contextlib.closing(open_store(folder, self._home)) as store:
            log = PagedLog(folder.path / query["log"], find_mask(self._reader(folder).read(in_full=False), store))
        return log.search(query["q"], query["from"]) if query["q"] else log.page(query["page"])


def _holds_or_error(settings: Settings) -> Json:
    """Return the holds, or the error as a failing driver: a broken lock folder must not hide the runs."""
    try:
        return overview(choose_lock_folder(settings.lock_dir), settings.gpu_ignore)
    except (SupervisorError, OSError) as error:
        return {"driver": {"state": "failing", "why": str(error)}, "resources": [], "queue": []}


def _encode_json_line(value: object) -> bytes:
    return json.dumps(value).encode() + b"\n"


if __name__ == "__main__":
    main()
