"""The texts to learn. Nothing is downloaded: one comes with Python, and the other is made from a few words."""

import random
from pydoc_data.topics import topics

import torch
from torch.utils.data import DataLoader, Dataset

BATCH, LENGTH = 16, 48
JOBS = ("lora sweep", "nightly eval", "reward model", "data cleanup")
RESULTS = ("passed every check", "ran out of memory", "was stopped early")


def manual():
    """General text, for the base model."""
    return " ".join(" ".join(topics.values()).split())


def lab_log(seed):
    """The text to fine-tune on. Another seed gives held-out text."""
    rng = random.Random(seed)
    lines = (f"Log: the {rng.choice(JOBS)} held card {rng.randrange(4)} and {rng.choice(RESULTS)}." for _ in range(999))
    return "\n".join(lines)


class Excerpts(Dataset):
    """Excerpts of a text, as bytes. An index always gives the same one, so a resumed job sees the same data."""

    def __init__(self, text):
        self.data = torch.tensor(list(text.encode("ascii", "ignore")))

    def __getitem__(self, index):
        start = random.Random(index).randrange(len(self.data) - LENGTH)
        return self.data[start : start + LENGTH + 1]


def batches(text, steps, workers=0, rank=0, ranks=1):
    """Load one batch for each of `steps`. Each rank gets batches of its own."""
    starts = ((step * ranks + rank) * BATCH for step in steps)
    indices = [range(start, start + BATCH) for start in starts]
    return DataLoader(Excerpts(text), batch_sampler=indices, num_workers=workers)
