"""Times gdjax beside its peers, and prints Markdown tables."""

import argparse
import os

import jax

from benchmarks import choosing, models, overheads, race, transformed
from benchmarks.workloads import SUITES

OTHER_SUITES = {
    "choosing": choosing.report,
    "models": models.report,
    "overheads": overheads.report,
    "transformed": transformed.report,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("suite", nargs="?", default="core", choices=[*SUITES, *OTHER_SUITES])
    parser.add_argument("--only", default="", help="run the rows whose name holds this text")
    parser.add_argument("--skip", nargs="+", default=[], choices=race.SIDES, metavar="SIDE")
    parser.add_argument("--limit", type=float, default=20, help="seconds for a side's first call")
    arguments = parser.parse_args()
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # The sides' processes share one GPU.
    print(f"JAX {jax.__version__}")
    if arguments.suite in SUITES:
        sides = [side for side in race.SIDES if side not in arguments.skip]
        race.report(arguments.suite, arguments.only, sides, arguments.limit)
    else:
        OTHER_SUITES[arguments.suite](arguments.only)
