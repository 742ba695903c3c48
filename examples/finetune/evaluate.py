"""The check: the saved weights load, and have learned. The base model scores above 2."""

import sys
from pathlib import Path

from model import held_out_loss, load

MAX_LOSS = 1.0

loss = held_out_loss(load(Path(sys.argv[1] if sys.argv[1:] else "out", "model.pt")))
print(f"held-out loss {loss:.3f}; the limit is {MAX_LOSS}")
sys.exit(0 if loss <= MAX_LOSS else 1)
