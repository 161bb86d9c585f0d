"""Runs many seeds: `make simulate`, or `PYTHONPATH=tests python -m simulation --help`."""

import argparse
import gc
import sys
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from multiprocessing import Pool

from simulation.features import NAMES
from simulation.simulator import SeedFailed, Simulation

_SEEDS_PER_REPORT = 1000


def run_seed(has_blobs, features, seed):
    """What the seed went through, or the report of its failure."""
    try:
        return Simulation(seed, has_blobs=has_blobs, features=features).run().seen
    except SeedFailed as failure:
        return str(failure)


def main():
    parser = argparse.ArgumentParser(prog="simulation", description="Run the core under faults.")
    parser.add_argument("--seeds", type=int, default=1000, help="how many seeds to run")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, default=1, help="how many processes to use")
    parser.add_argument("--blobs", action="store_true", help="put values in a blob store")
    parser.add_argument(
        "--features", nargs="*", choices=NAMES, help="use just these, in every seed"
    )
    options = parser.parse_args()
    if options.seeds < 1 or options.jobs < 1:
        parser.error("--seeds and --jobs must be 1 or more")
    seeds = range(options.first, options.first + options.seeds)
    gc.set_threshold(100_000)  # a seed's objects all die together, so earlier passes find little
    seen, began = Counter(), time.monotonic()
    with ExitStack() as stack:
        run = partial(run_seed, options.blobs, options.features)
        results = map(run, seeds)
        if options.jobs > 1:
            results = stack.enter_context(Pool(options.jobs)).imap(run, seeds, chunksize=20)
        for count, result in enumerate(results, 1):
            if isinstance(result, str):
                print(result)
                return 1
            seen += result
            if count % _SEEDS_PER_REPORT == 0:
                print(f"{count:,} seeds passed", file=sys.stderr)
    print(
        f"All {len(seeds):,} seeds passed in {time.monotonic() - began:.0f} s. They went through:"
    )
    for what, count in sorted(seen.items()):
        print(f"{count:12,} {what.replace('_', ' ')}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
