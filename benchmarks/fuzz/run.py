"""Fuzz each of our parsers with atheris, one at a time. Exits 1 if anything was found.

python benchmarks/fuzz/run.py [--seconds N] [--nice N] [--keep DIR] [TARGET...]
"""

import argparse
import multiprocessing
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

import engine  # First, so that all of supervisor is instrumented.
from sample_run import SampleRun
from targets import TARGETS

LIMITS = ["-timeout=20", "-rss_limit_mb=2048", "-print_final_stats=1"]


def fuzz(name: str, sample: SampleRun, seconds: int, keep: Path) -> bool:
    corpus, finds = keep / name / "corpus", keep / name / "finds"
    shutil.rmtree(finds, ignore_errors=True)
    for folder in (corpus, finds):
        folder.mkdir(parents=True, exist_ok=True)
    seeds = list(TARGETS[name](sample).seeds())
    for number, seed in enumerate(seeds):
        (corpus / f"seed-{number}").write_bytes(seed)
    options = [*LIMITS, f"-max_len={2 * max(4096, *map(len, seeds))}", f"-artifact_prefix={finds}/"]
    arguments = [str(corpus), f"-max_total_time={seconds}", *options]
    process = multiprocessing.get_context("fork").Process(
        target=engine.fuzz, args=(TARGETS[name](sample), finds, keep / name / "log", arguments)
    )
    process.start()
    process.join()
    log = (keep / name / "log").read_text(errors="replace")
    runs, edges = (int([0, *re.findall(pattern, log)][-1]) for pattern in (r"executed_units: (\d+)", r" cov: (\d+)"))
    found = sorted(path for path in finds.iterdir() if path.suffix != ".txt" and not path.name.startswith("slow-"))
    print(f"{name:12}{len(seeds):6}{runs:12,}{edges:8,}{len(found):7}", flush=True)
    for path in found:
        print(f"  {path}", flush=True)
    if process.exitcode:
        print(f"  the fuzzer ended with status {process.exitcode}: see {keep / name / 'log'}")
    return not (found or process.exitcode)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", metavar="TARGET", help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    parser.add_argument("--nice", type=int, default=19, help="on a busy machine, 19 leaves it almost no time")
    parser.add_argument("--keep", type=Path, default=Path("build/fuzz"), help="where corpora and finds are kept")
    options = parser.parse_args()
    if unknown := set(options.targets) - set(TARGETS):
        parser.error(f"no such target: {', '.join(unknown)}")
    os.nice(options.nice)
    with tempfile.TemporaryDirectory() as base, tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        Path(base, "fast").symlink_to(memory)  # Most targets write a file for each input.
        sample = SampleRun(Path(base))
        sample.make()
        print(f"{'target':12}{'seeds':>6}{'executions':>12}{'edges':>8}{'finds':>7}", flush=True)
        clean = [fuzz(name, sample, options.seconds, options.keep.resolve()) for name in options.targets or TARGETS]
    return int(not all(clean))


if __name__ == "__main__":
    sys.exit(main())
