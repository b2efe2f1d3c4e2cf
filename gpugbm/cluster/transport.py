"""Lets the ranks of an attempt agree on the fastest transport that all of them can use.

They always have the host transport (`allreduce`). If each has a GPU of its own, they use that
transport to start NCCL (`nccl`).
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

from gpugbm.cluster.allreduce import HostCollective
from gpugbm.cluster.cancellation import AttemptCancelled, CancellationToken
from gpugbm.cluster.gpus import identify_gpu
from gpugbm.collective import Collective
from gpugbm_kernels.device import Device

_NCCL_ADVICE = (
    "Check that nccl4py and NCCL are installed on every worker, that NCCL_SOCKET_IFNAME names a "
    "network which they share, and that /dev/shm is large enough. NCCL_IB_DISABLE=1 and "
    "NCCL_P2P_DISABLE=1 rule out InfiniBand and peer access; NCCL_DEBUG=INFO shows what NCCL tried."
)


class NcclError(RuntimeError):
    """NCCL could not start. All ranks raise the same one."""


@contextmanager
def choose_transport(
    host: HostCollective,
    device: Device,
    addresses: Sequence[str],
    token: CancellationToken,
    timeout: float,
    *,
    may_fall_back: bool,
) -> Iterator[tuple[Collective, str | None]]:
    """Yield this rank's collective, and a warning if it fell back from NCCL to the host.

    All ranks enter and leave together. `addresses` name the ranks in errors. Without
    `may_fall_back`, a failure to start NCCL raises `NcclError`.
    """
    with ExitStack() as stack:
        gpus = host.allgather(identify_gpu() if device.kind == "cuda" else None)
        collective: Collective = host
        warning = None
        if host.size > 1 and None not in gpus and len(set(gpus)) == host.size:
            try:
                collective = _start_nccl(host, addresses, token, timeout, stack)
            except NcclError as error:
                if not may_fall_back:
                    raise
                stack.close()
                warning = f"Histograms travel by the host, as {error}"
        collective.calls = collective.bytes = 0  # the report counts only the calls of training
        yield collective, warning
        if collective is not host:
            host.allgather(None)  # no rank frees its communicator while another still uses it


def _start_nccl(
    host: HostCollective,
    addresses: Sequence[str],
    token: CancellationToken,
    timeout: float,
    stack: ExitStack,
) -> Collective:
    """The communicator is freed when `stack` closes, also if it failed to start."""
    with _failing_together(host, addresses):
        from gpugbm.cluster.nccl import NcclCollective, new_unique_id

        unique_id = new_unique_id() if host.rank == 0 else b""
    unique_id = host.allgather(unique_id)[0]
    with _failing_together(host, addresses):
        collective = stack.enter_context(closing(NcclCollective(host, token, timeout)))
        collective.initialize(unique_id)
    return collective


@contextmanager
def _failing_together(host: HostCollective, addresses: Sequence[str]) -> Iterator[None]:
    """If the body raises on any rank, raise the same `NcclError` on all of them."""
    problem = None
    try:
        yield
    except AttemptCancelled:
        raise
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    problems = zip(addresses, host.allgather(problem), strict=True)
    # Timeouts sort last, as they are all that a rank sees when it waits for one that has failed.
    found = [(text.startswith("Timeout"), address, text) for address, text in problems if text]
    if found:
        _, address, text = min(found)
        raise NcclError(f"NCCL could not start on {address} ({text}). {_NCCL_ADVICE}")
