"""The objects of `cudf.pandas`, which pass for pandas' or NumPy's, and may hold cuDF's or CuPy's.

They are read as what they hold at the moment, so that no data moves.
"""

import sys
from typing import Any


def is_proxy(value: object) -> bool:
    # Another thread may still be importing the module, and then there are no proxies yet.
    check = getattr(sys.modules.get("cudf.pandas"), "is_proxy_object", None)
    return check is not None and check(value)


def unwrap(value: Any) -> Any:
    """Its public methods each ask for one library's object, and would copy the other's."""
    return value._fsproxy_wrapped if is_proxy(value) else value
