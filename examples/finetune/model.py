"""A language model of 50,000 weights, which predicts the next byte."""

import os
from pathlib import Path

import torch
from corpus import batches, lab_log, manual
from torch import nn

BASE = Path("models/base.pt")
PRETRAINING_STEPS = 150

torch.set_num_threads(1)  # More only slow a model this small down.


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(128, 32)
        self.recurrent = nn.GRU(32, 96, batch_first=True)
        self.predict = nn.Linear(96, 128)

    def forward(self, batch):
        """Return the loss on a batch."""
        batch = batch.to(self.embed.weight.device)
        logits = self.predict(self.recurrent(self.embed(batch[:, :-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten())


def save(state, path):
    """Save so that a kill leaves the old file or the new one, and never half of one."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(f".{os.urandom(4).hex()}.tmp")
    torch.save(state, draft)
    draft.replace(path)


def load(path):
    model = Model()
    model.load_state_dict(torch.load(path, map_location="cpu"))
    return model


def load_base():
    """Return the base model. In place of a download, the first call pretrains it, in a few seconds."""
    if not BASE.exists():
        torch.manual_seed(0)
        model = Model()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
        for batch in batches(manual(), range(PRETRAINING_STEPS)):
            optimizer.zero_grad()
            model(batch).backward()
            optimizer.step()
        save(model.state_dict(), BASE)
    return load(BASE)


@torch.no_grad()
def held_out_loss(model):
    losses = [model(batch).item() for batch in batches(lab_log(seed=2), range(4))]
    return sum(losses) / len(losses)
