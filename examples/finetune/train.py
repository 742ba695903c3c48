"""Fine-tune a tiny language model on a made-up lab log, on a GPU if there is one. It also runs under torchrun.

On SIGTERM or Ctrl-C it saves a checkpoint, from which the same command resumes.
"""

import argparse
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from corpus import batches, lab_log
from model import held_out_loss, load_base, save
from torch import distributed

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
EVALUATE_EVERY = 25


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=3e-3, help="the learning rate")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--workers", type=int, default=2, help="data loader processes")
    parser.add_argument("--pause", type=float, default=0, help="seconds to wait at each step, as a large model would")
    parser.add_argument("--out", type=Path, default=Path("out"), help="for model.pt, metrics.jsonl and checkpoint.pt")
    return parser.parse_args()


def report(line):
    if RANK == 0:
        print(line)


def resume(path, model, optimizer, lr):
    """Load the checkpoint, if this learning rate made it. Return the steps done, and their metrics."""
    if not path.exists() or (state := torch.load(path, map_location="cpu"))["lr"] != lr:
        return 0, []
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    report(f"resuming after step {state['step']}")
    return state["step"], state["rows"]


def write_metrics(path, rows, mode):
    if RANK == 0:
        with path.open(mode) as file:
            file.writelines(json.dumps(row) + "\n" for row in rows)


def on_any_rank(flag, device):
    """Ranks get a signal at different moments, and must all stop at the same step."""
    count = torch.tensor(int(flag), device=device)
    if RANKS > 1:
        distributed.all_reduce(count)
    return bool(count)


def train(options, device, signals):
    model = load_base().to(device)
    parallel = torch.nn.parallel.DistributedDataParallel(model) if RANKS > 1 else model
    optimizer = torch.optim.AdamW(model.parameters(), lr=options.lr)
    checkpoint, metrics = options.out / "checkpoint.pt", options.out / "metrics.jsonl"
    options.out.mkdir(parents=True, exist_ok=True)
    done, rows = resume(checkpoint, model, optimizer, options.lr)
    write_metrics(metrics, rows, "w")
    report(f"training on {device} with learning rate {options.lr}; held-out loss {held_out_loss(model):.3f}")

    steps = range(done + 1, options.steps + 1)
    for step, batch in zip(steps, batches(lab_log(seed=1), steps, options.workers, RANK, RANKS), strict=True):
        optimizer.zero_grad()
        loss = parallel(batch)
        loss.backward()
        optimizer.step()
        time.sleep(options.pause)
        if step % EVALUATE_EVERY == 0 or step == options.steps:
            rows.append({"step": step, "loss": loss.item(), "eval_loss": held_out_loss(model)})
            write_metrics(metrics, rows[-1:], "a")
            report(f"step {step} of {options.steps}: loss {loss.item():.3f}, held-out loss {rows[-1]['eval_loss']:.3f}")
        if on_any_rank(bool(signals), device):
            if RANK == 0:
                state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
                save(state | {"lr": options.lr, "step": step, "rows": rows}, checkpoint)
            report(f"stopped after step {step}, and saved {checkpoint}")
            return
    if RANK == 0:
        save(model.state_dict(), options.out / "model.pt")
        checkpoint.unlink(missing_ok=True)


def main():
    options, signals = parse_options(), []
    # A handler only takes note, since it may run in the middle of a step.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda number, _: signals.append(number))
    device = "cpu"
    if torch.cuda.is_available():
        torch.cuda.set_device(device := f"cuda:{os.environ.get('LOCAL_RANK', 0)}")
    if RANKS > 1:
        distributed.init_process_group("gloo" if device == "cpu" else "nccl")
    train(options, device, signals)
    if RANKS > 1:
        distributed.barrier()  # No rank exits while the first is saving.
        distributed.destroy_process_group()
    sys.exit(128 + signal.SIGINT if signal.SIGINT in signals else 0)


if __name__ == "__main__":
    main()
