"""The command line."""

import argparse

from bench import tables
from bench.compare import compare
from bench.options import QUICK, Options

parser = argparse.ArgumentParser(argument_default=argparse.SUPPRESS)
parser.add_argument("-w", "--workloads", nargs="+")
parser.add_argument("-l", "--libraries", nargs="+")
parser.add_argument("-r", "--repeats", type=int)
parser.add_argument("--device")
parser.add_argument("--threads", type=int)
parser.add_argument("--rounds", type=int)
parser.add_argument("--scale", type=float)
parser.add_argument("--no-kernels", dest="kernels", action="store_false")
parser.add_argument("--quick", action="store_true", default=False)
given = vars(parser.parse_args())
records = []
for record in compare(Options(**(QUICK if given.pop("quick") else {}) | given)):
    print(tables.comparison(record), end="\n\n", flush=True)
    records.append(record)
print(tables.summary(records))
