"""The emulator gives right answers, and catches planted bugs. `make test-emulator` runs this.

It tests nothing of gpugbm, and works only under `run`. Its name keeps pytest from collecting it
with the other tests.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import cupy as cp
import numpy as np
import pytest
import softgpu

np.row_stack = np.vstack  # noqa: NPY201 (Numba-CUDA 0.30 looks it up, and NumPy 2.5 lacks it)
from numba import cuda  # noqa: E402 (it needs the line above)

pytestmark = pytest.mark.filterwarnings("ignore:Grid size")
rng = np.random.default_rng(0)


def raw(body, params="int* a"):
    """A CUDA C++ kernel with this body, in which `t` is the thread's index in its block."""
    source = f'extern "C" __global__ void k({params}) {{ int t = threadIdx.x; {body} }}'
    return cp.RawKernel(source, "k")


def test_cupy_agrees_with_numpy():
    x, i = rng.normal(size=3000), rng.integers(0, 50, 3000)
    for f in [
        lambda xp, x, i: xp.exp(x) + xp.log(abs(x)) + xp.sin(x * 1e9),
        lambda xp, x, i: xp.cumsum(i[x > 0] // 7 % 3),
        lambda xp, x, i: xp.bincount(i, weights=x),
        lambda xp, x, i: xp.searchsorted(xp.sort(x), x.astype("f4")),
        lambda xp, x, i: xp.unique(i, return_counts=True)[1],
        lambda xp, x, i: x.reshape(30, 100).argmax(axis=0),
        lambda xp, x, i: xp.asfortranarray(x.reshape(30, 100)),
        lambda xp, x, i: xp.partition(xp.tile(x, 7) + xp.arange(21000) / 1e4, 20)[20],
        lambda xp, x, i: xp.argpartition(x, 20)[20],
    ]:
        np.testing.assert_allclose(
            f(cp, cp.asarray(x), cp.asarray(i)).get(), f(np, x, i), rtol=1e-11
        )


def test_random_generators_are_refused():
    with pytest.raises(NotImplementedError):
        cp.random.default_rng(0)


def test_sparse_containers():
    from cupyx.scipy.sparse import csr_matrix

    matrix = csr_matrix(
        (cp.asarray([1.0, 2.0]), cp.asarray([1, 0]), cp.asarray([0, 1, 2])), shape=(2, 2)
    )
    assert matrix[1:].T.get().toarray().tolist() == [[2], [0]]


@cuda.jit
def count_bytes(values, out):
    local = cuda.shared.array(256, np.int32)
    local[cuda.threadIdx.x] = 0
    cuda.syncthreads()
    for i in range(cuda.grid(1), values.size, cuda.gridsize(1)):
        cuda.atomic.add(local, values[i], 1)
    cuda.syncthreads()
    cuda.atomic.add(out, cuda.threadIdx.x, local[cuda.threadIdx.x])


def test_numba_kernel_in_a_cupy_graph():
    values = rng.integers(0, 256, 100_000, dtype=np.uint8)
    out, stream = cp.zeros(256, np.int64), cp.cuda.Stream(non_blocking=True)
    views = [cuda.as_cuda_array(a, sync=False) for a in (cp.asarray(values), out)]
    launch = count_bytes[8, 256, cuda.external_stream(stream.ptr)]
    cp.cuda.Device().synchronize()
    launch(*views)
    stream.begin_capture()
    launch(*views)
    graph = stream.end_capture()
    with softgpu.profile() as counted:
        graph.launch(stream)
        graph.launch(stream)
    np.testing.assert_array_equal(out.get(), 3 * np.bincount(values))
    assert (counted.host["launches"], counted.host["graph_launches"]) == (0, 2)
    name, counts = counted.kernels[0]
    assert (name, counts["global_atomics"]) == ("count_bytes", 2 * 8 * 256)


def test_warp_scan():
    out = cp.zeros(64, np.int32)
    scan = raw("""
        int v = t;
        for (int d = 1; d < 32; d *= 2) {
            int u = __shfl_up_sync(~0u, v, d);
            if (t % 32 >= d) v += u;
        }
        a[t] = v;
    """)
    scan((1,), (64,), (out,))
    np.testing.assert_array_equal(out.get(), np.arange(64).reshape(2, 32).cumsum(axis=1).ravel())


@pytest.mark.parametrize("stride, wavefronts", [(1, 1), (2, 2), (32, 32), (33, 1)])
def test_bank_conflicts_are_counted(stride, wavefronts):
    out = cp.zeros(32, np.int32)
    kernel = raw(f"__shared__ int s[2048]; a[t] = atomicAdd(s + t * {stride}, 1);")
    with softgpu.profile() as counted:
        kernel((1,), (32,), (out,))
    _, counts = counted.kernels[0]
    assert (counts["shared_wavefronts"], counts["sectors"]) == (wavefronts, 4)


@pytest.mark.parametrize("body, message", [
    ("a[t + (1 << 28)] = 1;", "outside device memory"),
    ("((int4*)(a + 1))[t] = ((int4*)a)[t];", "misaligned"),
    ("__shared__ int s[32]; s[t] = t; __syncthreads(); a[t] = s[a[t]];", "shared access"),
    ("__shared__ int s[64]; s[t] = t; a[t] = s[63 - t];", "race on shared"),
    ("if (t % 2) a[t] = __shfl_sync(~0u, t, 0); __syncthreads(); a[t]++;", "deadlock"),
])  # fmt: skip
def test_planted_bug_is_caught(body, message, capfd):
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError):
        raw(body)((1,), (64,), (cp.zeros(1024, np.int32),))
        cp.cuda.Device().synchronize()
    assert message in capfd.readouterr().err


@pytest.mark.parametrize("blocks, body, is_race", [
    (1, "a[0] += 1;", True),
    (2, "a[t] += 1;", True),
    (1, "a[t] = t + 1; a[64 + t] = ((volatile int*)a)[63 - t];", True),
    (2, "if (blockIdx.x) a[t] = 5; else a[64 + t] = a[t];", True),
    (2, "a[64 + blockIdx.x * 64 + t] = a[0]; __syncthreads(); "
        "if (blockIdx.x && !t) a[0] = 1;", True),
    (2, "if (t) atomicAdd(a, 1); else a[1 + blockIdx.x] = a[0];", True),
    (1, "a[t] = t + 1; int one = __shfl_sync(~0u, t, 1); "
        "a[64 + t] = ((volatile int*)a)[t ^ one % 32];", True),
    (1, "a[t] = t + 1; __syncwarp(); a[64 + t] = ((volatile int*)a)[t ^ 1];", False),
    (2, "atomicAdd(a, 1);", False),
    (2, "a[0] = 1;", False),
    (2, "((char*)a)[2 * t + blockIdx.x] = t;", False),
    (1, "a[t] = t + 1; __syncthreads(); a[64 + t] = a[63 - t];", False),
    (2, "a[64 * blockIdx.x + t] = 1; __threadfence(); "
        "if (atomicAdd(a + 200, 1) == 127) a[201] = a[3] + a[70];", False),
])  # fmt: skip
def test_races_on_global_memory(blocks, body, is_race, capfd):
    a = cp.zeros(1024, np.int32)
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError) if is_race else contextlib.nullcontext():
        raw(body)((blocks,), (64,), (a,))
        cp.cuda.Device().synchronize()
    assert ("race on global" in capfd.readouterr().err) == is_race


def test_serial_paths_and_crowded_atomics_are_counted():
    a = cp.zeros(1024, np.int32)
    kernel = raw("""
        int at = 8;
        while (!t && at < 108) at += a[at] + 1;
        atomicAdd(a + 512 + 8 * (t % 4), at);
    """)
    with softgpu.profile() as counted:
        kernel((1,), (64,), (a,))
    [(_, counts)] = counted.kernels
    assert (counts["longest_loads"], counts["hottest"]) == (100, 16)
    assert counts["longest"] > counts["instructions"] / 8


def test_launch_limits():
    kernel = raw(
        "extern __shared__ int s[]; s[t + 20000] = t; __syncthreads(); a[t] = s[20031 - t];"
    )
    out = cp.zeros(32, np.int32)
    for grid, shared in [((1, 70_000), 100), ((1,), 100_000)]:
        with pytest.raises(cp.cuda.driver.CUDADriverError):
            kernel(grid, (32,), (out,), shared_mem=shared)
    kernel.max_dynamic_shared_size_bytes = 100_000
    kernel((1,), (32,), (out,), shared_mem=100_000)
    assert out[0] == 31


def test_a_missing_wait_reads_stale_data():
    out, stream = cp.zeros(32, np.int32), cp.cuda.Stream(non_blocking=True)
    cp.cuda.Device().synchronize()
    raw("a[t] = 7;")((1,), (32,), (out,), stream=stream)
    assert out.get()[0] == 0
    stream.synchronize()
    assert out.get()[0] == 7


def test_unmarked_multiply_add_is_fused():
    x = 1 + 2.0**-30
    for expression, expected in [
        ("a[0] * a[0] - a[1]", 2.0**-60),
        ("__dmul_rn(a[0], a[0]) - a[1]", 0.0),
    ]:
        a = cp.asarray([x, x * x])
        raw(f"a[0] = {expression};", "double* a")((1,), (1,), (a,))
        assert a[0] == expected


def run_ptx(body, words, functions=""):
    """Run PTX in one thread, with %a pointing at `words`, and return them."""
    header = ".version 8.0\n.target sm_90\n.address_size 64\n"
    registers = ".reg .b32 %r<9>; .reg .b64 %a; .reg .pred %p; ld.param.u64 %a, [a];"
    module, a = cp.cuda.Module(), cp.asarray(words, np.uint32)
    module.load(f"{header}{functions}\n.entry k(.param .u64 a) {{ {registers} {body} }}\0".encode())
    module.get_function("k")((1,), (1,), (a,))
    return a.get().tolist()


@pytest.mark.parametrize("body, expected", [
    ("mul.f32 %r2, %r1, %r1; ld.v2.b32 {%r2, %r3}, [%a]; add.f32 %r0, %r2, %r2;", 0x40800000),
    (".shared .align 16 .b32 s[3]; st.shared.b32 [s], 9; "
     '.pragma "used_bytes_mask 4095"; ld.shared.v4.b32 {%r0, %r1, %r2, %r3}, [s];', 9),
    ("div.rn.f32 %r0, 0f00000000, 0f00000000;", 0x7FFFFFFF),
    ("st.b32 [%a], 1; atom.global.add.f32 %r0, [%a], 0f00000001; ld.b32 %r0, [%a];", 0),
    ("setp.eq.u32 %p, 0, 1; set.eq.and.u32.u32 %r0, 1, 1, %p;", 0),
    (".local .b32 x; .reg .b64 %x; cvta.local.u64 %x, x; "
     "isspacep.global %p, %x; selp.b32 %r0, 1, 0, %p;", 0),
    ("mov.b32 %r0, 0; call leave;", 0x40000000),
    ("fns.b32 %r0, 0xAAAAAAAA, 3, -2;", 1),
    ("dp4a.u32.s32 %r0, 0xFF02, 0xFF03, 1000;", 751),
    ("mul24.lo.s32 %r0, 0x1FFFFFF, 3; sad.s32 %r0, %r0, 4, 10;", 17),
    (".reg .f16 %h; mov.b16 %h, 0X4000U; ex2.approx.f16 %h, %h; "
     "fma.rn.f16 %h, %h, %h, %h; min.f16 %h, %h, %h; cvt.rni.u32.f16 %r0, %h;", 20),
])  # fmt: skip
def test_instruction(body, expected):
    body = f"ld.b32 %r1, [%a+4]; {body} st.b32 [%a], %r0;"
    assert run_ptx(body, [0x40000000, 0], ".func leave { exit; }")[0] == expected


def test_each_kernel_has_its_own_shared_memory(capfd):
    kernel = """
        extern "C" __global__ void k%d(int* a) {
            __shared__ int s[12000];
            s[a[0]] = 5;
            __syncthreads();
            a[0] = s[a[1]];
        }
    """
    module, a = cp.RawModule(code="".join(kernel % i for i in range(8))), cp.zeros(2, np.int32)
    module.get_function("k7")((1,), (1,), (a,))
    assert a[0] == 5
    with pytest.raises(cp.cuda.runtime.CUDARuntimeError):
        module.get_function("k0")((1,), (1,), (cp.full(2, 12000, np.int32),))
        cp.cuda.Device().synchronize()
    assert "shared access" in capfd.readouterr().err


def test_a_spinning_thread_lets_its_block_run():
    out = cp.zeros(2, np.int32)
    kernel = raw("""
        if (t % 32 == 0) {
            atomicAdd(a, 1);
            while (atomicOr(a, 0) < 2);
            atomicAdd(a + 1, 1);
        }
    """)
    kernel((1,), (64,), (out,))
    assert out[1] == 2


@pytest.mark.parametrize("options", [{"lineinfo": True}, {"debug": True, "opt": False}])
def test_numba_kernel_with_line_numbers(options):
    @cuda.jit(**options)
    def twice(x):
        return 2 * x

    @cuda.jit(**options)
    def kernel(a):
        a[0] = twice(a[0])

    a = cp.ones(1)
    kernel[1, 1](a)
    assert a[0] == 2


def test_numba_cache_across_processes(tmp_path):
    (script := tmp_path / "cached.py").write_text(
        "import numpy as np\nnp.row_stack = np.vstack\nfrom numba import cuda\n"
        "@cuda.jit(cache=True)\ndef k(a): a[0] = 7\n"
        "a = np.zeros(1, int); k[1, 1](a); print(a[0], len(k.stats.cache_hits))"
    )
    env = {**os.environ, "NUMBA_CACHE_DIR": str(tmp_path)}
    printed = [subprocess.check_output([sys.executable, script], env=env).split() for _ in range(2)]
    assert printed == [[b"7", b"0"], [b"7", b"1"]]


def test_numba_kernel_in_a_cuda_core_graph():
    from cuda.core import Device

    Device().set_current()
    values = cuda.to_device(np.arange(256, dtype=np.uint8))
    out, stream = cuda.to_device(np.zeros(256, np.int64)), Device().create_stream()
    builder = stream.create_graph_builder().begin_building()
    count_bytes[1, 256, builder.stream](values, out)
    graph = builder.end_building().complete()
    graph.launch(stream)
    graph.launch(stream)
    stream.sync()
    assert (out.copy_to_host() == 2).all()


@pytest.mark.parametrize("mistake", ["Unjoined", "Invalidated"])
def test_capture_mistake_is_caught(mistake):
    runtime, a = cp.cuda.runtime, cp.zeros(32, np.int32)
    origin, fork = cp.cuda.Stream(non_blocking=True), cp.cuda.Stream(non_blocking=True)
    origin.begin_capture(runtime.streamCaptureModeGlobal)
    if mistake == "Unjoined":
        fork.wait_event(origin.record())
        a.data.memset_async(0, 4, fork)
    else:
        with pytest.raises(runtime.CUDARuntimeError):
            runtime.malloc(8)
    with pytest.raises(runtime.CUDARuntimeError, match=f"cudaErrorStreamCapture{mistake}"):
        origin.end_capture()


def test_a_graph_reads_host_memory_when_launched():
    host, a, stream = np.zeros(1, np.int32), cp.zeros(1, np.int32), cp.cuda.Stream()
    stream.begin_capture()
    ctypes.CDLL("libcuda.so.1").cuMemcpyAsync(
        *map(ctypes.c_void_p, (a.data.ptr, host.ctypes.data, 4, stream.ptr))
    )
    graph, host[0] = stream.end_capture(), 7
    graph.launch(stream)
    assert a[0] == 7


def test_pinned_memory_and_2d_copies():
    host, a = np.zeros((3, 4)), cp.arange(6.0)
    with cuda.pinned(host):
        cp.cuda.runtime.memcpy2DAsync(
            host.ctypes.data, 32, a.data.ptr, 16, 16, 3, cp.cuda.runtime.memcpyDeviceToHost, 0
        )
        assert not host.any()
        cuda.synchronize()
        assert host[:, :2].tolist() == [[0, 1], [2, 3], [4, 5]]
        cp.cuda.runtime.memset(host.ctypes.data, 0, host.nbytes)
        assert not host.any()


def test_a_host_callback_needs_no_wait():
    called, stream = threading.Event(), cp.cuda.Stream(non_blocking=True)
    stream.launch_host_func(threading.Event.set, called)
    assert called.wait(30)


@pytest.fixture(scope="module")
def client():
    from dask_cuda import LocalCUDACluster
    from distributed import Client

    with (
        LocalCUDACluster(host="127.0.0.1", dashboard_address=None) as cluster,
        Client(cluster) as client,
    ):
        yield client


def on_each_rank(client, function, *args):
    return [
        client.submit(function, *args, rank, workers=[w])
        for rank, w in enumerate(client.nthreads())
    ]


def test_a_finished_poll_counts_as_a_wait():
    out, stream, kernel = cp.zeros(32, np.int32), cp.cuda.Stream(), raw("a[t] = 7;")
    with softgpu.profile() as counted:
        kernel((1,), (32,), (out,), stream=stream)
        assert stream.done and stream.done
    assert counted.host["syncs"] == 1


def test_abort_waits_for_captured_graphs():
    from cupy.cuda import nccl

    comm, stream, a = (
        nccl.NcclCommunicator(1, nccl.get_unique_id(), 0),
        cp.cuda.Stream(),
        cp.arange(4),
    )
    stream.begin_capture()
    comm.allReduce(a.data.ptr, a.data.ptr, 4, nccl.NCCL_INT64, nccl.NCCL_SUM, stream.ptr)
    graph = stream.end_capture()
    graph.launch(stream)
    abort = threading.Thread(target=comm.abort)
    abort.start()
    abort.join(0.3)
    assert abort.is_alive()
    del graph
    abort.join(5)
    assert not abort.is_alive()


def sum_ranks(unique_id, rank):
    from cupy.cuda import nccl

    comm, stream = nccl.NcclCommunicator(2, unique_id, rank), cp.cuda.Stream()
    a = cp.arange(4) * (rank + 1)
    comm.allReduce(a.data.ptr, a.data.ptr, 4, nccl.NCCL_INT64, nccl.NCCL_SUM, stream.ptr)
    total = a.get().tolist()
    if rank == 0:  # rank 1 never joins this second sum
        comm.allReduce(a.data.ptr, a.data.ptr, 4, nccl.NCCL_INT64, nccl.NCCL_SUM, stream.ptr)
        time.sleep(0.2)
        assert not stream.done
        comm.abort()
        stream.synchronize()
        assert a.get().tolist() != total
    return total


def test_nccl_across_dask_cuda_workers(client):
    from cupy.cuda import nccl

    assert (
        client.gather(on_each_rank(client, sum_ranks, nccl.get_unique_id())) == [[0, 3, 6, 9]] * 2
    )
    assert not list(Path("/tmp").glob(f"softgpu-nccl-{os.getpid()}-*"))


def sum_ranks_without_blocking(unique_id, rank):
    import nccl.core as nccl

    def poll():
        while error := int(comm.get_async_error()):
            assert error == 7  # in progress

    a, stream = cp.arange(4) * (rank + 1), cp.cuda.Stream()
    comm = nccl.Communicator.init(
        2, rank, nccl.UniqueId.from_bytes(unique_id), config=nccl.NCCLConfig(blocking=False)
    )
    poll()
    comm.allreduce(a, a, nccl.SUM, stream=stream.ptr)
    assert a[1] == rank + 1  # the sum joins the stream only at the next poll
    poll()
    if rank == 1:  # this rank never waits for its stream, yet rank 0 gets the sum
        return threading.Timer(3, lambda: (a, stream, comm.abort())).start()
    total = a.get().tolist()
    comm.allreduce(a, a, nccl.SUM, stream=stream.ptr)
    poll()
    assert not stream.done
    comm.abort()
    stream.synchronize()
    return total


def test_nccl4py_without_blocking(client):
    import nccl.core as nccl

    ranks = on_each_rank(client, sum_ranks_without_blocking, bytes(nccl.get_unique_id()))
    assert ranks[0].result(60) == [0, 3, 6, 9]


def test_cupy_chunks_move_between_workers(client):
    import dask.array as da

    parts = on_each_rank(client, cp.full, (5, 3))
    x = da.concatenate(
        [da.from_delayed(part, (5, 3), int, meta=cp.empty((0, 0), int)) for part in parts]
    )
    joined = x.rechunk(-1).compute()
    assert isinstance(joined, cp.ndarray) and joined.get()[:, 0].tolist() == [0] * 5 + [1] * 5
