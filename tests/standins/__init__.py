"""cuDF, dask-cudf and `cudf.pandas` for tests: the real ones if they import, or else stand-ins.

    cudf, dask_cudf = standins.import_rapids()
    X = dask_cudf.from_cudf(cudf.from_pandas(frame), npartitions=2)

Call it in a test or a fixture, as it needs CuPy and a GPU. Worker processes that start afterwards
inherit the choice; give a running cluster `client.run(standins.install)`.

The stand-ins in `packages/` follow the Python source of cuDF 26.10. They hold their data in CuPy's
memory, work on the default stream as libcudf does, and refuse what cuDF refuses. They have nothing
that cuDF lacks but much less than it has, so make data with pandas and convert it.
"""

import sys
from importlib import import_module
from pathlib import Path

PACKAGES = Path(__file__).parent / "packages"


def install():
    """Make `import cudf` work. Gives whether it is the stand-in."""
    try:
        cudf = import_module("cudf")
    except ImportError:
        # An installed cuDF that cannot run here, as without RMM, leaves some modules behind.
        for name in [name for name in sys.modules if name.partition(".")[0] == "cudf"]:
            del sys.modules[name]
        sys.path.insert(0, str(PACKAGES))
        cudf = import_module("cudf")
    return Path(cudf.__file__).is_relative_to(PACKAGES)


def import_rapids():
    """The modules `cudf` and `dask_cudf`."""
    install()
    return import_module("cudf"), import_module("dask_cudf")
