import csv
import io
import json
import random

import pytest

from supervisor.contract.figures import Absent, figure
from supervisor.contract.tally import Unusable
from support.cases import writing

METRIC = "[[contract.metric]]\nfile = 'out/m.jsonl'\nkey = 'eval.acc'\nmin = 0.9\nmax = 1\n"
GOOD = '{"eval": {"acc": 0.95}}\n'


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("m.json", '{\n "eval": {\n  "acc": 0.5}}'),
        ("m.json", '{"eval.acc": "5e-1"}'),
        ("m.json", '[{"eval": {"acc": 9}}, {"Eval": {"ACC": 0.5}}]'),
        ("m.jsonl", '{"eval": {"acc": 9}}\n\n{"eval": {"acc": 0.5}}\n\n'),
        ("log", '{"eval": {"acc": 0.5}}'),
        ("m.csv", "step,eval.acc\n1,9\n2,0.5\n,\n\n"),
        ("m.CSV", 'Run 7\n\nstep; Eval.Acc ;note\n1;9;\n2;0,5;"a;\nb"\n'),
        ("m.csv", "sep=,\neval.acc,\n 0.5 ,\n"),
        ("m.tsv", "step\teval.acc\n2\t.5"),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ways_of_writing_one_figure(name, content, encoding):
    assert figure(content.replace("\n", "\r\n").encode(encoding), name, "eval.acc") == 0.5


@pytest.mark.parametrize(
    ("name", "content", "error", "why"),
    [
        ("m.jsonl", '{"acc": 1}\n{"acc": 0.', Unusable, "line 2 is torn"),
        ("m.jsonl", '{"acc"\n{"acc": 1}', Unusable, "torn"),
        ("m.json", '{"acc": 0, "acc": 1}', Unusable, "twice"),
        ("m.json", '{"acc": true}', Unusable, "not a number"),
        ("m.json", "[" * 100_000, Unusable, "nested"),
        ("m.csv", "step,acc,loss\n1,0.9,2\n2,0.9", Unusable, "2 cells and its header has 3"),
        ("m.csv", "step,acc\n1,0,9", Unusable, "3 cells"),
        ("m.csv", "step;acc\n1;1,234", Unusable, "two ways"),
        ("m.csv", "acc\n93%", Unusable, "no unit"),
        ("m.csv", 'acc\n"0.9', Unusable, "torn"),
        ("m.jsonl", '{"acc": 1}\n{"loss": 1}', Absent, 'no "acc"; it has loss'),
        ("m.json", '{"acc": null}', Absent, "no value"),
        ("m.csv", "step,acc\n1,0.9\n2,", Absent, "no value"),
        ("m.csv", "step,accu\n1,1", Absent, 'did you mean "accu"'),
        ("m.csv", "step,acc\n", Absent, "no row"),
        ("m.csv", "\n", Absent, "empty"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_files_that_give_no_figure(name, content, error, why):
    with pytest.raises(error, match=why):
        figure(content.encode(), name, "acc")


@pytest.mark.parametrize("seed", range(20))
def test_last_row_is_read_back_exactly(seed):
    chance = random.Random(seed)
    rows = [
        {"note": "".join(chance.choices('a,;"\n\t é', k=5)), "x": chance.uniform(-9, 9) * 10 ** chance.randint(-20, 20)}
        for _ in range(chance.randint(1, 30))
    ]
    writer = csv.DictWriter(table := io.StringIO(), ["note", "x"], delimiter=chance.choice(",;\t"))
    writer.writeheader()
    writer.writerows(rows)
    assert figure(table.getvalue().encode(), "m.csv", "x") == rows[-1]["x"]
    assert figure("\n".join(map(json.dumps, rows)).encode(), "m.jsonl", "x") == rows[-1]["x"]
    assert figure(json.dumps({"rows": rows}).encode(), "m.json", "rows.0.x") == rows[0]["x"]


@pytest.mark.parametrize(
    ("script", "reasons", "said"),
    [
        (writing({"out/m.jsonl": GOOD.replace("0.95", "0.9")}), [], "eval.acc in out/m.jsonl is 0.9"),
        (writing({"out/m.jsonl": GOOD.replace("0.95", "0.89")}), ["metric-out-of-bounds"], "below 0.9"),
        (writing({"out/m.jsonl": GOOD.replace("0.95", "95")}), ["metric-out-of-bounds"], "above 1"),
        (writing({"out/m.jsonl": GOOD.replace("0.95", "NaN")}), ["metric-out-of-bounds"], "not a finite number"),
        (writing({"out/m.jsonl": GOOD[:-4]}), ["metric-unusable"], "torn"),
        (writing({"out/m.jsonl": GOOD * 2}) + "; exit 1", ["agent-failed"], "had to exit 0"),
        ("touch out/m.jsonl", ["metric-stale"], "not written by this run's agent"),
        ("echo >> out/m.jsonl", ["metric-stale"], "no row"),
        ("rm out/m.jsonl", ["metric-missing"], "missing"),
        ("mv out/m.jsonl old; ln -s ../old out/m.jsonl", ["metric-unusable"], "is a link"),
    ],
)
def test_metric_must_be_this_runs_and_within_bounds(project, script, reasons, said):
    project.write("out/m.jsonl", GOOD)
    done = project.run(script, *project.policy("record.ignore = 'out/'\n" + METRIC))
    assert (project.reasons(done), said in done.err) == (reasons, True), done
    assert done.code == (0 if not reasons else 2 if reasons == ["metric-unusable"] else 1)


def test_check_cannot_write_the_metric_for_the_agent(project):
    done = project.run("true", *project.policy(METRIC), "--contract", writing({"out/m.jsonl": GOOD}))
    assert project.reasons(done) == ["metric-missing"]
    assert project.cli("verify", "last", "--require", "failed").code == 0
