"""Every kernel compiles to machine code for GPUs from Turing to Blackwell. This needs none."""

import importlib
import pkgutil
from types import SimpleNamespace

import numpy as np
import pytest
from numba import typeof

from gpugbm.objectives.registry import OBJECTIVES, Objective
from gpugbm_kernels import eval_rows, layout, predict, ranking, shap

pytestmark = [pytest.mark.cuda_packages, pytest.mark.parametrize("arch", [75, 80, 90, 120])]


DERIVATIVES = {
    one.derivatives.__qualname__: one.derivatives
    for one in OBJECTIVES
    if one.derivatives is not Objective.derivatives
}


def array(dtype, ndim=1):
    return np.empty((2,) * ndim, dtype)


def example_arguments():
    f8, i8, i4, u8 = map(array, ("f8", "i8", "i4", "u8"))
    lines, block, pairs, table = array("f8", 2), array("f4", 2), array("f4", 3), array("i8", 2)
    features, columns = array(layout.FEATURE), array(layout.COLUMN)
    fine = array("u2", 2), array(layout.FINE_COLUMN)
    bins = layout.BinnedMatrix(array("u1", 3), array("u1", 2), columns, *fine, i8, array("u4"))
    rows = layout.RowBuffers(
        pairs, pairs, lines, array("u4", 2), array("i4", 3), i4, i8, array("u1", 2)
    )
    buffers = layout.TreeBuffers(
        settings=array(layout.SETTINGS),
        state=array(layout.STATE),
        features=features,
        is_held=array(bool),
        categorical=i4,
        noise_features=i4,
        interactions=table,
        exponents=table,
        nodes=array(layout.NODE),
        counts=i8,
        category_sets=array("u4", 2),
        splits=i4,
        builds=array(layout.BUILD),
        queues=array("i4", 2),
        histograms=array("i8", 3),
        candidates=array(layout.CANDIDATE, 2),
        proposals=array("i8", 3),
    )
    nodes = predict.Nodes(f8, i8, f8, i8)
    forest, sparse = (
        predict.Forest(nodes, u8, i8, array(bool), i4, i4),
        predict.SparseRows(i8, i4, f8),
    )
    paths = shap.Paths(u8, f8, f8, f8, u8, f8, f8, array("u8", 2))
    stack, lambdas = (
        shap.Stack(array("u1", 2), array("f8", 3), array("f8", 3), array("f8", 3)),
        ranking.Lambdas(f8, f8, f8),
    )
    grown, branches = (buffers.state, buffers.nodes), array(eval_rows.BRANCH)
    eval_set = eval_rows.EvalRows(array("f4"), i8, i4, 0, 0, 0)
    return {
        "binning._bin_block": (block, features, i4, f8, bins, 0),
        "binning._bin_values": (f8, i4, features, f8, i4),
        "column_sample._draw": (buffers, array(bool), i4, columns, columns, i4),
        "elementwise._exp": (f8,),
        "elementwise._log": (f8,),
        **dict.fromkeys(DERIVATIVES, (0.0, lines, f8, lines, array("i8", 3))),
        "eval_rows._add_grown_tree": (
            buffers.state,
            branches,
            buffers.category_sets,
            eval_set,
            array("f8", 3),
        ),
        "eval_rows._write_branches": (*grown, features, f8, branches),
        "gradients._sample": (pairs, i8, 0, 0.0),
        "gradients._softmax": (f8, f8, lines, array("i8", 3)),
        "gradients._store": (lines, lines, f8, array("i8", 3)),
        "hashes._add_byte_hashes": (i8, bins.by_column, table),
        "hashes._mix_row_hashes": (i8, array("u4", 2)),
        "growth.choose_nodes": (rows, buffers, table, 0, 0),
        "growth.plan_leaves": (rows, buffers, table, 0),
        "growth.plan_builds": (rows, buffers, table),
        "growth.start_tree": (rows, buffers),
        "growth.total_root": (buffers, columns),
        "packing._pack": (buffers.histograms, table, array("i8", 4)),
        "packing._unpack": (buffers.histograms, i8, buffers.histograms),
        "partition.partition": (bins, rows, buffers, table, 0),
        "partition.reach_leaves": (bins, rows, buffers, table, 0),
        "partition.separate_idle_rows": (rows, buffers, table, 0),
        "predict._add_dense": (forest, block, 0, lines, 0),
        "predict._add_sparse": (forest, sparse, 0, lines, 0),
        "predict._find_dense": (forest, block, array("i4", 2)),
        "predict._find_sparse": (forest, sparse, array("i4", 2)),
        "quantiles._list_distinct": (i4, i8, table),
        "quantiles._search": (i4, i8, i8, i8, i8),
        "quantiles._write_sort_keys": (block, array("i4", 2)),
        "ranking._sort_by_counting": (f8, i8, i8, i8),
        "ranking._write_lambdas": (ranking.RankedRows(i8, f8, f8, f8, f8), lambdas),
        "exponents.count_repeated_exponents": (rows, buffers),
        "refit._add_values": (*grown, i4, lines),
        "refit._set_values": (*grown, features, i8, 0.0, lines),
        "refit._write_residuals": (*grown, i4, lines, lines, i4, i8, i4),
        "selection._choose_digits": (table, 0, 0, table),
        "selection._sum_by_digit": (i8, i4, i8, table, 0, table),
        "survival._write_terms": (0, 0.0, lines, f8, lines),
        "sums._find_largest": (lines, i8),
        "sums._sum_in_units": (lines, i8, 0, table),
        "shap._explain": (nodes, paths, block, stack, array("u4", 2), array("f8", 3)),
        "split.pick_numeric_splits": (buffers,),
        "split.accept_proposals": (buffers,),
        "split.complete_counts": (buffers, columns, array(bool)),
        "split.pick_splits": (buffers,),
        "split.search_categories": (buffers,),
        "split.search_numbers": (buffers, i8, array(bool)),
    }


def find_kernels():
    package = importlib.import_module("gpugbm_kernels.cuda")
    for module in pkgutil.iter_modules(package.__path__):
        for name, value in vars(
            importlib.import_module(f"{package.__name__}.{module.name}")
        ).items():
            if hasattr(value, "py_func") and not value.targetoptions.get("device"):
                home = value.py_func.__module__.rpartition(".")[2]  # it may be imported here
                yield f"{home}.{name}", value.py_func
    for name, derivatives in DERIVATIVES.items():
        yield name, package.gradients.kernel_for(derivatives).py_func


def test_numba_kernels(arch, monkeypatch):
    from cuda.core import Linker, LinkerOptions, ObjectCode

    from gpugbm_kernels.cuda.jit import cuda

    # Whatever the target, Numba-CUDA asks the driver which GPU a device function is for.
    gpu = SimpleNamespace(compute_capability=divmod(arch, 10))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: gpu)
    kernels, arguments = dict(find_kernels()), example_arguments()
    assert kernels.keys() == arguments.keys()
    for name, function in kernels.items():
        signature = tuple(map(typeof, arguments[name]))
        ptx, _ = cuda.compile_ptx(function, signature, cc=gpu.compute_capability)
        linker = Linker(ObjectCode.from_ptx(ptx.encode()), options=LinkerOptions(arch=f"sm_{arch}"))
        assert linker.link("cubin").code.startswith(b"\x7fELF"), name


@pytest.mark.parametrize("shares_bytes", [False, True])
@pytest.mark.parametrize("width", [4, 8, 16, 32])
def test_histogram_kernels(arch, width, shares_bytes):
    from cuda.core import Program, ProgramOptions

    from gpugbm_kernels.cuda import histogram, launch_shapes

    source = histogram.source(width, launch_shapes.SHAPES.histogram_threads, shares_bytes)
    cubin = Program(source, "c++", ProgramOptions(arch=f"sm_{arch}")).compile("cubin").code
    names = (
        "add_bytes",
        "add_fine",
        "add_entries",
        "clear_builds",
        "gather_columns",
    )
    assert all(name.encode() in cubin for name in names)


def test_the_exponents_kernel(arch):
    from cuda.core import Program, ProgramOptions

    from gpugbm_kernels.cuda.exponents import SOURCE

    cubin = Program(SOURCE, "c++", ProgramOptions(arch=f"sm_{arch}")).compile("cubin").code
    assert b"count_exponents" in cubin
