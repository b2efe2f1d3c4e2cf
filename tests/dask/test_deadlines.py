"""Every wait has a deadline: the calls around a fit end, and the source has no other kind of wait.

`test_failures.py` has the waits of a fit itself.
"""

import ast
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from copy import copy
from functools import partial
from pathlib import Path

import dask
import dask.dataframe as dd
import numpy as np
import pandas as pd
import pytest
from distributed import Client, Event, get_client, wait

import gpugbm
from gpugbm import DaskGBMRegressor, Dataset, GBMRegressor, cv
from gpugbm.estimators.execution import Execution
from tests.dask.clusters import SMALL, chunked, first_time, local_cluster, make_rows

X, y = make_rows(600)
FRAME = pd.DataFrame(X).add_prefix("x").assign(y=y, time=np.arange(len(y)), shop=y > 0)
FEATURES = list(FRAME.columns[: X.shape[1]])


@pytest.fixture(scope="module")
def model():
    fitted = DaskGBMRegressor(**SMALL, timeout=1)
    fitted.booster_ = GBMRegressor(**SMALL).fit(X, y, base_margin=y / 2).booster_
    return fitted


def calls_that_wait(model, frame, local_bins, distributed_bins):
    """Each call that needs the frame's rows before it returns, and the step that it waits in."""
    rows, lazy_X, lazy_y = frame[FEATURES], *chunked(200, X, y)
    by_time = frame.set_index("time")  # Dask will read it to find the divisions.
    lazy_shop, local = frame["shop"].to_dask_array(), GBMRegressor(**SMALL)
    margin = frame["y"].to_dask_array(lengths=(200,) * 3)
    return [
        ("compute the score", partial(model.score, lazy_X, lazy_y, base_margin=margin)),
        ("partitions of X", partial(model.score, rows, frame["y"], base_margin=frame["y"])),
        ("partitions of X", partial(model.predict, rows.to_dask_array(), base_margin=y)),
        ("partitions of X", partial(model.predict, rows, base_margin=FRAME["y"])),
        ("count the rows of X", partial(model.predict, rows, base_margin=y)),
        ("compute base_margin", partial(model.predict, X, base_margin=frame["y"])),
        ("divisions", partial(model.predict, by_time[FEATURES], base_margin=by_time["y"])),
        ("compute groups", partial(cv, local, distributed_bins, groups=lazy_shop)),
        ("compute groups", partial(cv, local, local_bins, groups=frame["time"])),
        ("rows of fold 0", partial(cv, local, local_bins, folds=[(lazy_shop, ~lazy_shop)])),
    ]


def test_a_frozen_worker_ends_each_call_with_its_name_and_the_step(client, model, monkeypatch):
    monkeypatch.setattr("gpugbm.dask.versions._MIN_ANSWER_SECONDS", 1)
    monkeypatch.setattr("gpugbm.estimators.dataset.Execution", partial(Execution, timeout=1))
    monkeypatch.setattr(Execution, "timeout", 1)
    victim, process = client.run(os.getpid).popitem()
    frame = client.persist(dd.from_pandas(FRAME, npartitions=3), workers=[victim])
    wait(frame)
    with Dataset(X, y) as local_bins, Dataset(*chunked(200, X, y)) as distributed_bins:
        steps, calls = zip(
            *calls_that_wait(model, frame, local_bins, distributed_bins), strict=True
        )
        with ThreadPoolExecutor(len(calls)) as pool:
            os.kill(process, signal.SIGSTOP)
            try:
                errors = [each.exception(120) for each in [pool.submit(call) for call in calls]]
            finally:
                os.kill(process, signal.SIGCONT)
    for step, error in zip(steps, errors, strict=True):
        assert isinstance(error, TimeoutError), (step, error)
        assert step in str(error) and victim in str(error)
    assert victim in client.nthreads()  # It may be busy with somebody else's task.
    assert Client.current() is client


def test_a_graph_that_does_not_advance_ends_although_all_workers_are_alive(client, model):
    def held_up(block):
        Event("go on").wait(120)
        return block

    frame = dd.from_pandas(FRAME, npartitions=2).map_partitions(held_up, meta=FRAME[:0])
    by_time = frame.set_index("time")
    try:
        with dask.config.set({"gpugbm.wait-timeout": "1s"}):
            with pytest.raises(TimeoutError, match=r"tcp://.* measure .*gpugbm\.wait-timeout"):
                model.score(frame[FEATURES], frame["y"], base_margin=y)
            with pytest.raises(TimeoutError, match=r"tcp://.* divisions .*gpugbm\.wait-timeout"):
                DaskGBMRegressor(**SMALL).fit(by_time[FEATURES], by_time["y"])
    finally:
        Event("go on").set()


def test_a_score_names_the_workers_that_cannot_fetch_from_each_other(model):
    with local_cluster(2, processes=False, protocol="tcp://") as cluster, Client(cluster) as pair:
        lazy_X, lazy_y = chunked(len(y), X, y)
        one, other = addresses = sorted(pair.nthreads())
        lazy_X, lazy_y = (
            pair.persist(lazy_X + 0, workers=one),
            pair.persist(lazy_y + 0, workers=other),
        )
        wait([lazy_X, lazy_y])
        for worker in cluster.workers.values():
            pair.sync(stop_listening, worker)
        with pytest.raises(ConnectionError, match=r"compute the score.* cannot fetch") as raised:
            model.score(lazy_X, lazy_y, base_margin=y)
    assert all(text in str(raised.value) for text in [*addresses, "firewall"])


async def stop_listening(worker):
    for listener in worker.listeners:
        listener.stop()


def test_a_task_can_score_although_all_threads_run_such_tasks(client, model):
    def score():
        by_time = dd.from_pandas(FRAME, npartitions=2).set_index("time")
        return patient(model).score(by_time[FEATURES].values, y, base_margin=y), type(get_client())

    tasks = [client.submit(score, workers=[at], pure=False) for at in client.nthreads()]
    expected = pytest.approx(model.score(X, y, base_margin=y), rel=1e-12)
    assert [task.result(120) for task in tasks] == [(expected, Client)] * len(tasks)


def patient(model):
    """The same with the default `timeout`, as a worker is silent while it imports."""
    return copy(model).set_params(timeout=60)


def test_a_score_outlives_a_worker_and_reports_the_error_of_a_task(client, model, tmp_path):
    def fatal(block):
        if first_time(tmp_path / "killed"):
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    lazy_X, lazy_y = chunked(200, X, y)
    found = patient(model).score(lazy_X.map_blocks(fatal, meta=X[:0]), lazy_y, base_margin=y)
    assert found == pytest.approx(model.score(X, y, base_margin=y), rel=1e-12)
    assert (tmp_path / "killed").exists()
    with pytest.raises(ZeroDivisionError):
        patient(model).score(lazy_X.map_blocks(lambda _: 1 / 0, meta=X[:0]), lazy_y, base_margin=y)


# The rest reads the source. It knows a wait by its name, so it cannot see one that hides in
# `len(frame)` or `np.asarray(array)`; those are left to the tests above.

PACKAGES = ("cluster", "dask", "estimators", "model_selection")
# The calls that wait, and for each the position of its timeout, if it takes one by position.
WAITS = dict.fromkeys(["exception", "join", "result", "select"], 0)
WAITS |= dict.fromkeys(["acquire", "connect", "get", "wait", "wait_for"], 1)
WAITS |= dict.fromkeys(["as_completed", "categorize", "compute", "compute_chunk_sizes", "persist"])
WAITS |= dict.fromkeys(["accept", "recv", "recv_into", "sendall", "sync", "synchronize"])
# A loop around one of these is a wait too, unless it has one of the checks that end it.
POLLS = {"ask", "_ask", "check_workers", "get_snapshot", "_poll", "receive", "sleep"}
POLLS |= WAITS.keys() - {"get", "join"}  # In a loop, those are a dict's and a string's.
CHECKS = {"check_progress", "check_can_start", "limit", "note_waiting", "raise_if_cancelled"}

# What bounds each wait that has no deadline of its own, by its file, function and name.
BOUNDED_ELSEWHERE = {
    "it does not wait: the result is there, or the socket does not block": [
        "cluster/sockets _exchange recv_into",
        "dask/channel _flush get",
        "dask/channel _listen get",
        "dask/channel wait_for result",
        "dask/connections __exit__ result",
        "dask/connections connect result",
        "dask/scheduler_link _run result",
        "dask/versions _known result",
    ],
    "the rank's cancellation, which the client's deadlines bring about": [
        "cluster/nccl _run wait",
        "cluster/nccl _poll while",
        "dask/channel _listen while",
        "dask/channel send_last wait_for",
        "dask/connections _exchange gather",
        "dask/connections open_collective connect",
    ],
    "no thread waits for it, and it ends with its connection": [
        "dask/connections _accept accept",
        "dask/connections _close close",
        "dask/connections accept wait",
        "dask/connections accept write",
        "dask/scheduler_plugin _evict remove_worker",
    ],
    "nothing waits for it, and it lasts for as long as the data that it holds": [
        "dask/between_attempts _free_after_fit while",
        "dask/held_shards hold_bins while",
        "dask/stored_block _watch while",
    ],
    "it ends when no result is left to spill": ["dask/worker_memory make_room while"],
    "`check_progress`, on the client": [
        "dask/attempt supervise while",
        "dask/persisted_data load while",
        "dask/reading turn wait_for",
    ],
    "each worker's deadline for naming its version": [
        "dask/versions await_answers while",
        "dask/versions _ask run",
    ],
    "the timeout that is set around each of its coroutines": [
        "dask/scheduler_link _gather gather",
        "dask/scheduler_link _probe gather",
        "dask/scheduler_link _run while",
        "dask/scheduler_link enqueue run_on_scheduler",
        "dask/scheduler_link find_unreachable gather",
        "dask/scheduler_requests call_with_retries while",
    ],
    "the deadlines of the fits that are ahead in the queue": ["dask/supervisor _await_turn while"],
    "`graph_runner.wait_for`, unless there is no cluster to wait for": [
        "dask/alignment persist_together persist",
        "dask/graph_runner compute compute",
        "dask/graph_runner persist persist",
        "estimators/handle in_memory compute",
    ],
}


def name_of(node):
    """The last name in `a.b.name` or in `a.b.name(...)`."""
    node = node.func if isinstance(node, ast.Call) else node
    return getattr(node, "attr", None) or getattr(node, "id", "")


def lacks_deadline(call, has_queues):
    name, owner = name_of(call), name_of(getattr(call.func, "value", None))
    options = {option.arg: ast.unparse(option.value) for option in call.keywords}
    if options.get("timeout", options.get("callback_timeout", "None")) != "None":
        return False
    if owner in ("client", "_client"):  # Nearly all of its methods wait for the scheduler.
        return name != "submit" and options.get("sync") != "False"
    if name not in WAITS or owner.endswith(("runner", "supervisor", "channel")):  # Those are ours.
        return False
    if name == "get" and not has_queues:
        return False
    is_event = name == "wait" and owner not in ("", "asyncio", "distributed")
    position = 0 if is_event else WAITS[name]
    given = [] if position is None else call.args[position : position + 1]
    return not given or ast.unparse(given[0]) == "None"


def is_endless(loop):
    called = {name_of(node) for node in ast.walk(loop) if isinstance(node, ast.Call)}
    awaits = any(isinstance(node, ast.Await) for node in ast.walk(loop))
    has_deadline = called & CHECKS or "deadline" in map(name_of, ast.walk(loop))
    return (awaits or called & POLLS) and not has_deadline


def find_unbounded_waits(sources):
    """The file, function and name of each wait without a deadline, given each file's text."""
    trees = {file: ast.parse(text) for file, text in sources.items()}
    nodes = [node for tree in trees.values() for node in ast.walk(tree)]
    # What these coroutines wait for is checked where they are defined or called.
    checked = {node.name for node in nodes if isinstance(node, ast.AsyncFunctionDef)}
    checked |= {"sleep", *WAITS}

    def visit(node, file, function):
        match node:
            case ast.AsyncWith() if name_of(node.items[0].context_expr) == "timeout":
                return
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                function = function or node.name
            case ast.Await() if name_of(node.value) not in checked:
                yield f"{file} {function} {name_of(node.value)}"
            case ast.Call() if lacks_deadline(node, "from queue " in sources[file]):
                yield f"{file} {function} {name_of(node)}"
            case ast.While() if is_endless(node):
                yield f"{file} {function} while"
        for child in ast.iter_child_nodes(node):
            yield from visit(child, file, function)

    return {found for file, tree in trees.items() for found in visit(tree, file, "")}


def test_each_wait_in_the_source_has_a_deadline_or_a_known_bound():
    root = Path(gpugbm.__file__).parent
    paths = [path for package in PACKAGES for path in (root / package).glob("*.py")]
    sources = {f"{path.parent.name}/{path.stem}": path.read_text("utf-8") for path in paths}
    known = {wait for waits in BOUNDED_ELSEWHERE.values() for wait in waits}
    assert find_unbounded_waits(sources) == known


@pytest.mark.parametrize(
    ("unbounded", "bounded"),
    [
        ("X.shape[0].compute()", "runner.compute([X.shape[0]], 'counting')"),
        ("self.client.nthreads()", "client.sync(client.nthreads, callback_timeout=5)"),
        ("client.get(graph, keys)", "client.get(graph, keys, sync=False)"),
        ("future.result(timeout=None)", "future.result(5)"),
        ("distributed.wait(futures)", "distributed.wait(futures, 5)"),
        ("event.wait()", "event.wait(5)"),
        ("thread.join()", "', '.join(names)"),
        ("from queue import Queue; Queue().get(True)", "lengths.get(key)"),
        ("await comm.read()", "async with asyncio.timeout(5): await comm.read()"),
        ("while not event.wait(1): pass", "while not event.wait(1): token.raise_if_cancelled()"),
        ("while not done: sleep(1)", "while monotonic() < deadline: sleep(1)"),
    ],
)
def test_the_check_of_the_source_tells_the_two_kinds_apart(unbounded, bounded):
    assert find_unbounded_waits({"file": f"async def function():\n    {unbounded}"})
    assert not find_unbounded_waits({"file": f"async def function():\n    {bounded}"})
