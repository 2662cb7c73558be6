"""A breadth-first search of the heap, which gives each object its shortest chain from a root.

It runs none of the program's code. References come from the garbage collector, and types are
told apart by identity, since even `isinstance` or a hash can call a method.
"""

import gc
import heapq
import operator
import sys
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import chain, compress
from types import CodeType, GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType
from typing import Any

from minivllm.snapshots.holders_roots import Namespace

CONTAINERS = (list, dict, set, deque)
MIN_CONTAINER_ITEMS = 4
LARGE = 4096  # References from one object.
_LEAVES = (
    *(str, int, float, bool, bytes, complex, type(None), CodeType),
    *(GetSetDescriptorType, MethodDescriptorType, WrapperDescriptorType),
)
_LEAF_IDS = frozenset(map(id, _LEAVES))
class_dict = vars(type)["__dict__"].__get__
class_name = vars(type)["__name__"].__get__


class OutOfTimeError(Exception):
    pass


@dataclass(eq=False, slots=True)
class Link:
    """A part of a chain that is no Python object, such as an autograd graph."""

    text: str


class _Absent:
    """Stands for a class of a library that the program has not imported."""


def array_class() -> Any:
    return getattr(sys.modules.get("numpy"), "ndarray", _Absent)


def tensor_class() -> Any:
    return getattr(sys.modules.get("torch._C"), "TensorBase", _Absent)


def torch_reader() -> Any:
    """The recorded program may not use torch, or may be in the middle of importing it."""
    spec = getattr(sys.modules.get("torch"), "__spec__", None)
    if spec is None or getattr(spec, "_initializing", False):
        return None
    from minivllm.snapshots import holders_torch

    return holders_torch


class Search:
    def __init__(self, roots: list[Namespace], ignored: Iterable[object], seconds: float) -> None:
        self.parents: dict[int, object] = dict.fromkeys(map(id, ignored))  # By the child's id.
        self.roots = {id(root.variables): root for root in roots}
        self.parents |= dict.fromkeys(self.roots)
        self.tensors: list[object] = []
        self.arrays: list[object] = []
        self.containers: list[tuple[int, object]] = []  # Each after its length.
        self.deadline = time.thread_time() + seconds
        self._queue: list[object] = []  # It keeps every object alive, so that no id is reused.
        self._torch = torch_reader()
        self._large: list[tuple[int, int, object, list[object]]] = []
        self._num_done = 0
        self._num_graphs_done = 0
        self._nodes: set[object] = set()
        self._visitors: dict[int, Callable[[Any], list[object]] | None] = {}  # By the type's id.
        names = (root.variables.get("__name__") for root in roots if root.is_users)
        self._user_modules: set[str] | None = {name for name in names if type(name) is str}
        self._library_classes: list[type] = []

    def from_users_code(self) -> None:
        """Stops at the modules and classes of libraries, which are most of the heap."""
        self._from_namespaces(of_users=True)

    def only_graphs(self) -> None:
        """When time has run out, the graphs of the tensors found so far matter most."""
        self._num_done = len(self._queue)
        self._large.clear()
        self._run()

    def from_libraries(self) -> None:
        self._user_modules = None
        for cls in self._library_classes:
            del self.parents[id(cls)]
        self._from_namespaces(of_users=False)

    def from_unreached(self, ignored: list[object], cycle: str) -> None:
        """What no variable leads to is held by native code, or else by a cycle."""
        own = [self, vars(self), *vars(self).values(), ignored]
        self.parents |= dict.fromkeys(map(id, [own, *own, *ignored]))
        self._from_rest(self._unreached(tracked_but_tuples()), cycle)

    def _unreached(self, values: list[object]) -> list[object]:
        return [value for value in values if id(value) not in self.parents]

    def _from_rest(self, rest: list[object], cycle: str) -> None:
        classes = {id(type(value)): type(value) for value in rest}
        ours = {key for key, cls in classes.items() if _is_ours(cls)}
        self._add(self._link("recorder"), [value for value in rest if id(type(value)) in ours])
        self._run()
        rest = self._unreached(rest)
        known = set(map(id, rest))
        referrers: dict[int, object] = {}
        for value in rest:
            self.check_time()
            for child in gc.get_referents(value):
                if id(child) not in self.parents and gc.is_tracked(child):
                    referrers[id(child)] = value
                    if id(child) not in known:
                        known.add(id(child))
                        rest.append(child)
        self._add(self._link("native code"), [one for one in rest if id(one) not in referrers])
        self._run()
        link = self._link(cycle)
        for value in rest:
            if id(value) not in self.parents:
                self._add(link, [self._on_cycle(value, referrers)])
                self._run()

    def _on_cycle(self, value: object, referrers: dict[int, object]) -> object:
        """Follows referrers until they repeat. An instance names a cycle better than a list."""
        path: dict[int, object] = {}
        while id(value) not in path:
            path[id(value)] = value
            referrer = referrers.get(id(value), value)
            value = value if id(referrer) in self.parents else referrer
        loop = list(path.values())[list(path).index(id(value)) :]
        return min(loop, key=lambda one: (class_name(type(one)).islower(), class_name(type(one))))

    def check_time(self) -> None:
        if time.thread_time() > self.deadline:
            raise OutOfTimeError

    def _from_namespaces(self, of_users: bool) -> None:
        for root in self.roots.values():
            if root.is_users == of_users and not root.is_ours:
                self._add(root.variables, list(dict.values(root.variables)))
        self._run()

    def _run(self) -> None:
        """A tensor that a variable leads to is named by that, and not by a graph that saved it."""
        self._drain()
        while self._num_graphs_done < len(self.tensors) or self._large:
            if self._num_graphs_done < len(self.tensors):
                self._num_graphs_done += 1
                self._add_graph(self.tensors[self._num_graphs_done - 1])
            else:
                self._add(*heapq.heappop(self._large)[2:])
            self._drain()

    def _drain(self) -> None:
        queue, parents, visitors = self._queue, self.parents, self._visitors
        position = self._num_done
        while position < len(queue):
            self.check_time()
            batch = queue[position : position + 256]
            position += len(batch)
            for value in batch:
                if id(type(value)) not in visitors:
                    visitors[id(type(value))] = self._visitor(type(value))
                children = (visitors[id(type(value))] or gc.get_referents)(value)
                if len(children) > LARGE:  # It waits, so that a data set cannot use up the time.
                    heapq.heappush(self._large, (len(children), id(value), value, children))
                    continue
                for child in children:  # `_add`, without the cost of a call.
                    if id(type(child)) not in _LEAF_IDS and id(child) not in parents:
                        parents[id(child)] = value
                        queue.append(child)
        self._num_done = position

    def _add(self, parent: object, children: list[object]) -> None:
        for index, child in enumerate(children, 1):
            if index % LARGE == 0:
                self.check_time()
            if id(type(child)) not in _LEAF_IDS and id(child) not in self.parents:
                self.parents[id(child)] = parent
                self._queue.append(child)

    def _link(self, text: str, parent: object = None) -> Link:
        link = Link(text)
        self.parents[id(link)] = parent
        self._queue.append(link)
        return link

    def _visitor(self, cls: type) -> Callable[[Any], list[object]] | None:
        if _is_ours(cls):
            return self._visit_ours
        if self._torch and issubclass(cls, tensor_class()):
            return self._visit_tensor
        if issubclass(cls, array_class()):
            return self._visit_array
        if issubclass(cls, type):
            return self._visit_class
        for base in CONTAINERS:
            if issubclass(cls, base):
                return _container_visitor(base.__len__, self.containers)
        return None

    def _visit_class(self, cls: type) -> list[object]:
        if self._user_modules is not None:
            module = class_dict(cls).get("__module__")
            if type(module) is not str or module not in self._user_modules:
                self._library_classes.append(cls)
                return []
        return gc.get_referents(cls)

    def _visit_ours(self, value: object) -> list[object]:
        """The recorder's trace can be longer than all the rest."""
        for child in getattr(value, "__dict__", {}).values():
            if type(child) is deque:
                self.parents[id(child)] = None
        return []

    def _visit_tensor(self, tensor: object) -> list[object]:
        self.tensors.append(tensor)
        if (grad := self._torch.grad_of(tensor)) is not None:
            self._add(self._link("grad", tensor), [grad])
        return gc.get_referents(tensor)

    def _visit_array(self, array: object) -> list[object]:
        self.arrays.append(array)
        ndarray = array_class()
        children = [ndarray.base.__get__(array), *gc.get_referents(array)]
        if ndarray.dtype.__get__(array).kind == "O":
            children += ndarray.view(array, type=ndarray).flat
        return children

    def _add_graph(self, tensor: object) -> None:
        link = None
        for held in self._torch.held_by_graph(tensor, self._nodes):
            self.check_time()
            link = link or self._link("autograd graph", tensor)
            self._add(link, held)


def _is_ours(cls: type) -> bool:
    module = class_dict(cls).get("__module__")
    return type(module) is str and module.startswith("minivllm.snapshots.")


def _container_visitor(
    length: Callable[[Any], int], found: list[tuple[int, object]]
) -> Callable[[Any], list[object]]:
    def visit(container: object) -> list[object]:
        if length(container) >= MIN_CONTAINER_ITEMS:
            found.append((length(container), container))
        return gc.get_referents(container)

    return visit


def tracked_objects(select: Callable[[Iterator[type]], Iterator[object]]) -> list[Any]:
    """`select` lazily maps their classes to truth values, with functions written in C.

    All is lazy until `list` runs it, so no other thread runs meanwhile. One that is still
    building a tuple would fail if it found it shared.
    """
    objects: list[object] = []
    fill: Iterator[Any] = filter(None, map(objects.extend, map(operator.call, [gc.get_objects])))
    # The list holds itself, so it would outlive this call.
    clear: Iterator[Any] = filter(None, map(operator.call, [objects.clear]))
    return list(chain(fill, compress(objects, select(map(type, objects))), clear))


def tracked_instances(cls: type) -> list[Any]:
    is_subclass = partial(type.__subclasscheck__, cls)  # isinstance would wake proxies.
    return tracked_objects(lambda classes: map(is_subclass, classes))


def tracked_but_tuples() -> list[Any]:
    found = tracked_objects(_not_tuples)
    others = list(filter(partial(operator.is_not, found), found))
    found.clear()  # It holds itself, and so would keep every object alive.
    return others


def _not_tuples(classes: Iterator[type]) -> Iterator[object]:
    return map(operator.not_, map(tuple.__subclasscheck__, classes))
