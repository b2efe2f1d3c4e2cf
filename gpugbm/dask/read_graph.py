"""Rewrites the graph of a fit's lazy data, so that one task computes all of a partition.

Left to itself, Dask reads several partitions ahead of the tasks that take X and y from them, and
holds every block of X at once. Here the tasks that serve only one partition become a *group*, which
`reading.read_partition` runs as one task:

    read 0 -> filter 0 -> X 0     one group          mean of y  <-  y 0, y 1     left to Dask
                       -> y 0
    read 1 -> filter 1 -> X 1     another
                       -> y 1

Each task is in at most one group, so it runs once, and a random graph keeps X and y paired. Blocks
that are in memory already, or that the graph holds as they are, stay as they are.
"""

import operator
import pickle
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from dask._expr import HLGExpr
from dask._task_spec import convert_legacy_graph
from dask.base import collections_to_expr
from dask.core import flatten
from dask.highlevelgraph import HighLevelGraph, MaterializedLayer
from dask.order import order
from dask.sizeof import sizeof
from dask.task_spec import Alias, DataNode, GraphNode, List, Task, TaskRef
from dask.typing import Key
from distributed import Client, Future

from gpugbm.dask.alignment import persist_together
from gpugbm.dask.reading import Role, read_partition

_SHARED = -1  # in place of a group's number: the task stays Dask's own
# A group's tasks run one after another, where Dask cannot spill their results. So a task that joins
# more sources than this, as in a repartition or an aggregation, leaves its inputs to Dask.
_MOST_SOURCES = 4


def compute_blocks(
    client: Client,
    collections: Sequence[Any],
    are_features: Sequence[bool],
    before: Callable[[list[int], list[Key]], None],
    workers: Sequence[str] | None = None,
) -> list[list[Future]]:
    """Start to compute the collections together. Returns each one's blocks, in order.

    A lazy block of features becomes a `StoredBlock`. `workers` confines the tasks that have no
    restriction of their own. `before` is first called with the sizes of the data that the graph
    carries, and the keys of the results that it takes from the cluster.
    """
    graph = _Graph()
    keys = persist_together(collections, graph.add)
    keys = graph.skip_aliases(keys)
    before(*graph.sources(keys))
    roles: list[Role] = ["features" if flag else "per row" for flag in are_features]
    keys = [graph.name_outputs(own, role) for own, role in zip(keys, roles, strict=True)]
    # Features come first, so that the groups are X's partitions, and y joins them where it can.
    graph.form_groups(keys[at] for at in sorted(range(len(keys)), key=lambda at: roles[at]))
    computed = client.get(graph.fuse(keys), keys, workers=workers, sync=False)
    return [list(futures) for futures in computed]


class _Graph:
    """The tasks of all collections. Its methods are steps, to be called in their order here."""

    def __init__(self) -> None:
        self._name = uuid.uuid4().hex
        self._tasks: dict[Key, GraphNode] = {}
        self._annotations: defaultdict[Key, dict[str, Any]] = defaultdict(dict)
        self._roles: dict[Key, Role] = {}  # of the lazy outputs
        self._group_of: dict[Key, int] = {}
        self._order: list[Key] = []  # each task comes after those that it depends on

    def add(self, collections: Sequence[Any]) -> list[list[Key]]:
        """Optimise collections of one kind together, as `persist` does. Returns their keys."""
        expression = collections_to_expr(collections).optimize()
        self._tasks |= convert_legacy_graph(expression.__dask_graph__())
        for kind, by_key in expression.__dask_annotations__().items():
            for key, value in by_key.items():
                self._annotations[key][kind] = value
        return [list(flatten(keys)) for keys in expression.__dask_keys__()]

    def skip_aliases(self, outputs: Sequence[Sequence[Key]]) -> list[list[Key]]:
        """Use persisted results by their own keys. Dask would count and spill each alias again."""
        targets = {key: self._target_of(key) for key in self._tasks}
        skipped: dict[Key, Any] = {
            key: target for key, target in targets.items() if target not in self._tasks
        }
        self._tasks = {key: task for key, task in self._tasks.items() if key not in skipped}
        for key, task in self._tasks.items():
            if changed := {one: skipped[one] for one in task.dependencies if one in skipped}:
                self._tasks[key] = task.substitute(changed, key=key)
        return [[skipped.get(key, key) for key in keys] for keys in outputs]

    def sources(self, outputs: Sequence[Sequence[Key]]) -> tuple[list[int], list[Key]]:
        tasks = self._tasks.values()
        needed = set[Key]().union(*outputs, *(task.dependencies for task in tasks))
        sizes = [sizeof(task.value) for task in tasks if isinstance(task, DataNode)]
        return sizes, list(needed - self._tasks.keys())

    def name_outputs(self, keys: Sequence[Key], role: Role) -> list[Key]:
        """Give each lazy block a key that no task depends on, and that no other graph has."""
        name, outputs = f"gpugbm-block-{uuid.uuid4().hex}", list(keys)
        for position, key in enumerate(keys):
            if not self._is_held(key):
                output = outputs[position] = (name, position)
                self._tasks[output], self._roles[output] = Alias(output, key), role
        return outputs

    def _is_held(self, key: Key) -> bool:
        """Whether its value is a future or a part of the graph, and so needs no computing."""
        task = self._tasks.get(self._target_of(key))
        return task is None or isinstance(task, DataNode)

    def _target_of(self, key: Key) -> Key:
        while isinstance(task := self._tasks.get(key), Alias):
            key = task.target
        return key

    def form_groups(self, outputs: Iterable[Sequence[Key]]) -> None:
        """For one collection after another, make a group for each lazy block that has none yet.

        A group depends only on those of earlier collections, so the groups form no cycle.
        """
        # Dask's order is depth first, so a group frees each result before it reads the next source.
        self._order = sorted(self._tasks, key=order(dict(self._tasks)).__getitem__)
        # The scheduler must see a task that has restrictions or retries. It must also see each one
        # that follows a shuffle's barrier, as the shuffle sends it to the worker that has its rows.
        barriers = {key for key, task in self._tasks.items() if task.block_fusion}
        shared = self._find_joined_inputs() | {
            key
            for key, task in self._tasks.items()
            if key in self._annotations or task.dependencies & barriers or self._is_held(key)
        }
        self._claim_inputs(dict.fromkeys(shared, _SHARED))
        for keys in outputs:
            free = [key for key in keys if key in self._roles and key not in self._group_of]
            if free:
                first = len(self._group_of)  # above the number of any group so far
                self._claim_inputs({key: first + at for at, key in enumerate(free)})
                self._claim_inputs(self._find_followers(first))

    def _find_joined_inputs(self) -> set[Key]:
        """The inputs of the tasks at which too many sources meet. Such a task is a new source."""
        sources: dict[Key, set[Key]] = {}  # the lazy tasks without inputs that each one comes from
        joined: set[Key] = set()
        for key in self._order:
            inputs = [one for one in self._tasks[key].dependencies if not self._is_held(one)]
            sources[key] = set().union(*(sources[one] for one in inputs)) or {key}
            if len(sources[key]) > _MOST_SOURCES:
                joined.update(inputs)
                sources[key] = {key}
        return joined

    def _claim_inputs(self, claims: dict[Key, int]) -> None:
        """Put these tasks in their groups, with each free task that only one group needs."""
        for key in reversed(self._order):
            if key in claims and key not in self._group_of:
                group = self._group_of[key] = claims[key]
                for needed in self._tasks[key].dependencies:
                    claims[needed] = group if claims.get(needed, group) == group else _SHARED

    def _find_followers(self, first: int) -> dict[Key, int]:
        """The free tasks that come after just one of the groups from `first` on, by that group."""
        after = {key: group for key, group in self._group_of.items() if group >= first}
        followers = {}
        for key in self._order:
            if key not in self._group_of:
                groups = {after[one] for one in self._tasks[key].dependencies if one in after}
                if groups:
                    after[key] = groups.pop() if len(groups) == 1 else _SHARED
                    if after[key] != _SHARED:
                        followers[key] = after[key]
        return followers

    def fuse(self, outputs: Sequence[Sequence[Key]]) -> HLGExpr:
        """The graph to run, with a task for each group.

        All that comes from a group gets a new key. Under its old key, the cluster might still have
        a result that was made from another draw of the same random partition.
        """
        members: defaultdict[int, dict[Key, GraphNode]] = defaultdict(dict)
        renamed: dict[Key, Any] = {}
        for key in self._order:
            group, task = self._group_of.get(key, _SHARED), self._tasks[key]
            members[group][key] = task
            if group != _SHARED or not task.dependencies.isdisjoint(renamed):
                is_output = key in self._roles
                renamed[key] = key if is_output else (f"gpugbm-input-{self._name}", len(renamed))
        exported = self._roles.keys() | {
            needed
            for tasks in members.values()
            for task in tasks.values()
            for needed in task.dependencies
            if needed not in tasks
        }
        graph: dict[Key, GraphNode] = {}
        for key, task in members.pop(_SHARED, {}).items():
            if key in renamed:
                changed = {one: renamed[one] for one in task.dependencies if one in renamed}
                task = task.substitute(changed, key=renamed[key])
            graph[renamed.get(key, key)] = task
        n_blocks = sum(role == "features" for role in self._roles.values())
        for group, tasks in members.items():
            results = [(key, self._roles.get(key, "input")) for key in tasks if key in exported]
            graph |= self._fuse_group(group, tasks, results, renamed, n_blocks)
        return self._annotated(graph, outputs)

    def _fuse_group(
        self,
        group: int,
        tasks: dict[Key, GraphNode],
        results: list[tuple[Key, Role]],
        renamed: dict[Key, Any],
        n_blocks: int,
    ) -> dict[Key, GraphNode]:
        """The group's task and, if it has several results, a task that picks out each."""
        results.sort(key=operator.itemgetter(1))  # Dask serialises a tuple as its first item asks
        keys = [renamed[key] for key, _ in results]
        own_key = (f"gpugbm-read-{self._name}", group) if len(keys) > 1 else keys[0]
        inputs = list({one for task in tasks.values() for one in task.dependencies} - tasks.keys())
        fused = Task(
            own_key,
            operator.call,
            # The task imports gpugbm itself, so that the scheduler and the event loop need not.
            Task(None, pickle.loads, pickle.dumps(read_partition)),
            *(self._name, n_blocks, own_key, tasks, results, inputs),
            [key for key in inputs if self._is_held(key)],
            List(*(TaskRef(renamed.get(key, key)) for key in inputs)),
            _data_producer=any(task.data_producer for task in tasks.values()),
        )
        picks = {k: Task(k, operator.getitem, TaskRef(own_key), at) for at, k in enumerate(keys)}
        return {**picks, own_key: fused}

    def _annotated(self, graph: dict[Key, GraphNode], outputs: Sequence[Sequence[Key]]) -> HLGExpr:
        """Dask takes annotations only from layers, so each task that has some gets a layer."""
        layers = {
            f"{self._name}-{at}": MaterializedLayer({key: graph.pop(key)}, annotations)
            for at, (key, annotations) in enumerate(self._annotations.items())
            if key in graph
        }
        layers[self._name] = MaterializedLayer(graph)
        dependencies: dict[str, set[str]] = {name: set() for name in layers}
        return HLGExpr(HighLevelGraph(layers, dependencies), output_keys=outputs)
