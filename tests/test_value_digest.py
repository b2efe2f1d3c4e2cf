import logging
import os
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pytest

from gpugbm import Booster, GBMRegressor
from gpugbm.callbacks.value_digest import digest_of
from tests.forests import random_booster


def defined(source):
    namespace = {"np": np, "partial": partial}
    exec(source, namespace)
    return namespace["f"]


TEMPLATES = [
    "def f(y, raw): return raw - y, np.full_like(y, {})",
    "def f(y, raw, scale={}): return scale * raw",
    "def f(y, raw, *, scale={}): return scale * raw",
    "scale = {}\ndef f(y, raw): return [scale * each for each in raw]",
    "def helper(x): return x * {}\ndef f(y, raw): return helper(raw)",
    "f = (lambda scale: lambda y, raw: scale * raw)({})",
    "f = partial(np.multiply, {})",
    "table = np.array([0, {}])\ndef f(y, raw): return table[y]",
    "table = dict(a=[set('abcdef'), {}])\ndef f(y, raw): return table[y], f",
    "class Loss:\n def __call__(self, y, raw): return {}\nf = Loss()",
    "class Loss:\n def of(self, y, raw): return self.scale\nf = Loss()\nf.scale = {}\nf = f.of",
    "class A: pass\nf = A()\nf.inner = A()\nf.inner.scales = [{}]",
    "import numba\n@numba.njit\ndef f(y, raw): return {}",
]


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_functions_digest_follows_what_it_computes(template):
    first, moved, other = (
        digest_of(defined(source))
        for source in (template.format(1), "\n\n" + template.format(1), template.format(2))
    )
    assert first == moved != other


@pytest.mark.parametrize("template", [*TEMPLATES[3:7:2], TEMPLATES[8], *TEMPLATES[10:12]])
def test_a_captured_booster_counts_by_its_trees(template):
    def digest(seed):
        namespace = {"booster": random_booster(seed, base_score=[0.0])}
        exec(template.format("booster"), namespace)
        return digest_of(namespace["f"])

    assert digest(0) == digest(0) != digest(1)


@pytest.mark.parametrize("cls", [Booster, GBMRegressor])
def test_a_release_that_adds_a_method_keeps_the_digest_of_a_function_that_names_its_class(
    cls, monkeypatch
):
    before = digest_of(lambda event: isinstance(event, cls))
    monkeypatch.setattr(cls, "added", lambda self: None, raising=False)
    assert digest_of(lambda event: isinstance(event, cls)) == before


def test_digests_are_the_same_in_another_process():
    script = (
        "from tests.test_value_digest import *\n"
        "print(digest_of([defined(template.format(1)) for template in TEMPLATES]))"
    )
    environment = os.environ | {"PYTHONHASHSEED": "1", "PYTHONPATH": os.pathsep.join(sys.path)}
    printed = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert printed.strip() == digest_of([defined(template.format(1)) for template in TEMPLATES])


def test_without_state_a_growing_log_does_not_count_but_a_setting_does():
    def recorder(log, every):
        return lambda event: event.round % every or log.append(event)

    def digest(*arguments):
        return digest_of(recorder(*arguments), with_state=False)

    assert digest([], 5) == digest([1, 2], 5) != digest([], 6)


def test_what_a_function_merely_holds_is_neither_computed_nor_explored():
    import dask.array as da

    def digest(*held):
        return digest_of(lambda: held)

    lazy = da.ones(3).map_blocks(lambda block: 1 / 0, meta=np.ones(0))
    logger = logging.getLogger("a user's")
    before = digest(lazy, logger, threading.Lock())
    logging.getLogger("another")
    assert digest(lazy, logger, threading.Lock()) == before
