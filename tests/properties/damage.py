"""Ways to damage bytes and JSON, and the settings that make each run of these tests the same."""

import copy

from hypothesis import HealthCheck, settings
from hypothesis import strategies as st


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


ODD = [
    None,
    True,
    0,
    -1,
    2**62,
    1.5,
    "",
    "x",
    "$",
    [],
    ["x"],
    [[]],
    {},
    {"x": 1},
    ["$int", "z"],
    ["$tuple"],
]
odd_values = st.sampled_from(ODD).map(copy.deepcopy)


@st.composite
def damaged_bytes(draw, data):
    """One flipped bit, or one span that is cut off, lost, zeroed, doubled or replaced."""
    # Hypothesis favours small integers, and damage is as likely anywhere.
    at = draw(st.randoms(use_true_random=True)).randrange(len(data))
    head, span, tail = data[:at], data[at : (end := at + draw(st.integers(1, 64)))], data[end:]
    match draw(st.sampled_from(["flip", "flip", "cut", "lose", "zero", "double", "replace"])):
        case "flip":
            return head + bytes([data[at] ^ 1 << draw(st.integers(0, 7))]) + data[at + 1 :]
        case "cut":
            return head
        case "lose":
            return head + tail
        case "zero":
            return head + bytes(len(span)) + tail
        case "double":
            return head + span + span + tail
    return head + draw(st.binary(min_size=1, max_size=8)) + tail


def paths(node):
    children = (
        node.items()
        if isinstance(node, dict)
        else enumerate(node)
        if isinstance(node, list)
        else ()
    )
    return [
        path
        for key, child in children
        for path in [(key,), *((key, *rest) for rest in paths(child))]
    ]


def with_change(tree, path, *value):
    """A copy with the node at this path replaced, or removed if there is no value."""
    node = tree = copy.deepcopy(tree)
    for key in path[:-1]:
        node = node[key]
    if value:
        [node[path[-1]]] = value
    else:
        del node[path[-1]]
    return tree


def all_changes(tree):
    """Every tree that differs by one node, which is missing or odd."""
    for path in paths(tree):
        yield with_change(tree, path)
        yield from (with_change(tree, path, copy.deepcopy(value)) for value in ODD)


@st.composite
def damaged_tree(draw, tree):
    path = draw(st.randoms(use_true_random=True)).choice(paths(tree))
    return with_change(tree, path, *draw(st.lists(odd_values, max_size=1)))
