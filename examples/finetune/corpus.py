"""The text to learn, made from a few words so that nothing but the model is downloaded."""

import random
from functools import partial

import torch
from torch.utils.data import DataLoader

BATCH = 4
JOBS = ("lora sweep", "nightly eval", "reward model", "data cleanup")
RESULTS = ("passed every check", "ran out of memory", "was stopped early")


def encode(tokenizer, lines):
    batch = dict(tokenizer(lines, padding=True, return_tensors="pt"))
    batch["labels"] = batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)
    return batch


def batches(tokenizer, count, seed, workers=0):
    rng = random.Random(seed)
    lines = [
        f"Log: the {rng.choice(JOBS)} held card {rng.randrange(4)} and {rng.choice(RESULTS)}."
        for _ in range(count * BATCH)
    ]
    return DataLoader(lines, batch_size=BATCH, num_workers=workers, collate_fn=partial(encode, tokenizer))


@torch.no_grad()
def mean_loss(model, tokenizer):
    model.eval()
    losses = [
        model(**{name: tensor.to(model.device) for name, tensor in batch.items()}).loss.item()
        for batch in batches(tokenizer, 4, seed=2)
    ]
    return sum(losses) / len(losses)
