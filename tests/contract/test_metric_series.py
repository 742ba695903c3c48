"""The values that are journalled while a job runs, and the flag that declares a metric."""

import json
import math
import random
from pathlib import Path

import pytest

from supervisor import limits
from supervisor.contract.metric_series import UNREADABLE, Point, Series
from supervisor.errors import UsageError
from supervisor.policy.load import flag_layer
from supervisor.recording.artifacts import OutputFile
from support.inprocess import call
from support.project import SUPERVISOR, until

EVENTS = Path(__file__).parent / "event_files"
POINTS = [(0, 0.9), (10, 0.7), (20, 0.43217)]
ROWS = [{"step": step, "eval/loss": value} for step, value in POINTS]
LOGS = {
    "m.jsonl": "".join(f'{json.dumps(row)}\n{{"loss": 1}}\n' for row in ROWS).encode(),
    "m.csv": b"step,loss,eval/loss\n0,,0.9\n5,1,\n10,,0.7\nstep,eval/loss,loss\n15,,2\n20,0.43217,3\n",
    "cr.csv": b"step,eval/loss\r0,0.9\r10,0.7\r20,0.43217\r",
    "excel.csv": b"\xef\xbb\xbfA title\r\nStep;eval/loss\r\n0;0,9\r\n10;0,7\r\n20;0,43217\r\n",
    **{path.name: path.read_bytes() for path in EVENTS.glob("*.tfevents")},
}


def output(path):
    return OutputFile(path.name, path, path.stat(), False)


def write_and_read(series, path, content):
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content, indent=1).encode())
    with path.open("rb") as file:
        try:
            return list(series.thin(series.read_new(file, output(path))))
        except UNREADABLE:
            return []


def series_after(path, content):
    write_and_read(Series("eval/loss"), path, content)
    with path.open("rb") as file:
        (series := Series("eval/loss")).skip_existing(file, output(path), is_newest=True)
    return series


@pytest.mark.parametrize(
    ("content", "step"),
    [
        (b'step,epoch,loss\n"2,000",1,0.5\n', 2000),
        (b"step;epoch;loss\n2.000;1;0,5\n", 2000),
        ("step;epoch;loss\n2\N{NO-BREAK SPACE}000;1;0,5\n".encode(), 2000),
        (b"step\tloss\n2.000\t0.500\n", 2),
    ],
)
def test_step_may_have_a_thousands_separator(tmp_path, content, step):
    assert write_and_read(Series("loss"), tmp_path / "m.csv", content) == [(step, 0.5)]


@pytest.mark.parametrize("name", LOGS)
def test_each_value_is_read_once_wherever_the_writes_end(tmp_path, name):
    content, chance = LOGS[name], random.Random(name)
    for _ in range(20):
        series, ends = Series("eval/loss"), [*sorted(chance.sample(range(len(content)), 6)), len(content)]
        assert [point for end in ends for point in write_and_read(series, tmp_path / name, content[:end])] == POINTS, (
            ends
        )


@pytest.mark.parametrize(
    ("key", "document", "points"),
    [
        ("eval/loss", {"log_history": [*ROWS, {"loss": 1}]}, POINTS),
        ("log_history.-1.eval/loss", {"log_history": ROWS}, POINTS),
        ("eval/loss", ROWS, POINTS),
        ("acc.-1", {"acc": [0.5, 0.6]}, [(1, 0.5), (2, 0.6)]),
        ("eval.acc", {"_step": 7, "eval": {"acc": 0.5}}, [(7, 0.5)]),
        ("0.acc", [{"acc": 0.5}, {"acc": 0.6}], [(1, 0.5)]),
        ("acc", {"acc": [1]}, []),
    ],
)
def test_json_document_gives_the_rows_of_its_log(tmp_path, key, document, points):
    assert write_and_read(Series(key), tmp_path / "m.json", document) == points


def test_rows_from_before_the_run_or_an_earlier_checkpoint_are_not_repeated(tmp_path):
    series = series_after(tmp_path / "1.json", {"log_history": ROWS[:2]})
    assert write_and_read(series, tmp_path / "2.json", {"log_history": ROWS}) == POINTS[2:]
    assert write_and_read(series, tmp_path / "3.json", {"log_history": [*ROWS, {"loss": 1}]}) == []
    log, content = tmp_path / "m.jsonl", LOGS["m.jsonl"]
    assert write_and_read(series_after(log, content), log, content + b'{"eval/loss": 2}') == [(1, 2)]
    assert write_and_read(series_after(log, content), log, content) == POINTS  # Run again, with a fixed seed.


def test_long_series_is_thinned_but_keeps_its_end_and_its_first_nan():
    points = [Point(step, math.nan if 70_000 < step < 70_003 else 1.0) for step in range(1, 100_002)]
    steps = [point.step for point in Series("loss").thin(points)]
    assert steps[:500] == list(range(1, 501)) and {70_001, 100_001} <= set(steps) and len(steps) < 2500


def test_long_backlog_is_sampled_up_to_its_last_row(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SERIES_READ_BYTES", 1600)
    content = "step,loss\n" + "".join(f"{step},{step}\n" for step in range(5000))
    points = write_and_read(Series("loss"), tmp_path / "m.csv", content.encode())
    assert (points[0], points[-1], len(points) < 200) == ((0, 0), (4999, 4999), True)
    assert all(step == value for step, value in points) and points == sorted(set(points))


def test_latest_value_is_shown_while_the_job_runs_and_after_it_is_stopped(project):
    project.write("pytorch.tfevents", LOGS["pytorch.tfevents"])
    script = "mkdir -p runs/a; cp pytorch.tfevents runs/a/; echo yes > ready; sleep 600"
    job = project.start(script, "--metric", "runs:eval/loss<=0.1", "--metric", "*.jsonl:acc")
    project.wait_for("ready")
    project.write("neighbour.jsonl", '{"acc": 1}\n')

    def listed():
        metrics = call(project, "ps", "--json").json[0]["metrics"]
        return metrics if metrics["eval/loss"]["value"] else None

    metrics = until(listed)
    assert [metrics["eval/loss"][key] for key in ("value", "step", "status", "max")] == [0.43217, 20, None, 0.1]
    assert call(project, "show", "--json").json["metrics"] == metrics
    table = call(project, "compare").out
    assert "0.43217 (latest)" in table and "There is no best run" in table and "1 run has not ended yet" in table
    job.terminate()
    done = project.finish(job)
    assert "not checked, eval/loss in runs/a/pytorch.tfevents was 0.43217 at step 20" in done.err
    assert done.one("metric.sample")["points"] == [[step, str(value)] for step, value in POINTS]


@pytest.mark.parametrize(
    ("typed", "table"),
    [
        ("m.json:loss", {"file": "m.json", "key": "loss"}),
        ("/work/out/m.csv: val acc >= .9 <=1", {"file": "out/m.csv", "key": "val acc", "min": 0.9, "max": 1}),
        ("runs/10:30/m.jsonl:acc:top1<=1e-3", {"file": "runs/10:30/m.jsonl", "key": "acc:top1", "max": 0.001}),
        ("runs/10:30/:eval/loss>-1", {"file": "runs/10:30", "key": "eval/loss", "min": math.nextafter(-1, 0)}),
        ("m.json", "is not FILE:KEY"),
        ("m.json:<=1", "is not a key"),
        ("m.json:loss=0.5", "is not a key"),
        ("m.json:loss<=0,5", "is not a number"),
        ("m.json:loss<=nan", "is not a number"),
        ("m.json:loss<=1<=2", "two max bounds"),
        ("m.json:loss>=2<=1", "min above its max"),
        (".git/m.json:loss", "is in .git"),
    ],
)
def test_flag_is_a_file_a_key_and_bounds(typed, table):
    if isinstance(table, dict):
        assert list(flag_layer({"metric": [typed]}, Path("/work"))["contract"]["metric"]) == [table]
    else:
        with pytest.raises(UsageError, match=f"^--metric: .*{table}"):
            flag_layer({"metric": [typed]}, Path("/work"))


def test_bound_that_the_shell_took_for_a_redirection_is_refused(project):
    done = project.execute("sh", "-c", f"{SUPERVISOR} run --metric m.json:acc>=0.9 -- true")
    assert (done.made_run, "--metric 'm.json:acc>=0.9'" in done.err) == (False, True), done
