"""Runs a check in a process of its own, so that a crash or a hang costs only that check."""

import faulthandler
import json
import os
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from tempfile import TemporaryDirectory

from gpu_check.findings import Finding, failed, skipped

_LOG_LINES = 30  # shown for a check that ended badly
_GRACE_SECONDS = 2  # for a process to write its stack, and then to die


@dataclass(frozen=True)
class Check:
    name: str
    function: str  # "module:name" of a generator of findings, whose one argument is `quick`
    needs: tuple[str, ...] = ()  # the modules without which it is skipped
    is_required: bool = False  # if it fails, the later checks are skipped


def explain_absence(module: str) -> str | None:
    """Why a module cannot be checked, or None if it belongs to an installed package.

    Being importable is not enough: the tests put stand-ins on the path, and those prove nothing.
    """
    spec = find_spec(module)
    if spec is None or spec.origin is None:
        return f"{module} is not installed"
    folder = Path(spec.origin).parent
    beside = metadata.distributions(path=[str(folder.parent)])
    if not any((package.name or "").replace("-", "_").startswith(module) for package in beside):
        return f"the module {module} in {folder} belongs to no installed package"
    return None


def run(check: Check, quick: bool, seconds: float) -> list[Finding]:
    """Return what the check found. A crash or a timeout adds a failure, with the log's end."""
    if absences := list(filter(None, map(explain_absence, check.needs))):
        return [skipped("; ".join(absences))]
    with TemporaryDirectory() as folder:
        results, log = Path(folder, "findings.jsonl"), Path(folder, "log")
        results.touch()
        request = json.dumps([check.function, quick, str(results)])
        ending = _supervise([sys.executable, "-u", "-m", __name__, request], log, seconds)
        findings = [Finding(*json.loads(line)) for line in results.read_text().splitlines()]
        if ending:
            lines = list(filter(str.strip, log.read_text(errors="replace").splitlines()))
            findings.append(failed("\n".join([f"it {ending}", *lines[-_LOG_LINES:]])))
    return findings


def _supervise(command: list[str], log: Path, seconds: float) -> str | None:
    """Run the command, and say how it ended if that was badly. Its children end with it."""
    with log.open("wb") as output:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    try:
        status = child.wait(seconds)
    except subprocess.TimeoutExpired:
        child.terminate()  # it writes where it was stuck, and dies
        with suppress(subprocess.TimeoutExpired):
            child.wait(_GRACE_SECONDS)
        return f"did not end within {seconds:.0f} s"
    finally:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):  # a process that is stuck in the driver stays
            child.wait(_GRACE_SECONDS)
    if status < 0:
        return f"crashed ({signal.strsignal(-status)})"
    return f"ended with status {status}" if status else None


def _run_in_child(function: str, quick: bool, results: str) -> None:
    faulthandler.enable(all_threads=False)
    faulthandler.register(signal.SIGTERM, all_threads=False, chain=True)
    with Path(results).open("w", buffering=1) as findings:
        for finding in resolve_name(function)(quick):
            print(json.dumps(finding), file=findings)


if __name__ == "__main__":
    _run_in_child(*json.loads(sys.argv[1]))
