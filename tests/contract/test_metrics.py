import json

import pytest

from support.cases import write_script

GOOD, BAD, TRAINING = '{"acc": 0.95}\n', '{"acc": 0.5}\n', '{"loss": 1}\n'
APPEND_TRAINING = """echo '{"loss": 1}' >> """


def metric(project, file, *more):
    table = f"[[contract.metric]]\nfile = '{file}'\nkey = 'acc'\nmin = 0.9\nmax = 1\n"
    return project.policy("\n".join(["record.ignore = ['out/', 'wandb/']", *more, table]))


def result(done):
    last = done.data("metric.result")[-1]
    return last["code"], last["file"]


@pytest.mark.parametrize(
    ("script", "reasons", "said"),
    [
        (write_script({"out/m.jsonl": '{"acc": 0.9}\n' + TRAINING}), [], "acc in out/m.jsonl is 0.9"),
        (write_script({"out/m.jsonl": GOOD}), [], "is 0.95"),
        (write_script({"out/m.jsonl": BAD}), ["metric-out-of-bounds"], "below 0.9"),
        (write_script({"out/m.jsonl": '{"acc": 95}'}), ["metric-out-of-bounds"], "above 1"),
        (write_script({"out/m.jsonl": GOOD + '{"acc": NaN}'}), ["metric-out-of-bounds"], "not a finite number"),
        (write_script({"out/m.jsonl": GOOD * 2 + '{"loss": NaN}'}), ["metric-diverged"], "loss ended as NaN"),
        (write_script({"out/m.jsonl": GOOD + '{"acc": null}'}), ["metric-missing"], "empty or null"),
        (write_script({"out/m.jsonl": GOOD[:-4]}), ["metric-unusable"], "cut off"),
        (write_script({"out/m.jsonl": GOOD * 2}) + "; exit 1", ["agent-failed"], "count only if the job exits 0"),
        ("touch out/m.jsonl", ["metric-stale"], "not written by this run"),
        (APPEND_TRAINING + "out/m.jsonl", ["metric-stale"], "wrote no new value"),
        ("rm out/m.jsonl; mkfifo out/m.jsonl", ["metric-missing"], "missing"),
    ],
)
def test_metric_must_be_this_runs_and_within_bounds(project, script, reasons, said):
    project.write("out/m.jsonl", GOOD)
    done = project.run(script, *metric(project, "out/m.jsonl"))
    assert (project.reasons(done), said in done.err) == (reasons, True), done
    assert done.code == (0 if not reasons else 2 if reasons == ["metric-unusable"] else 1)


def test_check_cannot_write_the_metric_for_the_agent(project):
    done = project.run("true", *metric(project, "out/m.jsonl"), "--contract", write_script({"out/m.jsonl": GOOD}))
    assert project.reasons(done) == ["metric-missing"]
    assert project.cli("verify", "last", "--require", "failed").code == 0


def test_row_that_a_check_added_does_not_pass_the_next_attempt(project):
    check = f"echo '{GOOD.strip()}' >> m.jsonl"
    done = project.run(APPEND_TRAINING + "m.jsonl", *metric(project, "m.jsonl"), "--contract", check, "--attempts", "2")
    assert [data["code"] for data in done.data("metric.result")] == ["metric-missing", "metric-stale"]


def test_run_resumed_from_a_checkpoint_must_evaluate_again(project):
    def state(*rows):
        return json.dumps({"log_history": [{"acc": 0.95, "step": 1}, *rows]}, indent=2)

    project.write("out/checkpoint-1/trainer_state.json", state())
    flags = metric(project, "out/trainer_state.json")
    done = project.run(write_script({"out/trainer_state.json": state({"train_loss": 1})}), *flags)
    assert (result(done)[0], "out/checkpoint-1/trainer_state.json" in done.err) == ("metric-stale", True), done
    assert project.run(write_script({"out/trainer_state.json": state({"acc": 0.95, "step": 2})}), *flags).code == 0


@pytest.mark.parametrize(
    ("script", "expected"),
    [
        (write_script({"out/v9/m.jsonl": GOOD, "out/v10/m.jsonl": BAD}), ("metric-out-of-bounds", "out/v10/m.jsonl")),
        (write_script({"out/v1/m.jsonl": GOOD, "out/v2/m.jsonl": TRAINING}), (None, "out/v1/m.jsonl")),
        (write_script({"out/v1/m.jsonl": TRAINING}), ("metric-missing", "out/v1/m.jsonl")),
        ("touch out/v99/m.jsonl", ("metric-stale", "out/*/m.jsonl")),
    ],
)
def test_pattern_takes_the_last_file_that_this_run_wrote_with_the_key(project, script, expected):
    project.write("out/v99/m.jsonl", '{"acc": 1}')
    assert result(project.run(script, *metric(project, "out/*/m.jsonl"))) == expected


@pytest.mark.parametrize(
    ("script", "code"),
    [
        (write_script({"wandb/new/m.jsonl": GOOD}) + "; ln -sfn new wandb/latest-run", None),
        ("true", "metric-stale"),
        ("ln -sfn older wandb/latest-run", "metric-stale"),
        ("ln -sfn older wandb/latest-run; " + APPEND_TRAINING + "wandb/older/m.jsonl", "metric-stale"),
    ],
)
def test_link_counts_only_if_it_leads_to_this_runs_value(project, script, code):
    project.write("wandb/old/m.jsonl", GOOD)
    project.write("wandb/older/m.jsonl", '{"acc": 1}\n')
    (project.root / "wandb/latest-run").symlink_to("old")
    assert result(project.run(script, *metric(project, "wandb/latest-run/m.jsonl")))[0] == code


def test_metric_is_read_from_a_granted_folder(project):
    log = project.outside / "m.jsonl"
    flags = ("--allow-write", project.outside, *metric(project, "../outside/**/m.jsonl"))
    scripts = [write_script({str(log): GOOD}), f"touch {log}", APPEND_TRAINING + str(log)]
    assert [result(project.run(script, *flags))[0] for script in scripts] == [None, "metric-stale", "metric-stale"]
