"""Recognise a project that trains a model, and where its trainer logs a metric, for `supervisor init`."""

import os
import re
from collections.abc import Sequence
from typing import NamedTuple

from ..tree.disk import SafeDisk
from .results import read_text

MAX_SOURCES = 300
LIBRARIES = {
    "trl": "TRL",
    "transformers": "Transformers",
    "lightning": "Lightning",
    "pytorch_lightning": "Lightning",
    "keras": "Keras",
    "tensorflow": "TensorFlow",
    "flax": "JAX",
    "jax": "JAX",
    "torch": "PyTorch",
}
TRAINS = re.compile(r"\.backward\(|Trainer\(|\.fit\(|GradientTape\(|\b(?:value_and_)?grad\(|\btrainer\.train\(")
LIKELY_NAME = re.compile(rb"train|tun(?:e|ing)|sft|dpo|lora")
NOT_A_JOB = re.compile(rb"(?:^|/)(?:tests?/|test_[^/]*\Z|[^/]*_test\.py\Z|conftest\.py\Z)")
# Tools that train from a settings file: a key that only their files have, the tool, and its command.
SETTINGS_TOOLS = (
    (r"^base_model:(?s:.*)^datasets:", "Axolotl", ("axolotl", "train")),
    (r"^finetuning_type:", "LLaMA-Factory", ("llamafactory-cli", "train")),
)


class TrainingJob(NamedTuple):
    """A project's training command, and a guess at its metric."""

    library: str
    command: tuple[str, ...]
    file: str
    key: str
    remark: str  # What the job must do for the metric to be there.


def find_training_job(disk: SafeDisk, paths: Sequence[bytes], python: Sequence[str]) -> TrainingJob | None:
    """Return the likeliest training job among a project's files: first by its name, then the nearest to the root."""
    candidates = [path for path in paths if path.endswith((b".py", b".yml", b".yaml")) and not NOT_A_JOB.search(path)]
    candidates.sort(key=lambda path: (not LIKELY_NAME.search(os.path.basename(path)), path.count(b"/"), len(path)))
    for path in candidates[:MAX_SOURCES]:
        name, source = os.fsdecode(path), read_text(disk, path)
        if not name.endswith(".py"):
            for pattern, tool, command in SETTINGS_TOOLS:
                if re.search(pattern, source, re.MULTILINE):
                    return TrainingJob(tool, (*command, name), *_checkpoint_metric(source))
            continue
        lines = re.findall(r"^[ \t]*(?:from[ \t]+(\w+)|import[ \t]+(.+))", source, re.MULTILINE)
        imported = {word for line in lines for word in re.findall(r"\w+", " ".join(line))}
        library = next((title for module, title in LIBRARIES.items() if module in imported), None)
        # The loop of a script named for training may be in another module.
        if library and (TRAINS.search(source) or re.match(r"(?:train|fine_?tune)", os.path.basename(name))):
            return TrainingJob(library, (*python, name), *_guess_metric(library, source))
    return None


def _literal(source: str, before: str, default: str) -> str:
    """Return the plain name or relative path that follows a pattern in the source, in quotes."""
    match = re.search(rf"""{before}\s*["'](?:\./)?(\w[\w./-]*?)/?["']""", source)
    return match[1] if match and ".." not in match[1] else default


def _checkpoint_metric(source: str) -> tuple[str, str, str]:
    match = re.search(r"""output_dir\s*[=:]\s*(?:["']|(?<=: ))(?:\./)?(\w[\w/-]*?)/?(?:["']|$)""", source, re.MULTILINE)
    remark = (
        "The Trainer writes this file with each checkpoint, and on "
        "trainer.save_state(). Turn on evaluation to get eval_loss."
    )
    return f"{match[1] if match else 'out'}/**/trainer_state.json", "eval_loss", remark


def _guess_metric(library: str, source: str) -> tuple[str, str, str]:
    if library in ("TRL", "Transformers") and "Trainer" in source:
        return _checkpoint_metric(source)
    if library == "Lightning":
        key = _literal(source, r"\.log\((?=\s*.val)", "val_loss")
        if "CSVLogger" in source:
            folder = _literal(source, r"CSVLogger\((?:save_dir=)?", "logs")
            return f"{folder}/**/metrics.csv", key, "Lightning's CSVLogger writes that file."
        return "lightning_logs", key, "Lightning logs there if tensorboard is installed. If not, name its metrics.csv."
    if "CSVLogger" in source:
        return _literal(source, r"CSVLogger\((?:filename=)?", "log.csv"), "val_loss", "CSVLogger writes that file."
    if re.search(r"SummaryWriter\(|create_file_writer\(", source):
        folder = _literal(source, r"(?:SummaryWriter|create_file_writer)\((?:log_?dir=)?", "runs")
        key = _literal(source, r"scalar\((?=\s*.[\w/]*(?:val|test))", _literal(source, r"scalar\(", "loss"))
        return folder, key, "For a folder, the TensorBoard logs in it are read."
    if "wandb.log" in source:
        key = _literal(source, r"wandb\.log\(\{", "loss")
        return "wandb/latest-run/files/wandb-summary.json", key, "wandb writes that file."
    return "out/metrics.json", "loss", "Have the job write its result there, or name its own JSON, CSV or event file."
