"""The object graph of a TF2 checkpoint: which object owns each tensor, and how it is reached."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from cloudbundle.errors import CorruptError, UnsupportedError
from cloudbundle.format import messages, wire

GRAPH_KEY = "_CHECKPOINTABLE_OBJECT_GRAPH"
ATTRIBUTES = "/.ATTRIBUTES/"
MAX_NODES = 2_000_000
MAX_PATH = 1024
"""A longer attribute path is not spelt out, as a deep graph would make that quadratic."""

_WEIGHTS = "_trainable_variables"
# The graph records no classes. An optimizer has slots, or all the attributes of one such set.
_OPTIMIZER_MARKS = (
    {"_variables", "_iterations"},
    {"_variables", "iterations", "_learning_rate"},
    {_WEIGHTS, "_trainable_variables_indices"},
)
# A model may have attributes like an older optimizer's, so these count only if it has no others.
_OLD_MARKS = ({"iter", "learning_rate"}, {"iter", "decay"}, {"beta1_power", "beta2_power"})
_OLD_ATTRIBUTES = {"momentum", "beta_1", "beta_2", "rho", "epsilon", "weight_decay"}.union(
    {"learning_rate_power", "l1_regularization_strength", "l2_regularization_strength"}, *_OLD_MARKS
)


class Row(NamedTuple):
    """One line of the graph drawn as a tree."""

    depth: int
    name: str
    tensors: tuple[str, ...] = ()
    same_as: str | None = None
    """For an object that is drawn elsewhere, its path."""


class _Link(NamedTuple):
    parent: int
    name: str
    variable: int | None = None
    """For a slot, the variable that it belongs to."""


class Graph:
    """A parsed graph, beside the names of the tensors that are stored with it."""

    def __init__(self, data: bytes, stored: Iterable[str]) -> None:
        self.message = messages.parse(wire.ObjectGraph, data, "the object graph")
        count = len(self.message.nodes)
        if count > MAX_NODES:
            raise UnsupportedError(f"its graph has {count} objects; {MAX_NODES} is the limit.")
        self.nodes = list(self.message.nodes)
        if not count or not all(0 <= n < count for node in self.nodes for n in _mentioned(node)):
            raise CorruptError(f"the object graph refers to a missing object. {messages.AGAIN}")
        self.holders: dict[str, int] = {}
        """The node of each key that the graph gives."""
        for number, node in enumerate(self.nodes):
            for key in keys_of(node):
                self.holders.setdefault(key, number)
        self.claims = _claims(self.holders, {name for name in stored if name != GRAPH_KEY})
        """For each stored tensor that the graph knows, its key there: the name or a prefix."""

    @cached_property
    def optimizers(self) -> set[int]:
        def is_optimizer(node: wire.ObjectGraph.Node) -> bool:
            names = {child.name for child in node.children}
            known = _OLD_MARKS if names <= _OLD_ATTRIBUTES else _OPTIMIZER_MARKS
            return bool(node.slots) or any(marks <= names for marks in known)

        return {number for number, node in enumerate(self.nodes) if is_optimizer(node)}

    @cached_property
    def model(self) -> set[int]:
        """The nodes that are reached without passing through an optimizer."""
        return reach({0} - self.optimizers, lambda n: set(self._children(n)) - self.optimizers)

    @cached_property
    def trained(self) -> set[int]:
        """The weights that Keras 3 optimizers list, and so lend their keys to."""
        lists = {c.node for n in self.optimizers for c in self._edges(n) if c.name == _WEIGHTS}
        return {weight for one in lists for weight in self._children(one)}

    @cached_property
    def strays(self) -> set[int]:
        """Weights that only an optimizer reaches, such as those of layers in a plain list."""
        return self.trained - self.model

    def tensors_of(self, nodes: Collection[int]) -> set[str]:
        return {name for name, key in self.claims.items() if self.holders[key] in nodes}

    def optimizer_state(self) -> set[str]:
        return self.tensors_of(self._links.keys() - self.model - self.strays)

    def idle_optimizers(self) -> set[int]:
        """Those through which no weight has to be restored."""
        return self.optimizers - ancestors(self.nodes, self.strays, avoiding=self.model)

    def readable_names(self) -> dict[str, str]:
        """Each tensor's attribute path: that of its key, unless that goes through an optimizer."""
        steps = {(n, child.name): child.node for n in self.model for child in self._edges(n)}
        readable = {}
        for name, key in self.claims.items():
            owner, marker, attribute = name.rpartition(ATTRIBUTES)
            if marker:
                spelt, node = spelt_path(key), 0
                for part in spelt:
                    node = steps.get((node, part), -1)
                holder = self.holders[key]
                path = "/".join(spelt) if spelt and node == holder else self.path(holder) or owner
                whole = path and attribute == "VARIABLE_VALUE"
                readable[name] = path if whole else f"{path}/{attribute}".removeprefix("/")
        return readable

    def path(self, node: int) -> str | None:
        """None if it is unreachable, or too deep. A slot is at optimizer/slot name/variable."""
        link = self._links.get(node)
        if not link or link.variable is None:
            return self._attribute_path(node)
        parts = [self._attribute_path(link.parent), link.name, self._attribute_path(link.variable)]
        fits = None not in parts and len(link.name) <= MAX_PATH
        return "/".join(filter(None, parts)) if fits else None

    def tree(self) -> Iterator[Row]:
        """The branches that lead to tensors, depth first. Each object is drawn once."""
        owned: dict[int, list[str]] = {}
        for name, key in self.claims.items():
            owned.setdefault(self.holders[key], []).append(name)
        wanted, drawn = ancestors(self.nodes, owned), set()
        todo = [(0, 0, self._links[0])]
        while todo:
            depth, node, link = todo.pop()
            name = link.name
            if link.variable is not None:
                name = f"{name} of {self.path(link.variable) or '...'}"
            if node in drawn or self._links[node] != link:
                path = self.path(node)
                yield Row(depth, name, same_as="..." if path is None else path)
                continue
            drawn.add(node)
            yield Row(depth, name, tuple(owned.get(node, ())))
            branches = [(depth + 1, n, one) for n, one in self._links_from(node) if n in wanted]
            todo += reversed(branches)

    @cached_property
    def _links(self) -> dict[int, _Link]:
        """The last step of the shortest way to each node, with optimizers as the last resort."""
        links = {0: _Link(0, "")}
        queue, optimizers = deque([0]), deque[int]()
        while queue or optimizers:
            for node, link in self._links_from((queue or optimizers).popleft()):
                if node not in links:
                    links[node] = link
                    (optimizers if node in self.optimizers else queue).append(node)
        return links

    def _links_from(self, parent: int) -> Iterator[tuple[int, _Link]]:
        for child in self._edges(parent):
            yield child.node, _Link(parent, child.name)
        for slot in self.nodes[parent].slots:
            yield slot.slot_node, _Link(parent, slot.name, slot.variable_node)

    def _attribute_path(self, node: int) -> str | None:
        parts, room = [], MAX_PATH
        while node:
            link = self._links.get(node)
            if not link or link.variable is not None or (room := room - len(link.name) - 1) < 0:
                return None
            parts.append(link.name)
            node = link.parent
        return "/".join(reversed(parts))

    def _edges(self, node: int) -> Iterable[wire.ObjectGraph.Child]:
        return self.nodes[node].children

    def _children(self, node: int) -> list[int]:
        return [child.node for child in self._edges(node)]


def keys_of(node: wire.ObjectGraph.Node) -> list[str]:
    keys = [attribute.key for attribute in node.attributes]
    return [key for key in (*keys, node.saver.object_name) if key]


def spelt_path(key: str) -> tuple[str, ...]:
    """The attribute names that a key spells. A slot's key spells none."""
    path = key.rpartition(ATTRIBUTES)[0]
    if not path or len(path) > MAX_PATH or "/.OPTIMIZER_SLOT/" in path:
        return ()
    unescaped = {"..": ".", ".S": "/"}
    return tuple(re.sub(r"\.[.S]", lambda m: unescaped[m[0]], part) for part in path.split("/"))


def below(node: wire.ObjectGraph.Node) -> list[int]:
    return [child.node for child in node.children] + [slot.slot_node for slot in node.slots]


def reach(starts: Iterable[int], following: Callable[[int], Iterable[int]]) -> set[int]:
    found = set(starts)
    todo = list(found)
    while todo:
        for node in following(todo.pop()):
            if node not in found:
                found.add(node)
                todo.append(node)
    return found


def ancestors(
    nodes: Iterable[wire.ObjectGraph.Node], ends: Iterable[int], avoiding: Collection[int] = ()
) -> set[int]:
    """The ends, and every node that leads to one."""
    parents: dict[int, list[int]] = {}
    for number, node in enumerate(nodes):
        for child in () if number in avoiding else below(node):
            parents.setdefault(child, []).append(number)
    return reach(ends, lambda node: parents.get(node, ()))


def _mentioned(node: wire.ObjectGraph.Node) -> list[int]:
    return below(node) + [slot.variable_node for slot in node.slots]


def _claims(keys: Collection[str], stored: set[str]) -> dict[str, str]:
    """A key that is not stored itself stands for the names that begin with it, as for a table."""
    claims: dict[str, str] = {}
    prefixes: list[str] = []
    for name in sorted(stored.union(keys)):
        while prefixes and not name.startswith(prefixes[-1]):
            prefixes.pop()
        if name not in stored:
            prefixes.append(name)
        elif name in keys or prefixes:
            claims[name] = name if name in keys else prefixes[-1]
    return claims
