"""The check: the saved weights load, and have learned. An untrained distilgpt2 scores above 6."""

import sys

from corpus import mean_loss
from transformers import AutoModelForCausalLM, AutoTokenizer

MOST_LOSS = 2.0

loss = mean_loss(AutoModelForCausalLM.from_pretrained("out"), AutoTokenizer.from_pretrained("out"))
print(f"held-out loss {loss:.2f}, of at most {MOST_LOSS}")
sys.exit(0 if loss <= MOST_LOSS else 1)
