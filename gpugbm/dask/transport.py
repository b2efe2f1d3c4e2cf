"""Joins the ranks of an attempt, by the fastest transport that all of them can use."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

from gpugbm.collective import Collective
from gpugbm.dask.courier import Courier
from gpugbm.dask.gpus import identify_gpu
from gpugbm.dask.host import HostCollective, peers_of
from gpugbm.dask.letters import Ready
from gpugbm.dask.links import Switchboard
from gpugbm.dask.vigil import Dismissed
from gpugbm_kernels.device import Device

_NCCL_ADVICE = (
    "Check that nccl4py and NCCL are installed on every worker, that NCCL_SOCKET_IFNAME names a "
    "network which they share, and that /dev/shm is large enough. NCCL_IB_DISABLE=1 and "
    "NCCL_P2P_DISABLE=1 rule out InfiniBand and peer access; NCCL_DEBUG=INFO shows what NCCL tried."
)


class NcclError(RuntimeError):
    """NCCL could not start. All ranks raise the same one."""


@contextmanager
def connect(
    courier: Courier, device: Device, *, may_fall_back: bool
) -> Iterator[tuple[Collective, str | None]]:
    """This rank's collective, and a warning if it fell back from NCCL to the host."""
    rank, size = courier.seat.rank, len(courier.seat.addresses)
    with Switchboard(courier, peers_of(rank, size)) as switchboard, ExitStack() as stack:
        courier.send(Ready(rank))
        if size > 1:
            courier.receive()
        host = HostCollective(rank, size, switchboard.connect())
        gpus = host.allgather(identify_gpu() if device.kind == "cuda" else None)
        collective: Collective = host
        warning = None
        if size > 1 and None not in gpus and len(set(gpus)) == size:
            try:
                collective = _start_nccl(host, courier, stack)
            except NcclError as error:
                if not may_fall_back:
                    raise
                stack.close()
                warning = f"Histograms travel by the host, as {error}"
        collective.calls = collective.bytes = 0
        yield collective, warning
        if collective is not host:
            host.allgather(None)  # no rank frees its communicator while another still uses it


def _start_nccl(host: HostCollective, courier: Courier, stack: ExitStack) -> Collective:
    seat = courier.seat

    @contextmanager
    def together() -> Iterator[None]:
        """A step that fails on one rank fails on all."""
        problem = None
        try:
            yield
        except Dismissed:
            raise
        except Exception as error:
            problem = f"{type(error).__name__}: {error}"
        problems = zip(seat.addresses, host.allgather(problem), strict=True)
        # The ranks that wait for one which failed can only report a timeout.
        found = [(text.startswith("Timeout"), at, text) for at, text in problems if text]
        if found:
            _, address, text = min(found)
            raise NcclError(f"NCCL could not start on {address} ({text}). {_NCCL_ADVICE}")

    with together():
        from gpugbm.dask.nccl import NcclCollective, new_group

        group = new_group() if seat.rank == 0 else b""
    group = host.allgather(group)[0]
    with together():
        collective = stack.enter_context(closing(NcclCollective(host, courier.vigil, seat.timeout)))
        collective.join(group)
    return collective
