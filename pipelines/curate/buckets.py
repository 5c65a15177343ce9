"""Find the buckets that blocks share, and choose for each bucket the task that compares its members.

A block sends each key once, so a bucket of a million copies is a few entries. A bucket goes to the task of the lowest
label among its members. Near copies share most of their buckets, which thus go to one task, with each signature once.

A large bucket is divided by blocks among several tasks. Each of those also gets its first holders, since the others
count only if too few of these stay.

Sending a signature to each band's partition would move 9 kB for each document.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64
from pipelines.curate import twins
from pipelines.curate.compiled import Hashes, first_equals, helper, kernel, signed
from pipelines.curate.members import Bands, Members, States, keys_of

_MOST_COUNTED = 2**16 - 1
# A block's members in one bucket: their lowest label, and how many have each role.
SUMMARY = np.dtype([("key", "<u8"), ("label", "<u4"), ("holders", "<u2"), ("seekers", "<u2")])
# The answer, where other blocks count: the lowest label, the holders in earlier blocks, and 2^`halvings` tasks.
SHARED = np.dtype([("key", "<u8"), ("label", "<u4"), ("earlier_holders", "<u2"), ("halvings", "<u2")])
_TOTAL = np.dtype([(name, "i4") for name in ("first_holder", "last_seeker", "holders", "size")] + [("label", "u4")])
_ROUTE = np.dtype([("member", "i4"), ("task", "i4"), ("seeks", "u4"), ("holds", "u4"), ("cut", "u4")])
Table = NDArray[Any]


def summaries_of(members: Members, bands: Bands) -> Table:
    keys = keys_of(members, bands)
    return _summaries(members.states, keys, first_equals(keys.ravel()).reshape(keys.shape), SUMMARY)


@kernel
def _summaries(states: States, keys: Hashes, firsts: NDArray[np.uint32], summary_type: Any) -> Table:
    """`firsts` is used up: each key's first place comes to hold the number of its summary."""
    summaries, numbers, count = np.zeros(np.count_nonzero(keys), summary_type), firsts.ravel(), 0
    for member in range(len(states)):
        state = states[member]
        for band in range(keys.shape[1]):
            if not keys[member, band]:
                continue
            first = firsts[member, band]
            if first == member * keys.shape[1] + band:
                summaries[count]["key"], summaries[count]["label"] = keys[member, band], state["label"]
                numbers[first], count = count, count + 1
            summary = summaries[numbers[first]]
            summary["label"] = min(summary["label"], state["label"])
            summary["holders"] = min(summary["holders"] + (state["holds"] >> band & 1), _MOST_COUNTED)
            summary["seekers"] = min(summary["seekers"] + (state["seeks"] >> band & 1), _MOST_COUNTED)
    return summaries[:count]


def match(summaries: Table, most_members: int) -> tuple[Int64, Table]:
    """Answer the summaries, in the order of their blocks, that have a bucket from its first holder to its last seeker.

    Return the places of those, and the answers. A bucket is divided until a task has about `most_members` of it.
    """
    return _match(summaries, first_equals(summaries["key"].copy()), most_members, _TOTAL, SHARED)


@kernel
def _match(
    summaries: Table, firsts: NDArray[np.uint32], most_members: int, total_type: Any, shared_type: Any
) -> tuple[Int64, Table]:
    totals = np.empty(len(summaries), total_type)
    for place in range(len(summaries)):
        summary, total = summaries[place], totals[firsts[place]]
        if firsts[place] == place:
            total["first_holder"], total["last_seeker"], total["label"] = len(summaries), -1, summary["label"]
            total["holders"] = total["size"] = 0
        total["label"] = min(total["label"], summary["label"])
        total["size"] = min(total["size"] + max(summary["holders"], summary["seekers"]), 2**31 - 1)
        if summary["holders"]:
            total["first_holder"] = min(total["first_holder"], place)
        if summary["seekers"]:
            total["last_seeker"] = place
    places, answers, count = np.empty(len(summaries), np.int64), np.empty(len(summaries), shared_type), 0
    for place in range(len(summaries)):
        summary, total = summaries[place], totals[firsts[place]]
        if total["first_holder"] <= place <= total["last_seeker"] and total["first_holder"] < total["last_seeker"]:
            answer, places[count], count = answers[count], place, count + 1
            answer["key"], answer["label"], answer["halvings"] = summary["key"], total["label"], 0
            answer["earlier_holders"] = total["holders"]
            while total["size"] >> answer["halvings"] > most_members:
                answer["halvings"] += 1
            total["holders"] = min(total["holders"] + summary["holders"], _MOST_COUNTED)
    return places[:count], answers[:count]


class Routes(NamedTuple):
    """A row for each member and each of its `tasks`. `states` have only the roles that are for that task."""

    members: Int64
    tasks: Int64
    states: States


def routes_of(members: Members, bands: Bands, shared: Table, block: int, tasks: int) -> Routes:
    """`shared` has the answers to the block's summaries. A role that no other member can make use of ends here."""
    keys = keys_of(members, bands)
    firsts = first_equals(np.concatenate([keys.ravel(), shared["key"]]))
    totals = _totals(members.states, keys, firsts, shared, _TOTAL)
    routes, seeks = _routes(members.states, keys, firsts, totals, block, tasks, twins.MOST_CANDIDATES, _ROUTE)
    states = members.states.take(routes["member"])
    for name in ("seeks", "holds", "cut"):
        states[name] = routes[name]
    states["seeks_elsewhere"] = seeks[routes["member"]] != routes["seeks"]
    return Routes(routes["member"].astype(np.int64), routes["task"].astype(np.int64), states)


@kernel
def _totals(states: States, keys: Hashes, firsts: NDArray[np.uint32], shared: Table, total_type: Any) -> Table:
    """Describe each bucket at its key's first place. Its `size` is the number of its tasks."""
    totals, width = np.empty(keys.size, total_type), keys.shape[1]
    for member in range(len(states)):
        state = states[member]
        for band in range(width):
            total = totals[firsts[member * width + band]]
            if firsts[member * width + band] == member * width + band:
                total["label"], total["holders"], total["size"], total["last_seeker"] = state["label"], 0, 1, -1
            total["label"] = min(total["label"], state["label"])
            if state["seeks"] >> band & 1:
                total["last_seeker"] = member
    for number in range(len(shared)):
        answer, total = shared[number], totals[firsts[keys.size + number]]
        total["label"], total["holders"] = answer["label"], answer["earlier_holders"]
        total["size"], total["last_seeker"] = 1 << answer["halvings"], len(states)
    return totals


@kernel
def _routes(
    states: States,
    keys: Hashes,
    firsts: NDArray[np.uint32],
    totals: Table,
    block: int,
    tasks: int,
    most_candidates: int,
    route_type: Any,
) -> tuple[Table, NDArray[np.uint32]]:
    """Also give the buckets in which each member still seeks."""
    routes, count, width = np.zeros(2 * len(states) + tasks, route_type), 0, keys.shape[1]
    all_seeks, last_routes = np.zeros(len(states), np.uint32), np.full(tasks, -1)
    for member in range(len(states)):
        if count + tasks > len(routes):
            routes = np.concatenate((routes, np.zeros(len(routes), route_type)))
        state, start = states[member], count
        for band in range(width):
            total = totals[firsts[member * width + band]]
            seeks = state["seeks"] & (1 << band) if total["holders"] else 0
            holds = state["holds"] & (1 << band) if member < total["last_seeker"] else 0
            if not seeks | holds:
                continue
            is_early, parts = total["holders"] < most_candidates, signed(total["size"])
            cut = 1 << band if parts > 1 and not is_early else 0
            first, last = (0, min(parts, tasks)) if holds and is_early else (block % parts, block % parts + 1)
            for part in range(first, last):
                task = (signed(total["label"]) + part) % tasks
                if last_routes[task] < start:
                    last_routes[task], count = count, count + 1
                _add_roles(routes[last_routes[task]], member, task, seeks, holds, cut)
            total["holders"] += holds != 0
            all_seeks[member] |= seeks
    return routes[:count], all_seeks


@helper
def _add_roles(route: Any, member: int, task: int, seeks: int, holds: int, cut: int) -> None:
    route["member"], route["task"] = member, task
    route["seeks"] |= seeks
    route["holds"] |= holds
    route["cut"] |= cut
