"""Writes a chain of references in the program's own names, and runs none of its code."""

import functools
import gc
import re
from collections.abc import Iterator
from types import (
    CellType,
    CoroutineType,
    FrameType,
    FunctionType,
    GeneratorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    TracebackType,
)
from typing import Any, NamedTuple

from minivllm.snapshots.holders_roots import read_locals
from minivllm.snapshots.holders_search import (
    CONTAINERS,
    Link,
    Search,
    array_class,
    class_dict,
    class_name,
    tensor_class,
)

MAX_STEPS = 12
MAX_NAMED_KEYS = 32
# A key with a digit is data, such as a request's id. Naming it would make each entry a holder.
_FIELD_NAME = re.compile(r"[A-Za-z_][A-Za-z_./-]{0,39}")
_LRU_CACHE = type(functools.cache(len))
_class_mro = vars(type)["__mro__"].__get__


class Step(NamedTuple):
    text: str
    length: int | None = None  # Of a container, which differs from one snapshot to the next.


Chain = tuple[Step, ...]


class Names:
    def __init__(self, search: Search) -> None:
        self._search = search
        self._chains: dict[int, Chain] = {}  # By the id of the object that each leads to.
        self._variables: dict[int, dict[int, str]] = {}  # By the ids of an owner and of a value.

    def chain_to(self, target: object) -> Chain:
        """The steps before the target itself."""
        parents = self._search.parents
        unnamed = []
        value = target
        while id(value) not in self._chains and parents[id(value)] is not None:
            unnamed.append(value)
            value = parents[id(value)]
        chain = self._chains.get(id(value), ())
        for child in reversed(unnamed):
            chain = _extended(chain, self._step(parents[id(child)], child))
            self._chains[id(child)] = chain
        return chain

    def is_namespace(self, value: object) -> bool:
        return _is_namespace_of(self._search.parents[id(value)], value)

    def _step(self, owner: Any, child: object) -> Step | None:
        """None for plumbing, such as an instance's `__dict__`, which a later step names."""
        cls = type(owner)
        if cls is Link:
            return Step(owner.text)
        if root := self._search.roots.get(id(owner)):
            return Step(f"{self._names_in(owner).get(id(child), '?')} ({root.where})")
        holder = self._search.parents[id(owner)]
        if cls is dict and _is_namespace_of(holder, owner):
            return _attribute(holder, self._names_in(owner).get(id(child)))
        if cls is CellType:
            return None if type(holder) is FrameType else self._closure_variable(owner)
        if cls is TracebackType:
            return None if type(holder) is TracebackType else Step("traceback")
        if cls is FrameType:
            return self._local(owner, child)
        if cls is GeneratorType or cls is CoroutineType:
            frame = owner.gi_frame if cls is GeneratorType else owner.cr_frame
            return (frame and self._local(frame, child)) or Step(class_name(cls))
        if cls is FunctionType:
            is_default = child is owner.__defaults__ or child is owner.__kwdefaults__
            return Step(f"default arguments of {owner.__name__}") if is_default else None
        if cls is _LRU_CACHE and not _is_namespace_of(owner, child):
            return Step("lru_cache", owner.cache_info().currsize)
        if type(holder) is _LRU_CACHE and cls is dict:
            return None
        if cls is tuple:
            return None if type(holder) is FunctionType else Step("tuple")
        if _is_namespace_of(owner, child):
            return None
        if name := self._names_in(owner).get(id(child)):
            is_key = issubclass(cls, dict) and name.startswith("[")
            return Step(class_name(cls) + name) if is_key else _attribute(owner, name)
        if issubclass(cls, array_class()) and array_class().base.__get__(owner) is child:
            return Step("view")
        if issubclass(cls, tensor_class()) and issubclass(type(child), dict):
            return Step(f"hooks of a {class_name(cls)}")
        return own_step(owner)

    def _names_in(self, owner: Any) -> dict[int, str]:
        if id(owner) not in self._variables:
            holder = self._search.parents.get(id(owner))
            pairs: list[tuple[object, object]]
            if type(owner) is FrameType:
                pairs = list(read_locals(owner).items())
            elif id(owner) in self._search.roots or _is_namespace_of(holder, owner):
                pairs = list(dict.items(owner))
            else:
                pairs = [*_attributes(owner), *_fields(owner)]
            names = {id(value): name for name, value in reversed(pairs) if type(name) is str}
            self._variables[id(owner)] = names
        return self._variables[id(owner)]

    def _local(self, frame: FrameType, child: object) -> Step | None:
        if type(child) is CellType:  # A variable that an inner function shares.
            child = next(iter(gc.get_referents(child)), None)
        name = self._names_in(frame).get(id(child))
        return Step(f"local {name} of {frame.f_code.co_name}") if name else None

    def _closure_variable(self, cell: CellType) -> Step:
        cells = self._search.parents[id(cell)]
        function = self._search.parents.get(id(cells))
        if type(function) is FunctionType and function.__closure__ is cells:
            for name, one in zip(function.__code__.co_freevars, cells or (), strict=True):
                if one is cell:
                    return Step(f"{name} in the closure of {function.__name__}")
        return Step("closure")


def own_step(value: Any) -> Step:
    base = next((base for base in CONTAINERS if issubclass(type(value), base)), None)
    return Step(class_name(type(value)), base.__len__(value) if base else None)


def _extended(chain: Chain, step: Step | None) -> Chain:
    if step is None:
        return chain
    if "." in step.text and step in chain:  # Each node of a linked list has the same holder.
        return chain[: chain.index(step) + 1]
    if len(chain) >= MAX_STEPS:
        return (*chain[: MAX_STEPS - 2], Step("…"), step)
    return (*chain, step)


def _attribute(owner: Any, name: str | None) -> Step:
    if type(owner) is FunctionType:
        return Step(f"{owner.__name__}.{name}")
    cls = owner if issubclass(type(owner), type) else type(owner)
    return Step(f"{class_name(cls)}.{name}" if name else class_name(cls))


def _is_namespace_of(owner: object, value: object) -> bool:
    if type(value) is not dict or owner is None:
        return False
    if issubclass(type(owner), type):
        return gc.get_referents(class_dict(owner))[0] is value
    return _instance_dict(owner) is value


def _instance_dict(owner: object) -> object:
    for cls in _class_mro(type(owner)):
        descriptor = class_dict(cls).get("__dict__")
        if type(descriptor) is GetSetDescriptorType or type(descriptor) is MemberDescriptorType:
            try:
                return descriptor.__get__(owner)
            except (AttributeError, TypeError):
                return None
    return None


def _attributes(owner: object) -> Iterator[tuple[object, object]]:
    """Those in an instance's dict and in its slots. A property is never read."""
    if type(variables := _instance_dict(owner)) is dict:
        yield from list(variables.items())
    for cls in _class_mro(type(owner)):
        for name, descriptor in list(class_dict(cls).items()):
            if type(descriptor) is MemberDescriptorType:
                try:
                    yield name, descriptor.__get__(owner)
                except (AttributeError, TypeError):  # The slot is empty.
                    continue


def _fields(owner: Any) -> Iterator[tuple[object, object]]:
    """The keys of a dict that is used as a record."""
    if issubclass(type(owner), dict) and dict.__len__(owner) <= MAX_NAMED_KEYS:
        items = list(dict.items(owner))
        if all(type(key) is str for key, _ in items):
            yield from ((f"[{key!r}]", value) for key, value in items if _FIELD_NAME.fullmatch(key))
