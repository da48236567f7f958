"""The share of a run of three epochs that goes on checkpoints, and resuming at step ten beside step one million.

python benchmarks/checkpoints.py DATA [--model NAME]
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch
from measure import describe_machine, medians

import visgraft


def share_of_a_run(options, scratch):
    seconds, save = [], visgraft.Run.save

    def timed_save(*arguments, **stateful):
        started = time.perf_counter()
        result = save(*arguments, **stateful)
        seconds.append(time.perf_counter() - started)
        return result

    visgraft.Run.save = timed_save
    started = time.perf_counter()
    visgraft.train(options.data, options.model, epochs=3, out=scratch / "run")
    whole = time.perf_counter() - started
    visgraft.Run.save = save
    print(f"{len(seconds)} checkpoints took {sum(seconds):.2f} s of {whole:.1f} s: {sum(seconds) / whole:.2%}")


def resuming(scratch):
    model, sampler = torch.nn.Linear(1000, 1000), visgraft.Sampler(100_000, 64)
    steps = (10, 1_000_000)
    for step in steps:
        with visgraft.Run(scratch / str(step)) as run:
            for logged in range(1, step + 1):
                run.log(logged, loss=0.5)
            run.save(step, model=model)

    def first_batch(step):
        with visgraft.Run(scratch / str(step)) as run:
            next(sampler.batches(*divmod(run.resume(model=model), sampler.steps_per_epoch)))

    seconds = medians({step: lambda _, step=step: first_batch(step) for step in steps}, 30)
    print(", ".join(f"resuming at step {step}: {value * 1e3:.1f} ms" for step, value in seconds.items()))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--model")
    options = parser.parse_args()
    describe_machine()
    with tempfile.TemporaryDirectory() as scratch:
        share_of_a_run(options, Path(scratch))
        resuming(Path(scratch))


if __name__ == "__main__":
    main()
