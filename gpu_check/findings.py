"""What a check can find, and how the report shows it."""

from collections import Counter
from collections.abc import Iterable
from textwrap import indent
from typing import Literal, NamedTuple


class Finding(NamedTuple):
    status: Literal["ok", "skipped", "FAILED"]
    text: str  # a line, and perhaps details below it

    def show(self, check: str) -> str:
        line, *details = self.text.splitlines()
        return "\n".join(
            [f"{self.status:9}{check}: {line}", *(indent(d, " " * 11) for d in details)]
        )


def passed(text: str) -> Finding:
    return Finding("ok", text)


def skipped(reason: str) -> Finding:
    return Finding("skipped", reason)


def failed(text: str) -> Finding:
    return Finding("FAILED", text)


def passed_unless(claim: str, problems: Iterable[str]) -> Finding:
    """A finding that the claim holds or, if there are problems, a failure that lists them."""
    lines = list(problems)
    return failed("\n".join([f"expected: {claim}", *lines])) if lines else passed(claim)


def summarise(findings: Iterable[Finding]) -> str:
    counts = Counter(finding.status for finding in findings)
    return f"{counts['ok']} ok, {counts['skipped']} skipped, {counts['FAILED']} failed"
