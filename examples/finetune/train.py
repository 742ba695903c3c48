"""Fine-tune a small language model on a made-up lab log, on a GPU if there is one."""

import argparse
import json
import os
from pathlib import Path

os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")

import torch
from corpus import batches, mean_loss
from huggingface_hub import try_to_load_from_cache
from transformers import AutoModelForCausalLM, AutoTokenizer

OUT = Path("out")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    # The sandbox can read the user's own cache but not add to it.
    cached = isinstance(try_to_load_from_cache(options.model, "model.safetensors"), str)
    source = {"local_files_only": True} if cached else {"cache_dir": "models"}
    tokenizer = AutoTokenizer.from_pretrained(options.model, **source)
    tokenizer.pad_token = tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(options.model, **source).to(device)

    before = mean_loss(model, tokenizer)
    print(f"training {options.model} on {device}; held-out loss {before:.2f}", flush=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    model.train()
    for step, batch in enumerate(batches(tokenizer, options.steps, seed=1, workers=2), start=1):
        loss = model(**{name: tensor.to(device) for name, tensor in batch.items()}).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {step} of {options.steps}: loss {loss.item():.2f}", flush=True)

    model.save_pretrained(OUT)
    tokenizer.save_pretrained(OUT)
    (OUT / "metrics.json").write_text(json.dumps({"loss_before": before, "loss": mean_loss(model, tokenizer)}))


if __name__ == "__main__":
    main()
