"""A layer whose output all samples share, such as learnt positions.

Autograd sums the samples' gradients before they reach it. They are still apart where its output is broadcast.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from torch.autograd.graph import Node

RESHAPES = ("UnsqueezeBackward0", "ViewBackward0", "UnsafeViewBackward0", "CloneBackward0", "ToCopyBackward0")
BROADCASTS = ("AddBackward0", "ExpandBackward0", "RepeatBackward0")


def users_of(roots: Iterable[Node]) -> dict[Node, list[Node]]:
    """For each node of the graph, those that use its result."""
    users: dict[Node, list[Node]] = defaultdict(list)
    stack = list(roots)
    while stack:
        node = stack.pop()
        for child, _ in node.next_functions:
            if child is not None:
                stack += [] if child in users else [child]
                users[child].append(node)
    return users


def broadcasts(node: Node, users: dict[Node, list[Node]]) -> list[Any] | None:
    """The nodes that broadcast this one's result. None if it is also used in any other way."""
    found: list[Any] = []
    for user in users.get(node, ()):
        if user.name() in BROADCASTS and getattr(user, "_saved_alpha", 1) == 1:
            found.append(user)
        elif user.name() in RESHAPES and (further := broadcasts(user, users)) is not None:
            found += further
        else:
            return None
    return found
