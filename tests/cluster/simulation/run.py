"""One seed's run: a cluster, a workload and some faults, and the invariants that must hold."""

import gc
import traceback
from collections import Counter
from contextlib import ExitStack
from functools import partial
from unittest.mock import patch

import dask
from distributed import Status

from gpugbm import WorkerLostError
from gpugbm.callbacks.progress_bar import logger
from gpugbm.cluster.recovery import MAX_RECOVERIES_WITHOUT_PROGRESS
from gpugbm.cluster.waits import SETTING
from gpugbm.dask.scheduler_requests import scheduler_timeout
from gpugbm.notices import redirecting_warnings
from tests.cluster.simulation import faults
from tests.cluster.simulation.client import Client
from tests.cluster.simulation.network import Network
from tests.cluster.simulation.scheduler import Scheduler
from tests.cluster.simulation.seams import blocks_of, simulating
from tests.cluster.simulation.worker import Machine
from tests.cluster.simulation.workloads import (
    LAYOUTS,
    WORKLOADS,
    User,
    collections_in,
    local_outcome,
)
from tests.cluster.simulation.world import Thread, World

# For each phase, about how many steps it has for each worker. For "training", that is one round.
PHASES = {
    "loading": 120,
    "starting": 50,
    "binning": 150,
    "training": 80,
    "finishing": 8,
    "recovering": 300,
}
_WAIT_TIMEOUT = 100.0  # longer than the client is ever stopped
_HANG_SECONDS = 400.0
_CLEANUP_SECONDS = 100.0  # Dask takes 30 s to give up a connection, and a rank 60 s a scheduler


class Run:
    """`planned` has pairs of a fault and its phase. By default, the seed chooses them."""

    def __init__(self, seed, planned=None, n_workers=None):
        self.seed = seed
        self.world = World(seed)
        self.rng = rng = self.world.rng
        self.workload, self.layout = rng.choice(WORKLOADS), rng.choice(LAYOUTS)
        self.is_scattered = rng.random() < 0.1
        self.timeout = rng.choice([2.0, 3.0, 5.0])
        self.n_workers = n_workers or rng.choice([1, 2, 2, 3, 3, 3, 4, 5])
        self.planned = self._plan() if planned is None else list(planned)
        self.network = Network(self.world)
        self.machines = []
        self.scattered = set()  # keys
        self.phase, self._is_recovering = None, False
        self.struck = []  # each fault's name, and the phase in which it did strike
        self.events = Counter()  # the fit's own, by kind
        self.outcome = self.error = None
        # What decides whether an error or a recovery was called for.
        self.harmed = set()  # hosts
        self.has_blocked_workers = False  # from each other, for about the timeout or longer
        self.client_cut_seconds = 0.0
        self._n_setbacks = 0  # the losses and reconnections since the latest round
        self._veterans = set()  # the workers that have completed a round of the current fit

    def _plan(self):
        """The first fault cycles through all kinds and phases. The rest are of only a few kinds."""
        rng = self.rng
        kinds = rng.sample(
            [*faults.FAULTS, faults.join, faults.join, faults.retire, faults.kill], 4
        )
        phases = [*PHASES, "training", "training", "recovering"]
        drawn = [(rng.choice(kinds), rng.choice(phases)) for _ in range(rng.randint(1, 7))]
        lap, position = divmod(self.seed, len(faults.FAULTS))
        return [(faults.FAULTS[position], phases[(lap + position) % len(PHASES)]), *drawn]

    def add_machine(self, defect=None):
        self.machines.append(Machine(self.network, f"w{len(self.machines)}", defect))
        return self.machines[-1]

    def live_workers(self):
        workers = [worker for machine in self.machines for worker in machine.workers]
        return [one for one in workers if not one.is_dead and one.status != Status.closing]

    # The production code's progress, as the seams report it.

    def enter_phase(self, phase):
        phase = "recovering" if self._is_recovering else phase
        if phase != self.phase:
            self.phase = phase
            self._aim()

    def _aim(self):
        """Some faults are left for a later round, or a later recovery."""
        chance = {"training": 0.25, "recovering": 0.7}.get(self.phase, 1)
        for fault, phase in list(self.planned):
            if phase == self.phase and self.rng.random() < chance:
                self.planned.remove((fault, phase))
                n_steps = self.rng.randint(1, PHASES[phase] * self.n_workers)
                self.world.call_after_steps(n_steps, partial(self._strike, fault))

    def note_event(self, kind, message, worker=None):
        self.world.log(f"the fit says: {kind}: {message}")
        self.events[kind] += 1
        self._n_setbacks += kind in ("loss", "reconnection")
        if kind in ("loss", "drain", "reconnection"):
            self._is_recovering, self.phase = True, None
            self.enter_phase("recovering")
        elif message == "growing trees":
            self._is_recovering = False
            self.enter_phase("training")
        elif message == "finished":
            self.phase = None
            self._veterans.clear()
        elif kind == "phase" and not message.startswith("failed"):
            self._is_recovering |= self.phase == "training"  # as when it grows
            self.enter_phase("loading" if message.startswith("loading") else "starting")

    def note_round(self, result):
        self.world.log(f"round {result.index}")
        self._aim()
        self._n_setbacks = 0
        self._veterans |= {
            worker
            for worker in self.live_workers()
            if any("rank" in key[0] for key in worker.state.tasks)
        }

    def _strike(self, fault):
        if self.phase and self.client.threads and (target := fault(self)):
            self.world.log(f"FAULT while {self.phase}: {fault.__name__} {target}")
            self.struck.append((fault.__name__, self.phase))

    # The run itself.

    def check(self):
        """Run, and raise an `AssertionError` that names the seed unless all invariants hold."""
        expected = local_outcome(self.workload)
        with ExitStack() as stack:
            # A future is released when it is freed, so the collector's timing would matter.
            stack.callback(gc.enable)
            gc.disable()
            stack.enter_context(dask.config.set({SETTING: _WAIT_TIMEOUT}))
            stack.enter_context(patch.object(logger, "disabled", True))
            stack.enter_context(simulating(self))
            stack.callback(self.world.close)
            try:
                self._start_cluster()
                self._run_workload(expected)
            except AssertionError as error:
                ending = "\n".join(self.world.trace[-30:])
                error.add_note(f"Replay: python -m tests.cluster.simulation {self.seed}\n{ending}")
                raise
        return self

    def _start_cluster(self):
        self.scheduler, self.client = Scheduler(self.network), Client(self.network, "client")
        for _ in range(self.n_workers):
            self.add_machine().start()
        self.world.run(0.1)
        if self.is_scattered:
            X = collections_in(self.layout)["X"]
            for position, block in enumerate(blocks_of(X)):
                self.scattered.add(key := (X.name, position))
                self.scheduler.scatter(key, block, self.rng.choice(self.live_workers()))
        self.world.log(
            f"{self.workload.__name__}, {self.layout}, {len(self.scattered)} blocks scattered, "
            f"timeout={self.timeout}"
        )

    def _run_workload(self, expected):
        user = User(collections_in(self.layout), {"client": self.client, "timeout": self.timeout})

        def work():
            try:
                with redirecting_warnings(lambda text: None):
                    self.outcome = self.workload(user)
            except Exception as error:
                self.world.log(f"raised {type(error).__name__}: {error}")
                self.error = error

        Thread(self.client, work)
        assert self.world.run(_HANG_SECONDS, lambda: not self.client.threads), "it hangs"
        if self.error:
            text = "".join(traceback.format_exception(self.error))
            assert self._explain_error(), f"it had no reason to fail:\n{text}"
            self.ending = self._explain_error()
        else:
            assert self.outcome == expected, "the result is not the local one"
            self.ending = "the local result"
            self._check_recoveries([one for report in user.reports for one in report.recoveries])
        for _ in range(int(_CLEANUP_SECONDS / 0.5)):
            if not self._find_leftovers():
                break
            self.world.run(0.5)
        assert not self._find_leftovers(), f"it left behind {self._find_leftovers()}"
        crashes = ["".join(traceback.format_exception(one)) for one in self.world.crashes]
        assert not crashes, f"an exception went unhandled:\n{crashes[0]}"
        self.world.log(f"ended after {self.world.n_steps} steps")

    def _check_recoveries(self, recoveries):
        for recovery in recoveries:
            host = recovery.worker.removeprefix("tcp://").partition(":")[0]
            assert host in self.harmed, f"nothing had failed, but it {recovery}"

    def _explain_error(self):
        """Which of the rules in docs/failures.md allows this error, if any does."""
        error, text = type(self.error), str(self.error)
        network, defects = self.network, {machine.defect for machine in self.machines}
        usable = [
            worker
            for worker in self.live_workers()
            if not (worker.is_frozen or worker.machine.defect)
            and worker.address in self.scheduler.workers
            and network.can_connect(worker.host, "scheduler")
        ]
        has_begun = not self._veterans.isdisjoint(usable)
        n_failures = sum(getattr(faults, name) in faults.FAILURES for name, _ in self.struck)
        is_lost = error in (WorkerLostError, RuntimeError)
        rules = {
            "no worker left": not usable
            and (
                (is_lost and "for a worker to join" in text)
                or (error is ConnectionError and "the scheduler cannot reach" in text)
            ),
            "scattered data lost": is_lost
            and self.scheduler.has_lost_scattered
            and "scattered" in text,
            "over three failures": error in (WorkerLostError, ConnectionError)
            and n_failures > MAX_RECOVERIES_WITHOUT_PROGRESS
            and self._n_setbacks >= MAX_RECOVERIES_WITHOUT_PROGRESS,
            "blocked from the start": error is ConnectionError
            and not has_begun
            and (self.has_blocked_workers or "port" in defects),
            "client cut off": (error is ConnectionError and self.client.status == "closed")
            or (error is TimeoutError and self.client_cut_seconds > scheduler_timeout(0)),
            "broken from the start": not has_begun
            and (
                (is_lost and "build" in defects and "versions of gpugbm differ" in text)
                or (error is OSError and text == "the device is broken")
            ),
        }
        return next((rule for rule, applies in rules.items() if applies), None)

    def _find_leftovers(self):
        """On the scheduler, the client and the workers that are in touch with the scheduler."""
        scheduler = self.scheduler
        workers = [
            worker
            for worker in self.live_workers()
            if not worker.is_frozen and self.network.can_connect(worker.host, "scheduler")
        ]
        keys = [
            *scheduler.tasks,
            *(key for one in workers for key in (*one.data, *one.state.tasks)),
        ]
        coroutines = [
            task.get_coro() for node in (self.client, *workers) for task in node.coroutines
        ]
        found = {
            "tasks": [key for key in keys if key not in self.scattered],
            "plugins": list(scheduler.plugins),
            "clients": [name for name in scheduler.clients if name != self.client.id],
            "handlers": [n for one in workers for n in one.handlers if "gpugbm" in n],
            "threads": [worker.address for worker in workers if worker.threads],
            "coroutines": [
                one.__qualname__
                for one in coroutines
                if one.cr_frame and one.cr_frame.f_globals["__name__"].startswith("gpugbm")
            ],
            "sockets": [
                one.node.address
                for one in self.network.sockets
                if not one.is_dasks and one.node in workers
            ],
            "memory": [name for one in workers for name, kept in one.globals.items() if kept],
        }
        return {kind: items for kind, items in found.items() if items}


def describe_coverage(struck):
    """A table of how often each fault struck in each phase, given the counts of those pairs."""
    lines = [" " * 22 + "".join(f"{phase:>11}" for phase in PHASES)]
    for name in (fault.__name__ for fault in faults.FAULTS):
        lines.append(f"{name:22}" + "".join(f"{struck[name, phase]:11}" for phase in PHASES))
    return "\n".join(lines)
