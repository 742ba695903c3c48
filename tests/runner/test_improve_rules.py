"""The rules of `--improve` and of giving up that need no run: noise, figures, the evaluator's files, instructions."""

import json
import random
from hashlib import sha256

import pytest

from supervisor.contract.commands import expand
from supervisor.contract.evaluator_files import EvaluatorFiles
from supervisor.contract.figure import printed_figures
from supervisor.contract.yardstick import Changes
from supervisor.errors import UsageError
from supervisor.gitignore import Patterns
from supervisor.outcome import noise
from supervisor.outcome.ranking import parse_goal
from supervisor.policy.schema import CheckSpec, ContractPolicy
from supervisor.policy.secrets import SecretMask
from supervisor.recording.output import OutputLog
from supervisor.runner.give_up import HOW_TO_GIVE_UP, read_reason
from supervisor.runner.instructions import with_instructions
from supervisor.tree.tree import Version


@pytest.mark.parametrize(
    ("t", "freedom", "tail"), [(6.314, 1, 0.05), (6.965, 2, 0.01), (2.571, 5, 0.025), (4.144, 10, 0.001)]
)
def test_t_distribution_agrees_with_the_printed_tables(t, freedom, tail):
    assert noise.student_tail(t, freedom) == pytest.approx(tail, rel=0.002)


def test_steady_evaluator_costs_two_more_runs_for_a_gain_and_none_for_a_loss():
    assert noise.measure(0.1, iter([0.1, 0.1]).__next__) == [0.1] * 3
    rule = noise.NoiseRule("max", 100)
    assert rule.compare([0.1] * 3, 0.1, iter([]).__next__).result == "not-better"
    assert rule.compare([0.1] * 3, 0.1000001, iter([0.1000001] * 2).__next__).result == "better"
    assert rule.compare([0.1] * 3, 0.2, iter([0.1] * 2).__next__).result == "within-noise"
    assert rule.compare([0.1] * 3, 0.2, iter([0.2, 0.2, 0.1, 0.1, 0.2, 0.1]).__next__).result == "within-noise"


def test_luck_is_seldom_kept_and_a_real_gain_nearly_always():
    rng = random.Random(1)

    def kept(gain):
        best = noise.measure(rng.gauss(0, 1), lambda: rng.gauss(0, 1))
        return noise.NoiseRule("min", 5).compare(best, rng.gauss(-gain, 1), lambda: rng.gauss(-gain, 1))[1] == "better"

    assert sum(kept(0) for _ in range(500)) <= 4
    assert sum(kept(4) for _ in range(100)) >= 97


def test_printed_figure_is_found_in_the_usual_forms_and_only_under_its_own_name():
    rng = random.Random(2)
    forms = ["loss: {}", "step 3 loss={} acc=1", '{{"n": 1, "loss": {}}}', "loss\t{}", "\x1b[1mloss\x1b[0m = {} nats"]
    forms += ["{{'loss': np.float32({})}}", "10%\rloss:   {}\r"]
    others = ["val_loss: 7", "loss_std: 7", "train/loss=7", "the loss 7 times over is bad", "loss: unknown", "loss"]
    for _ in range(200):
        value = rng.choice([rng.randrange(10**6), rng.uniform(-9, 9), rng.random() * 1e-9])
        lines = [rng.choice(forms).format(value), *rng.sample(others, 3)]
        assert printed_figures("\n".join(rng.sample(lines, 4)), "loss") == [value], lines
    assert printed_figures("rate: 1,234.5/s", "rate") == [1234.5]


def test_goal_has_a_direction_and_a_check():
    def parse(typed, checks=({"run": "true"},)):
        return parse_goal(ContractPolicy.model_validate({"improve": typed, "check": checks}))

    assert parse("val_bpb") == ("val_bpb", "min", None)
    assert parse("./out/e.json:loss:higher") == ("loss", "max", "out/e.json")
    for typed, says in {"score": "score:min or", "loss:best": "is not KEY", "../e.json:loss": "within"}.items():
        with pytest.raises(UsageError, match=says):
            parse(typed)
    with pytest.raises(UsageError, match="needs a check"):
        parse("loss", ())


def test_evaluators_own_files_are_told_from_the_work():
    class Store(dict):
        def read(self, digest, _):
            return self[digest]

        def tree(self, files):
            self.update({sha256(text).hexdigest(): text for text in files.values()})
            return {p.encode(): Version(sha256(t).hexdigest(), len(t), "file", 0o644, True) for p, t in files.items()}

    source = b"""import json, net\nfrom prepare import evaluate_bpb\nfrom lib.metrics import f1
open("config.json"), open("cases.bin"), open("data/val.csv"), open("model.pt")"""
    own = ["measure.py", "prepare.py", "lib/metrics.py", "cases.bin", "data/val.csv"]
    work = ["net.py", "config.json", "model.pt", "README.md", "tests/test_net.py", "data/train.csv"]
    start = dict.fromkeys([*own, *work], b"1") | {"measure.py": source, "net.py": b'open("data/val.csv")'}
    end = dict.fromkeys([*start, "json.py", "sitecustomize.py", "helper.py"], b"2")
    store, expansion = Store(), expand("python measure.py", start.get)
    changes = Changes(store, store.tree(start), store.tree(end))

    def edited(**keys):
        return set(EvaluatorFiles(changes, CheckSpec(run="x", **keys), expansion, (), (), Patterns(())).edited([]))

    assert edited() == {*own, "json.py", "sitecustomize.py"}
    assert edited() - edited(allow_edited=["prepare.py"]) == {"prepare.py"}


@pytest.mark.parametrize(
    ("typed", "started"),
    [
        ("claude -p go", "claude -p go --append-system-prompt SAY"),
        ("npx @anthropic-ai/claude-code --append-system-prompt=own -- go", None),
        ("claude mcp list", "claude mcp list"),
        ("claude --version", "claude --version"),
        ("gemini -p go --yolo", "gemini -p go\n\nSAY --yolo"),
        ("python -m aider -m go", "python -m aider -m go\n\nSAY"),
        ("mini -y --task=go", "mini -y --task=go\n\nSAY"),
        ("opencode run go", "opencode run SAY\n\n go"),
        ("codex exec -c a=1 go", 'codex exec -c developer_instructions="own\\n\\nSAY" -c a=1 go'),
        ("python train.py -p 1 -m x", "python train.py -p 1 -m x"),
    ],
)
def test_known_agent_gets_the_instructions_beside_the_users_own(typed, started, tmp_path, monkeypatch):
    monkeypatch.setenv("CODEX_HOME", str(tmp_path))
    (tmp_path / "config.toml").write_text(f"developer_instructions = {json.dumps('own')}")
    expected = started or typed.replace("=own", "=own\n\nSAY")
    assert with_instructions(typed.split(), "SAY") == expected.split(" ")


def test_only_this_attempts_own_line_or_file_gives_up(tmp_path):
    (tmp_path / "t").mkdir()
    output = OutputLog(tmp_path / "output.log", SecretMask(()))
    output.add(None, HOW_TO_GIVE_UP.replace(" ", "\n").partition("and\ngives")[0].encode())
    assert read_reason(tmp_path, output, 0) is None
    output.add(None, b"\n**SUPERVISOR-GIVE-UP:** the data is missing\nTokens: 9\n")
    assert read_reason(tmp_path, output, 0) == "the data is missing"
    output.add(None, b"**SUPERVISOR-GIVE-UP:**\n\nthe tests contradict\nthe spec\n")
    assert read_reason(tmp_path, output, 0) == "the tests contradict\nthe spec"
    output.add(None, b"SUPERVISOR-GIVE-UP: no data\n" + b"a long line of statistics " * 1000)
    assert read_reason(tmp_path, output, 0) == "no data"
    assert read_reason(tmp_path, output, output.size) is None
    (tmp_path / "t/supervisor-give-up.txt").symlink_to(tmp_path / "output.log")
    assert read_reason(tmp_path, output, output.size) == "it gave no reason"
    output.close()
