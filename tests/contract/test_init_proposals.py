"""The checks that `supervisor init` proposes."""

import shlex

import pytest

from supervisor.contract import init


def test_test_folder_with_a_space_is_quoted(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))  # Without pytest, unittest is proposed.
    (tmp_path / "unit tests").mkdir()
    (tmp_path / "unit tests/test_a.py").write_text("import unittest\n")
    (proposal,) = init.propose_checks(tmp_path)
    assert shlex.split(proposal.run)[-2:] == ["-s", "unit tests"]


@pytest.mark.parametrize(
    ("name", "source", "metric"),
    [
        ("train.py", "import os, torch\n", "out/metrics.json:loss"),
        (
            "src/run.py",
            "from trl import SFTTrainer\nSFTTrainer(output_dir='./sft/')",
            "sft/**/trainer_state.json:eval_loss",
        ),
        ("main.py", "import lightning\nself.log('loss')\nself.log('val_f1')\nTrainer()", "lightning_logs:val_f1"),
        ("fit.py", "import keras\nmodel.fit(callbacks=[CSVLogger('h.csv')])", "h.csv:val_loss"),
        ("a.py", "import torch\nSummaryWriter('tb').add_scalar('eval/acc', 1)\nx.backward()", "tb:eval/acc"),
        ("qlora.yml", "base_model: m\ndatasets: []\noutput_dir: ./o\n", "o/**/trainer_state.json:eval_loss"),
        ("serve.py", "import torch\nmodel.eval()\n", None),
        ("train.py", "print('the 8:15 to Leeds')\n", None),
        ("tests/helper.py", "import torch\nloss.backward()\n", None),
    ],
)
def test_training_project_is_recognised_with_its_metric(tmp_path, name, source, metric):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(source)
    job = init.propose_training_job(tmp_path)
    assert (job and f"{job.file}:{job.key}") == metric
