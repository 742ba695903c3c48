"""Fuzz targets for what an agent's code writes for the contract: metrics, event files and test reports."""

import contextlib
import io
import json
import math
import random
from collections.abc import Iterator

from target import TESTS, ByteMutator, Target, json_lines, mutate_json, mutate_lines, require_journal_value

from supervisor.contract import event_files, figure, metric_series, probe
from supervisor.contract.adapters import junit
from supervisor.contract.metric_files import read_last_value
from supervisor.contract.metric_rows import KeyMissing
from supervisor.contract.results import TestResults, Unusable

ROWS = [{"step": 1, "loss": 2.5, "lr": 1e-4}, {"step": 2, "eval": {"loss": [1.5]}}, {"step": 3, "loss": "nan"}]
JUNIT = b"""<?xml version="1.0" encoding="utf-8"?><testsuites name="pytest tests"><testsuite name="a">
<properties><property name="go.version" value="1"/></properties><testcase classname="t" name="a" status="notrun"/>
<testcase name="b.js"><failure message="collection failure">&#27;[0m</failure></testcase><testcase/>
<testsuite name="b"><testcase classname="t" name="a"><skipped message="x"/></testcase>
</testsuite></testsuite></testsuites>"""
RUNNER_EVENTS = [
    {"kind": "start", "session": "s", "runner": "go", "prefix": "/usr", "worker": False},
    {"kind": "test", "key": "k", "id": "t.py::a", "file": "t.py", "function": "a", "mark": "skip", "inline": False},
    {"kind": "result", "key": "k", "outcome": "rerun", "seconds": 0.1},
    {"kind": "result", "key": "k", "outcome": "passed", "seconds": 0.1, "note": "n", "origin": "t.py"},
    {"kind": "module", "file": "u.py", "outcome": "failed", "note": "ImportError"},
    {"kind": "hook", "file": "conftest.py", "name": "pytest_configure"},
    {"kind": "canary", "failed": True},
    {"kind": "finish", "status": 0},
]


class MetricsTarget(Target):
    """A file gives a last value and a series that a journal can hold, or is refused with a reason."""

    names: tuple[str, ...] = ("m", "m.json", "m.jsonl", "m.csv")
    keys: tuple[str, ...] = ("loss", "eval.loss.-1", "log_history.-1.loss")

    def seeds(self) -> Iterator[bytes]:
        yield json_lines(ROWS)
        yield json.dumps({"log_history": ROWS}, indent=1).encode()
        yield json.dumps(ROWS).encode()
        yield b'A title\nstep,loss,val_loss\n1,2.5,\n2,,"1,000"\nstep,loss,val_loss\n3,nan,\nTotal,4,4\n'
        yield b"\xef\xbb\xbfepoch;Loss\r\n1;0,5\r\n# done\r\n"

    def mutate(self, data: bytes, rng: random.Random, mutate_bytes: ByteMutator) -> bytes:
        return rng.choice([mutate_lines, mutate_json, super().mutate])(data, rng, mutate_bytes)

    def check(self, data: bytes) -> None:
        for name, key in ((name, key) for name in self.names for key in self.keys):
            try:
                last = read_last_value(io.BytesIO(data), name, key)
                require_journal_value([last.number, last.diverged])
            except (KeyMissing, Unusable) as error:
                require_journal_value(str(error))
            with contextlib.suppress(*metric_series.UNREADABLE):
                points, end = metric_series.read_points(io.BytesIO(data), name, key, metric_series.Cursor(), len(data))
                points = list(metric_series.Series(key).thin(points))
                assert 0 <= end <= len(data) and all(math.isfinite(point.step or 0) for point in points)


class TensorBoardTarget(MetricsTarget):
    names, keys = ("events",), ("loss", "eval/loss")

    def seeds(self) -> Iterator[bytes]:
        return (path.read_bytes() for path in sorted((TESTS / "contract/event_files").glob("*.tfevents")))

    def mutate(self, data: bytes, rng: random.Random, mutate_bytes: ByteMutator) -> bytes:
        """Usually mutate one record and give it new checksums, which reject any change to the raw bytes."""
        records: list[event_files.Record] = []
        with contextlib.suppress(Unusable):
            records.extend(event_files.read_records(io.BytesIO(data), 0, len(data)))
        if not records or rng.random() < 0.1:
            return mutate_bytes(data)
        record = rng.choice(records)
        parts = (len(body := mutate_bytes(record.data)).to_bytes(8, "little"), body)
        framed = b"".join(part + event_files.masked_crc32c(part).to_bytes(4, "little") for part in parts)
        return data[: record.start] + framed + data[record.end :]


class FiguresTarget(Target):
    """Whatever an evaluator prints, a figure on the line after it is the last one found."""

    def seeds(self) -> Iterator[bytes]:
        yield b'loss: 1,000.5\nloss=tensor(-1e-3)\r{"loss": "NaN"}\n\x1b[1mloss\x1b[0m\t.5 s'

    def check(self, data: bytes) -> None:
        assert figure.printed_figures(data.decode(errors="replace") + "\x07\n\nloss: 7\n", "loss")[-1] == 7


def _require_consistent(results: TestResults) -> None:
    counts = results.counts()
    assert counts["skipped"] + counts["failed"] <= counts["ran"] <= counts["discovered"]
    assert all(math.isfinite(test.seconds) for test in results.tests.values())
    require_journal_value([list(results.tests), list(results.unloaded.items()), results.faults, list(results.runners)])


class JUnitTarget(Target):
    """A report is refused with a reason, or gives counts that add up and names that a journal can hold."""

    def seeds(self) -> Iterator[bytes]:
        yield from (JUNIT, JUNIT.decode().encode("utf-16"), JUNIT.replace(b"utf-8", b"latin-1"))

    def check(self, data: bytes) -> None:
        with contextlib.suppress(Unusable):
            junit.add_report(results := TestResults(), data, "/work")
            _require_consistent(results)


class RunnersTarget(Target):
    """The same holds for the events of our probes, which the code under test can forge."""

    def seeds(self) -> Iterator[bytes]:
        yield from (json_lines(RUNNER_EVENTS), json_lines([{"kind": "elsewhere", "file": "/a.py"}]))

    def mutate(self, data: bytes, rng: random.Random, mutate_bytes: ByteMutator) -> bytes:
        return mutate_lines(data, rng, mutate_bytes)

    def check(self, data: bytes) -> None:
        with self.scratch() as scratch, contextlib.suppress(Unusable):
            (scratch / "reports").mkdir()
            (scratch / "reports/1").write_bytes(data)
            _require_consistent(probe.read_report(scratch)[0] or TestResults())
