"""With one seed, print its whole trace. With two, run that range and print the counts."""

import sys
from collections import Counter

from tests.cluster.simulation.run import Run, describe_coverage


def replay(seed):
    run = Run(seed)
    try:
        run.check()
    finally:
        print("\n".join(run.world.trace))


def sweep(seeds):
    struck, events, endings, failed, seconds = Counter(), Counter(), Counter(), [], 0.0
    for seed in seeds:
        run = Run(seed)
        try:
            endings[run.check().ending] += 1
        except AssertionError as error:
            failed.append(seed)
            lines = str(error).strip().splitlines()
            print(f"seed {seed} FAILED:", *dict.fromkeys([lines[0], lines[-1]]), flush=True)
        struck.update(run.struck)
        events += run.events
        seconds += run.world.now
    print(describe_coverage(struck))
    print(f"{len(seeds)} seeds, {struck.total()} faults, {seconds:.0f} s of virtual time")
    print(f"events: {dict(events)}\nendings: {dict(endings)}\nfailed: {failed}")
    return bool(failed)


if __name__ == "__main__":
    numbers = [int(argument) for argument in sys.argv[1:]]
    sys.exit(replay(*numbers) if len(numbers) == 1 else sweep(range(*numbers)))
