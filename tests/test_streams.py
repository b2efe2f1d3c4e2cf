"""Whichever streams the user works on, the results are the same.

The emulator runs a stream's work only when something waits for it, so a missing wait shows as
values that were never written.
"""

from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext

import numpy as np
import pytest

from gpugbm import GBMRegressor, Metric
from gpugbm.backend import select_device
from gpugbm.data.adapters import open_adapter
from gpugbm.data.blocks import ALL
from gpugbm.data.schema import Schema
from gpugbm.data.tables.read import read_adapter

pytestmark = pytest.mark.gpu

X = np.random.default_rng(0).normal(size=(300, 3))
y = X[:, 0] * X[:, 1] + X[:, 2]
TINY = {"n_estimators": 3, "max_depth": 2, "max_bin": 16}


@pytest.fixture
def cupy():
    import cupy

    yield cupy
    cupy.cuda.Stream.null.use()


def new_stream():
    import cupy

    return cupy.cuda.Stream(non_blocking=True)


@contextmanager
def using(stream):
    """The other way to change streams, which is never undone."""
    yield stream.use()


WAYS = pytest.mark.parametrize("switch", [lambda stream: stream, using], ids=["with", "use"])


def fingerprint(device, *data, eval_set=None, **parameters):
    model = GBMRegressor(**TINY, device=device, **parameters)
    return model.fit(*data, eval_set=eval_set).booster_.fingerprint


def filled_late(array):
    """A copy on the GPU that is wrong until the work queued on the current stream has run."""
    import cupy

    halves, copy = cupy.asarray(array / 2), cupy.zeros(array.shape)
    cupy.cuda.runtime.deviceSynchronize()
    return cupy.add(halves, halves, out=copy)


@WAYS
@pytest.mark.parametrize("kind", ["cuda", "cpu"])
def test_a_call_follows_the_callers_work_and_leaves_their_stream_current(cupy, switch, kind):
    expected, stream = GBMRegressor(**TINY, device="cpu").fit(X, y), new_stream()
    with switch(stream):
        model = GBMRegressor(**TINY, device=kind).fit(filled_late(X), y)
        assert cupy.cuda.get_current_stream() is stream
        predicted = model.predict(filled_late(X))
        assert cupy.cuda.get_current_stream() is stream
        np.testing.assert_array_equal(predicted.get(), expected.predict(X))
    assert model.booster_.fingerprint == expected.booster_.fingerprint


def test_a_fit_that_fails_leaves_the_callers_stream_current(cupy):
    stream = new_stream().use()
    with pytest.raises(ZeroDivisionError):
        fingerprint("cuda", X, y, objective=lambda y, raw: 1 / 0)
    assert cupy.cuda.get_current_stream() is stream


@WAYS
def test_an_objective_may_work_on_any_stream_and_need_not_wait(cupy, switch):
    def objective(target, raw):
        with nullcontext() if isinstance(raw, np.ndarray) else switch(new_stream()):
            return raw - target, raw * 0 + 1

    expected = fingerprint("cpu", X, y, objective=objective)
    assert fingerprint("cuda", X, y, objective=objective) == expected
    assert cupy.cuda.get_current_stream() == cupy.cuda.Stream.null


@WAYS
def test_a_metric_starts_on_the_callers_stream_and_may_leave_it(cupy, switch):
    seen = []

    def metric(target, predicted):
        seen.append(cupy.cuda.get_current_stream())
        with switch(new_stream()):
            return 0.0

    with new_stream() as stream:
        found = fingerprint("cuda", X, y, eval_set=[(X, y)], eval_metric=Metric(metric))
    assert found == fingerprint("cpu", X, y)
    assert seen == [stream] * TINY["n_estimators"]


@WAYS
def test_a_callback_starts_on_the_callers_stream_and_may_leave_it(cupy, switch):
    seen = []

    def callback(event):
        seen.append(cupy.cuda.get_current_stream())
        with switch(new_stream()):
            pass

    with new_stream() as stream:
        found = fingerprint("cuda", X, y, callbacks=[callback])
    assert found == fingerprint("cpu", X, y)
    assert seen == [stream] * TINY["n_estimators"]


def test_objectives_wait_for_the_gpu_while_other_threads_record_graphs(cupy):
    def fit(kind):
        return fingerprint(kind, X, y, objective=lambda target, raw: (raw - target, raw * 0 + 1))

    expected = fit("cuda")
    with ThreadPoolExecutor(3) as threads:
        assert set(threads.map(fit, ["cuda"] * 6)) == {expected}


def test_a_dropped_prediction_is_not_reused_while_the_callers_stream_has_yet_to_read_it(cupy):
    """CuPy's pool at once lends freed memory to the stream that it was allocated on."""
    model = GBMRegressor(**TINY, device="cpu").fit(X, y)
    expected = model.predict(X)
    first, second, slow = cupy.asarray(X), cupy.asarray(-X), new_stream()
    cupy.cuda.runtime.deviceSynchronize()
    model.set_params(device="cuda")
    with slow:
        doubled = 2 * model.predict(first)
    with new_stream():
        model.predict(second).get()
    np.testing.assert_array_equal(doubled.get(slow), 2 * expected)


def test_other_threads_of_a_fit_read_its_table_only_after_the_callers_work(cupy):
    with new_stream(), ThreadPoolExecutor(1) as helper:
        table = read_adapter(open_adapter(filled_late(X)), Schema(X.shape[1], None))
        found = helper.submit(lambda: table.dense(ALL, ALL).get()).result()
    np.testing.assert_array_equal(found, X)


def test_a_graph_keeps_its_temporaries_and_records_no_allocation(cupy):
    pool, was_capturing, kept = cupy.cuda.MemoryPool(), [], []

    def allocate(n_bytes):
        was_capturing.append(cupy.cuda.get_current_stream().is_capturing())
        return pool.malloc(n_bytes)

    def work():
        kept.append(values + 0)  # As the first call keeps its memory, the recorded one needs more.
        values[...] = 2 * (kept[-1] + 1)

    with select_device("cuda", None) as device, cupy.cuda.using_allocator(allocate):
        values, recorder = cupy.zeros(1000), device.make_recorder()
        recorder.replay(work)
        was_capturing.clear()
        recorder.replay(work)
        assert was_capturing and not any(was_capturing)
        others = [cupy.full(1000, -1.0) for _ in range(4)]
        recorder.replay(work)
        assert len(kept) == 2 and (values == 14).all() and (cupy.stack(others) == -1).all()
        recorder.close()
