"""The command `compare`."""

import csv
import io

import pytest

import supervisor
from supervisor.outcome.metrics import MetricValue
from supervisor.outcome.ranking import better_direction
from supervisor.runs.arguments import differing_arguments
from support.inprocess import call

TRAIN = """echo "{\\"loss\\": $2, \\"score\\": $2}" > m.json; [ $2 != 0.1 ] || { echo 'OSError: no data'; exit 1; }"""


def test_sweep_is_ranked_and_only_a_run_that_passed_is_best(project, monkeypatch):
    project.write("train.sh", TRAIN)
    flags = ("--metric", "m.json:loss<0.9", "--metric", "m.json:score")
    runs = {lr: project.run(["sh", "train.sh", "--lr", lr], *flags) for lr in ("0.9", "0.1", "NaN", "0.3")}
    assert "it is not below 0.9" in runs["0.9"].err
    crashed = runs["0.1"].err
    assert "the job failed with exit status 1" in crashed and "| OSError: no data" in crashed
    assert "agent" not in crashed and crashed.endswith(f"supervisor logs {runs['0.1'].id}\n")
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    argv = ["sh", "train.sh", "--lr", "0.5", "--note[/b]==1+1;@x\x1b"]
    last = supervisor.run(argv, workspace=project.root, metric=["m.json:loss", "m.json:score"])
    assert last.report["metrics"]["loss"]["value"] == 0.5
    assert [row["metrics"]["loss"]["value"] for row in call(project, "ps", "--json").json] == [0.9, 0.1, None, 0.3, 0.5]

    def ranked(*arguments):
        found = call(project, "compare", "--json", *arguments).json
        rates = {run["run"]: run["arguments"]["lr"] for run in found["runs"]}
        return rates.get(found["best"]), " ".join(rates.values())

    assert ranked() == ("0.3", "0.3 0.5 0.1 0.9 NaN")
    assert ranked("--sort", "loss:max") == ("0.5", "0.5 0.3 0.9 0.1 NaN")
    assert ranked("--sort", "lr:max") == ("0.3", "0.9 0.5 0.3 0.1 NaN")
    assert ranked("--sort", "score")[0] is None
    assert ranked(runs["0.1"].id, runs["NaN"].id, runs["NaN"].id) == (None, "0.1 NaN")
    assert "--sort score:min or --sort score:max" in call(project, "compare", "--sort", "score").out
    assert "Choose from loss, score, lr" in call(project, "compare", "--sort", "los").err
    assert 'no group "sweep"' in call(project, "compare", "--group", "sweep").err

    table = call(project, "compare").out
    assert table.split("\n")[0].split() == ["RUN", "STATE", "lr", "note[/b]", "loss", "score", "TIME"]
    assert f"Best: {runs['0.3'].id}, with the lowest loss, 0.3." in table and "\x1b" not in table
    rows = list(csv.DictReader(io.StringIO(call(project, "compare", "--csv").out)))
    assert (rows[0]["best"], rows[0]["loss"], rows[1]["note[/b]"]) == ("yes", "0.3", r"'=1+1;'@x\x1b")


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ("python t.py --lr 1 --seed 0", "python t.py --seed=0 --lr=2", {"lr": ("1", "2")}),
        ("python t.py --fp16 --shift -1", "python t.py --shift -.5", {"fp16": ("yes", None), "shift": ("-1", "-.5")}),
        ("env LR=1 python t.py +opt.wd=0", "env LR=2 python t.py opt.wd=0", {"LR": ("1", "2")}),
        ("torchrun --nproc 2 a.py x", "torchrun --nproc 2 b.py x", {"arg1": ("a.py", "b.py")}),
        ("python t.py --cfg a.py --dims 1 2", "python t.py --cfg b.py --dims 1 2", {"cfg": ("a.py", "b.py")}),
        ("true", "cp a b c", {"program": ("true", "cp a b c")}),
        ("t --dims 1 2", "t --dims 1 --dims 3", {"dims": ("1 2", "1 3")}),
        (["sh", "-c", "t --lr 1 && u"], ["bash", "-ec", "t --lr '2' && u"], {"lr": ("1", "2")}),
    ],
)
def test_only_the_arguments_that_differ_are_listed(first, second, expected):
    ours, theirs = differing_arguments([it.split() if isinstance(it, str) else it for it in (first, second)])
    assert {name: (ours[name], theirs[name]) for name in ours} == expected


def test_direction_comes_from_the_name_or_else_from_the_bound():
    def direction(key, low=None, high=None):
        return better_direction(key, [MetricValue(key, "m.json", 1, "passed", None, low, high)])

    assert {direction(key, 0) for key in ("eval/loss", "valLoss", "WER", "test_rmse", "val_mae")} == {"min"}
    assert {direction(key, None, 1) for key in ("val_acc", "eval_f1", "mAP", "rougeL", "samples_per_second")} == {"max"}
    assert [direction("power", *bounds) for bounds in ((), (0, 1), (0,), (None, 1))] == [None, None, "max", "min"]
    assert [direction("test_neg_mean_squared_error", *bounds) for bounds in ((), (-2,))] == [None, "max"]
