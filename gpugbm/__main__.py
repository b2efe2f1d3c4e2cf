"""The command line: `python -m gpugbm warm-up`."""

import argparse
import warnings
from time import perf_counter

from gpugbm.warm_up import warm_up


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m gpugbm")
    commands = parser.add_subparsers(required=True, dest="command")
    text = "compile the kernels and save them in the cache, as when building an image"
    command = commands.add_parser("warm-up", help=text, description=text)
    command.add_argument("--device", choices=["auto", "cpu", "cuda"], default="auto")
    device = parser.parse_args().device

    warnings.simplefilter("ignore")  # The fits are toys.
    warnings.filterwarnings("error", "gpugbm cannot save")  # They would then all be in vain.
    start = perf_counter()
    try:
        for step in warm_up(device):
            print(f"{perf_counter() - start:5.1f} s  {step}", flush=True)
    except (RuntimeError, UserWarning) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
