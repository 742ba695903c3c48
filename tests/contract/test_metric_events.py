"""Reading a metric from TensorBoard's event files."""

import io
import math
import random
import struct
from pathlib import Path

import pytest

from supervisor import limits
from supervisor.contract.event_files import masked_crc32c
from supervisor.contract.metric_files import read_last_value
from supervisor.contract.metric_rows import KeyMissing
from supervisor.contract.results import Unusable

SAMPLES = Path(__file__).parent / "event_files"
WRITERS = ("pytorch", "tensorboardx", "tensorflow")


def sample(writer):
    return (SAMPLES / f"{writer}.tfevents").read_bytes()


def read(content, key="eval/loss"):
    return read_last_value(io.BytesIO(content), "events", key)


def record(data):
    length = struct.pack("<Q", len(data))
    return length + struct.pack("<I", masked_crc32c(length)) + data + struct.pack("<I", masked_crc32c(data))


def event(step, tag, number):
    value = bytes([0x0A, len(tag)]) + tag.encode() + b"\x15" + struct.pack("<f", number)
    return record(bytes([0x10, step, 0x2A, len(value) + 2, 0x0A, len(value)]) + value)


@pytest.mark.parametrize(
    ("writer", "values"),
    [
        ("pytorch", {"double": 0.1, "float": 0.1, "zero": 0}),
        ("tensorboardx", {"zero": 0, "Train/Loss": 1.43217}),
        ("tensorflow", {"double": 0.1, "int": -3, "half": 0.5, "bfloat": 0.5}),
    ],
)
def test_scalars_of_a_real_writer_are_read_as_they_were_logged(writer, values):
    values = values | {"eval/loss": 0.43217}
    assert {key: read(sample(writer), key).number for key in values} == values
    assert read(sample(writer)).diverged is None
    with pytest.raises(Unusable, match="not a scalar"):
        read(sample(writer), "weights")
    with pytest.raises(KeyMissing, match='did you mean "eval/loss"'):
        read(sample(writer), "eval_loss")


@pytest.mark.parametrize(
    ("later", "diverged"),
    [
        ([(30, "train/loss", math.nan)], True),
        ([(30, "train/loss", 0), (30, "train/grad_norm", math.nan)], True),
        ([(30, "train/loss", math.inf), (40, "train/loss", 1)], False),
        ([(30, "train/loss", 0), (30, "train/grad_norm", 1)], False),
        ([(30, "train/loss", math.nan), (30, "eval/loss", 1)], True),
        ([(30, "train/loss", math.nan), (40, "eval/loss", 1)], False),
    ],
)
def test_loss_that_ends_as_nan_is_a_divergence(later, diverged):
    assert bool(read(sample("pytorch") + b"".join(event(*row) for row in later)).diverged) == diverged


def test_event_too_large_to_hold_is_passed_over(monkeypatch):
    monkeypatch.setattr(limits, "MAX_METRIC_ROW_BYTES", 200)
    assert read(sample("pytorch") + record(b"x" * 201) + event(30, "eval/loss", 0.25)).number == 0.25


@pytest.mark.parametrize("writer", WRITERS)
def test_damaged_file_never_gives_a_value_that_was_not_logged(writer):
    content, chance = sample(writer), random.Random(1)
    with pytest.raises(Unusable, match="cut off"):
        read(content[:-1])
    for _ in range(300):
        damaged = bytearray(content)
        damaged[chance.randrange(len(content))] ^= chance.randrange(1, 256)
        try:
            assert read(bytes(damaged)).number == 0.43217
        except (Unusable, KeyMissing):
            continue
