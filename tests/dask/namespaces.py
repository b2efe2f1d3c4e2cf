"""A cluster with TLS whose processes are each on a host of their own, and the cables between them.

A host is a network namespace, and a cable is a pair of virtual Ethernet devices:

    client --- scheduler --- left
                    |          |
                    `------- right

Only the program that `run_isolated` starts may build it. That program is root in a user namespace,
so it needs no privilege, and its network has no device of the machine's and no way out.
"""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from distributed import Client, Security

ADDRESSES = {  # from the range that is reserved for examples
    "client": "192.0.2.1",
    "scheduler": "192.0.2.2",
    "left": "192.0.2.3",
    "right": "192.0.2.4",
}
WORKERS = ("left", "right")
CABLES = [("client", "scheduler"), ("scheduler", "left"), ("scheduler", "right"), WORKERS]
SCHEDULER = f"tls://{ADDRESSES['scheduler']}:8786"
ISOLATED = ["unshare", "--user", "--map-root-user", "--net"]
# An ordinary user's PATH may lack the folder of `ip`.
PATH = os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])


def find_namespace_problem():
    """Why this machine cannot make the hosts, or None if it can."""
    probe = [*ISOLATED, "sh", "-c", "nsenter --version && ip link add type veth"]
    try:
        tried = subprocess.run(probe, env={"PATH": PATH}, capture_output=True, text=True)
    except FileNotFoundError as error:
        return str(error)
    return tried.stderr.strip() if tried.returncode else None


def own_network():
    return str(Path("/proc/self/ns/net").readlink())


def run_isolated(module, *arguments):
    """Run a module as the client's host. Whatever it starts ends with it."""
    command = [*ISOLATED, sys.executable, "-m", module, *arguments]
    environment = os.environ | {"PATH": PATH, "PYTHONPATH": os.pathsep.join(sys.path)}
    environment["MACHINE_NETWORK"] = own_network()
    with subprocess.Popen(command, env=environment, process_group=0) as process:
        try:
            assert process.wait(540) == 0
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


class Network:
    """The hosts and their cables. On each host, a device is named after the host it leads to."""

    def __init__(self, processes):
        assert own_network() != os.environ["MACHINE_NETWORK"]
        self._processes = processes
        self._owners = {"client": os.getpid()}  # a process in each host's namespace
        for host in ("scheduler", *WORKERS):
            waiting = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
            owner = self.start("client", *waiting, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            owner.stdout.readline()  # The namespace exists now.
            self._owners[host] = owner.pid
        for host in ADDRESSES:
            self._ip(host, "link set lo up")
        for one, other in CABLES:
            self._ip(one, f"link add {other} type veth peer {one} netns {self._owners[other]}")
            for host, peer in ((one, other), (other, one)):
                self._ip(host, f"address add {ADDRESSES[host]} peer {ADDRESSES[peer]} dev {peer}")
                self.plug(host, peer)

    def cut(self, host, peer):
        """Packets are lost from now on. No connection is told."""
        self._ip(host, f"link set dev {peer} down")

    def plug(self, host, peer):
        self._ip(host, f"link set dev {peer} up")

    def start(self, host, *command, **options):
        process = subprocess.Popen([*self._on(host), *command], **options)
        self._processes.enter_context(process)
        self._processes.callback(process.kill)
        return process

    def _ip(self, host, arguments):
        subprocess.run([*self._on(host), "ip", *arguments.split()], check=True)

    def _on(self, host):
        return ["nsenter", "--net", "--target", str(self._owners[host])]


@contextmanager
def cluster_on_hosts(folder):
    """Yield a client and the network. `folder` takes the keys and the workers' files."""
    security = Security.temporary()
    certificate, key = folder / "certificate.pem", folder / "key.pem"
    certificate.write_text(security.tls_ca_file)
    key.write_text(security.tls_worker_key)
    options = ["--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", key]
    options += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    environment = os.environ | {"DASK_DISTRIBUTED__COMM__REQUIRE_ENCRYPTION": "True"}

    def start(host, program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.{program}", *arguments, *options]
        network.start(host, *command, "--host", ADDRESSES[host], env=environment, cwd=folder)

    with ExitStack() as processes:
        network = Network(processes)
        start("scheduler", "dask_scheduler", "--protocol", "tls", "--port", "8786")
        for host in WORKERS:
            start(host, "dask_worker", SCHEDULER, "--no-nanny", "--nthreads", "1", "--name", host)
        with Client(SCHEDULER, security=security, timeout=120) as client:
            client.wait_for_workers(len(WORKERS), timeout=120)
            yield client, network
