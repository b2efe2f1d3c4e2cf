"""Runs a study in a new Python process, which may have a network of its own."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict
from importlib import import_module
from pathlib import Path
from typing import Any

from bench.options import Options

# Only the standard library and the options are imported here, so a study can time the rest.
Study = Callable[[Options], Iterator[dict[str, Any]]]

PRIVATE_NETWORK = ("unshare", "-n", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def can_have_private_network() -> bool:
    try:
        return subprocess.run([*PRIVATE_NETWORK, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def run_in_subprocess(
    study: Study,
    options: Options,
    prefix: Sequence[str] = (),
    environment: Mapping[str, str] | None = None,
) -> Iterator[dict[str, Any]]:
    """Yield the study's records as they come. What the libraries print to stdout is dropped."""
    reading, writing = os.pipe()
    request = json.dumps([study.__module__, study.__name__, asdict(options), writing])
    command = [*prefix, sys.executable, "-c", f"import {__name__} as p; p.serve()", request]
    path = os.pathsep.join(str(Path(folder).resolve()) for folder in sys.path)
    variables = {**os.environ, "PYTHONPATH": path, **(environment or {})}
    child = subprocess.Popen(command, env=variables, pass_fds=[writing], stdout=subprocess.DEVNULL)
    with child:
        os.close(writing)
        with os.fdopen(reading) as records:
            yield from map(json.loads, records)
    if child.returncode:
        raise RuntimeError(f"{study.__name__} ended with status {child.returncode}")


def serve() -> None:
    """The new process's side of `run_in_subprocess`: run the study, and write to the pipe."""
    module, name, options, pipe = json.loads(sys.argv[1])
    os.set_inheritable(pipe, False)  # a worker that kept it open would keep the reader waiting
    with os.fdopen(pipe, "w") as records:
        for record in getattr(import_module(module), name)(Options(**options)):
            print(json.dumps(record), file=records, flush=True)
