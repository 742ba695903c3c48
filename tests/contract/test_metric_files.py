"""Reading a metric's last value from JSON, JSON Lines and CSV files."""

import csv
import io
import json
import math
import random
import tracemalloc

import pytest

from supervisor import limits
from supervisor.contract import metric_files, metric_json
from supervisor.contract.metric_files import read_last_value
from supervisor.contract.metric_rows import KeyMissing
from supervisor.contract.results import Unusable

NAN = math.nan
LIGHTNING = "epoch,lr-Adam,step,train_loss,acc\n,0.1,0,,\n0,,9,,0.7\n0,,9,0.4,\n,0.1,10,,\n1,,19,,0.5\n"
EVERY_SECOND_EPOCH = "epoch,loss,acc\n0,3,NA\n1,2,0.4\n2,1,NA\n3,1,0.5\n"


def set_block_size(monkeypatch, size):
    for module in (metric_files, metric_json):
        monkeypatch.setattr(module, "BLOCK_BYTES", size)


def read(name, content, key="acc"):
    return read_last_value(io.BytesIO(content if isinstance(content, bytes) else content.encode()), name, key)


def json_lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def trainer_state(*rows):
    return json.dumps({"best_metric": None, "log_history": rows, "max_steps": 9}, indent=2)


def short_id(value):
    return str(value)[-24:]


@pytest.mark.parametrize(
    ("name", "content", "key"),
    [
        ("m.json", '{\n "eval": {\n  "acc": 0.5}}', "eval.acc"),
        ("m.json", '{"eval.acc": "5e-1", "eval": {"acc": 9}}', "eval.acc"),
        ("m.json", '[{"eval": {"acc": 9}}, {"Eval": {"ACC": 0.5}}, {"eval": {}}]', "eval.acc"),
        ("m.json", '{"acc": 9}{"acc": 0.5}', "acc"),
        ("m.json", '{"loss": [2, 1], "acc": [9, 0.5]}', "acc.-1"),
        ("m.json", '{"acc": 0.5, "history": [{"acc": 9}]}', "acc"),
        ("m.json", trainer_state({"acc": 9}, {"acc": 0.5}, {"train_loss": 1}), "acc"),
        ("m.json", trainer_state({"acc": 9}, {"acc": 0.5}, {"train_loss": 1}), "log_history.-1.acc"),
        ("m.json", trainer_state({"acc": 9}, {"acc": 0.5}, {"train_loss": 1}), "log_history.acc"),
        ("m.json", trainer_state({"acc": 0.5}, {"acc": 9}), "log_history.-2.acc"),
        ("m.json", trainer_state({"acc": 0.5}, {"loss": 2, "grad_norm": math.inf}), "acc"),
        ("m.jsonl", json_lines({"acc": NAN}, {"acc": 0.5, "loss": None}, {"loss": NAN}, {"loss": 1}), "acc"),
        ("m.jsonl", json_lines({"acc": 0.5}, {"seconds": 9, "classes": [{"acc": 9}]}) + "\n", "acc"),
        ("m.jsonl", '{"acc": 9}\n{"acc": 0.\n{"acc": 0.5}', "acc"),
        ("log", '{"acc": 0.5}', "acc"),
        ("m.CSV", 'Run 7\n\nstep; Eval.Acc ;note\n1;9;\n2;0,5;"a;\nb"\n', "eval.acc"),
        ("m.csv", "sep=,\nacc,\n 0.5 ,\n\n", "acc"),
        ("m.tsv", "step\tacc\n2\t.5", "acc"),
        ("m.csv", "     epoch,   metrics/mAP50(B)\n         1,    0.5\n", "metrics/mAP50(B)"),
        ("m.csv", LIGHTNING + "1,,19,0.2,\n,0.1,20,,\n", "acc"),
        ("m.csv", EVERY_SECOND_EPOCH + "4,1,NA\n", "acc"),
        ("m.csv", "step,acc\n1,9\n2\nacc,loss,step\n0.5,1,3\n# done\n", "acc"),
        ("m.csv", "step,acc,monitor\n1,0.5,acc\n", "acc"),
        ("m.csv", "step,acc\n1,9\n2,0.5\nTotal,9.5\n", "acc"),
        ("m.csv", "class,acc\ncat,9\ntotal,0.5\n", "acc"),
        ("m.csv", "step,acc\n1,0.4\n2,0.5\n,\n,\n", "acc"),
    ],
    ids=short_id,
)
def test_last_value_is_found(name, content, key):
    for saved in (content.encode(), content.replace("\n", "\r\n").encode("utf-8-sig")):
        last = read(name, saved, key)
        assert (last.number, last.diverged) == (0.5, None)


@pytest.mark.parametrize(
    ("name", "content", "why"),
    [
        ("m.csv", "loss,acc\n2,0.4\n1,0.5\n,\n,\n", "line 5"),
        ("m.csv", 'acc\n0.5\n""\n', "line 3"),
        ("m.csv", ",loss,acc\n0,2,0.4\n1,1,0.5\n2,,\n", "line 4"),
        ("m.csv", "epoch,loss,acc\n0,2,0.4\n1,1,0.5\n2,1,\n", "line 4"),
        ("m.csv", "epoch,loss,acc\n0,2,\n1,2,0.4\n2,1,0.5\n3,1,\n", "line 5"),
        ("m.csv", "epoch,lr,acc\n0,1,0.4\n1,1,\n2,1,0.5\n3,1,\n", "line 5"),
        ("m.csv", EVERY_SECOND_EPOCH + "4,1,NA\n5,1,NA\n", "line 7"),
        ("m.csv", LIGHTNING + "2,,29,,\n2,,29,0.2,\n", "line 7"),
        ("m.csv", LIGHTNING + "1,,19,nan,\n", "train_loss"),
        ("m.csv", "loss,acc\ninf,0.5\n", "loss"),
        ("m.jsonl", json_lines({"acc": 0.5}, {"loss": 1}, {"train": {"loss": NAN}}, {"seconds": 1}), "train.loss"),
        ("m.jsonl", json_lines({"acc": 0.5}, {"loss": None}), "loss"),
        ("m.json", '{"acc": 0.5, "train/loss": "NaN"}', "train/loss"),
        ("m.json", trainer_state({"acc": 0.5}, {"loss": 0.0, "grad_norm": NAN}, {"train_loss": 1}), "loss"),
    ],
    ids=short_id,
)
def test_divergence_after_the_last_value_is_noticed(name, content, why):
    assert why in read(name, content).diverged


@pytest.mark.parametrize(
    ("name", "content"), [("m.jsonl", json_lines({"acc": 1}, {"acc": None})), ("m.csv", "step,acc\n1,\n2,\n")]
)
def test_empty_value_is_not_replaced_by_an_earlier_one(name, content):
    assert read(name, content).number is None


@pytest.mark.parametrize(
    ("name", "content", "error", "why"),
    [
        ("m.jsonl", '{"acc": 1}\n{"acc": 0.', Unusable, "cut off"),
        ("m.json", '{\n"acc"\n{"acc": 1}', Unusable, "line 3 is cut off"),
        ("m.json", '{"acc": 0, "acc": 1}', Unusable, "twice"),
        ("m.json", '{"acc": true}', Unusable, "not a number"),
        ("m.json", '{"acc": [1]}', Unusable, 'add ".-1"'),
        ("m.json", "[" * 100_000, Unusable, "nested"),
        ("m.json", '{"acc": 1}'.encode("utf-16"), Unusable, "not UTF-8"),
        ("m.csv", "step,acc,loss\n1,0.9,2\n2,0.9", Unusable, "line 3 has 2 cells and the header has 3"),
        ("m.csv", "step,acc\n1,0,9", Unusable, "3 cells"),
        ("m.csv", "acc,acc\n1,2", Unusable, "twice"),
        ("m.csv", "step;acc\n1;1,234", Unusable, "is ambiguous"),
        ("m.csv", "acc\n93%", Unusable, "no unit"),
        ("m.csv", 'acc\n"0.9', Unusable, "cut off"),
        ("m.jsonl", json_lines({"step": 1}, {"loss": 1}), KeyMissing, 'no "acc"; it has loss, step'),
        ("m.json", trainer_state({"accu": 1}, {"train_loss": 1}), KeyMissing, 'did you mean "accu"'),
        ("m.json", '{"classes": [{"acc": 1}]}', KeyMissing, "it has classes"),
        ("m.csv", "step,accu\n1,1", KeyMissing, 'did you mean "accu"'),
        ("m.csv", 'step,"acc\n(top 1)"\n1,0.5\n', KeyMissing, 'no "acc"'),
        ("m.csv", "step,acc\n", KeyMissing, "no row"),
        ("m.csv", "\n", KeyMissing, "empty"),
    ],
    ids=short_id,
)
def test_file_without_a_value_is_explained(name, content, error, why):
    with pytest.raises(error, match=why):
        read(name, content)


@pytest.mark.parametrize(
    ("name", "before", "after", "inherited"),
    [
        ("m.jsonl", json_lines({"acc": 1}), json_lines({"acc": 1}, {"loss": 1}), True),
        ("m.jsonl", json_lines({"acc": 1}), json_lines({"acc": 1}) + "\n", True),
        ("m.jsonl", json_lines({"acc": 1}), json_lines({"acc": 1}, {"acc": 1}), False),
        ("m.jsonl", json_lines({"acc": 1}, {"seconds": 9}), json_lines({"acc": 1}, {"seconds": 10}), False),
        (
            "m.json",
            trainer_state({"acc": 1}, {"train_loss": 1}),
            trainer_state({"acc": 1}, {"loss": 1}, {"train_loss": 2}),
            True,
        ),
        ("m.json", '{"acc": [0, 1]}', '{"acc": [0.5, 1]}', False),
        ("m.csv", "step,acc\n1,1\n", "acc,loss,step\n1,,1\n,3,2\n", True),
        ("m.csv", "step,acc\n1,1\n", "step,acc\n1,1\nstep,acc\n", True),
        ("m.csv", "step,acc\n1,1\n", "step,acc\n1,1\n", False),
    ],
    ids=short_id,
)
def test_resumed_log_is_distinguished_from_a_repeated_run(name, before, after, inherited):
    key = "acc.-1" if "[0" in before else "acc"
    assert read(name, after, key).is_inherited_from(read(name, before, key)) == inherited


def in_each_format(rows, delimiter=","):
    """Return the same rows as CSV, JSON Lines and a Hugging Face trainer state, each with a file name."""
    writer = csv.DictWriter(table := io.StringIO(), ["step", "note", "loss", "acc"], delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return [("m.csv", table.getvalue()), ("m.jsonl", json_lines(*rows)), ("m.json", trainer_state(*rows))]


def random_rows(rng):
    def row(step, column):
        note = "n" + "".join(rng.choices('a,;"\n\t é{[', k=5))
        return {"step": step, "note": note, column: rng.uniform(-9, 9) * 10 ** rng.randint(-20, 20)}

    return [row(step, rng.choice(["acc", "loss"]) if step else "acc") for step in range(rng.randint(1, 30))]


@pytest.mark.parametrize("seed", range(30))
def test_sparse_log_is_read_back_exactly_with_any_block_size(seed, monkeypatch):
    rng = random.Random(seed)
    rows = random_rows(rng)
    set_block_size(monkeypatch, rng.randint(32, 300))
    at = max(at for at, row in enumerate(rows) if "acc" in row)
    for name, content in in_each_format(rows, rng.choice(",;\t")):
        last = read(name, content)
        assert (last.number, last.diverged, last.rows_after) == (rows[at]["acc"], None, len(rows) - 1 - at), name
    assert read("m.json", trainer_state(*rows), "log_history.0.acc").number == rows[0]["acc"]


@pytest.mark.parametrize("seed", range(10))
def test_damaged_file_gives_a_value_or_an_explanation(seed, monkeypatch):
    rng = random.Random(seed)
    set_block_size(monkeypatch, 64)
    for name, content in in_each_format(random_rows(rng)) * 30:
        data = bytearray(content.encode())
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(data) + 1)
            data[at : at + rng.choice([0, 1, 9, 999])] = rng.choices(b'{}[]",:\n\r\0\xff\\ 1', k=rng.randint(0, 2))
        try:
            assert isinstance(read(name, bytes(data)).number, float | None)
        except (Unusable, KeyMissing) as error:
            assert str(error)


def test_memory_does_not_grow_with_the_log(monkeypatch):
    set_block_size(monkeypatch, 4096)
    rows = [{"step": 0, "acc": 0.5}, *({"step": step, "note": "x" * 500, "loss": 1} for step in range(4000))]
    for name, content in in_each_format(rows):
        file = io.BytesIO(content.encode())
        tracemalloc.start()
        try:
            number, peak = read_last_value(file, name, "acc").number, tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert (number, peak < len(content) / 10) == (0.5, True), (name, peak)


def test_row_past_the_limit_is_refused(monkeypatch):
    set_block_size(monkeypatch, 64)
    monkeypatch.setattr(limits, "MAX_METRIC_ROW_BYTES", 200_000)
    for name, content in in_each_format([{"acc": 1}, {"note": "x" * 500_000}]):
        with pytest.raises(Unusable, match="a row of more than"):
            read(name, content)
