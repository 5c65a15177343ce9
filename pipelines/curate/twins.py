"""Decide, in order of precedence, which documents are copies of one that stays.

The rule is that of one loop over the corpus. A document is compared with the first `BUCKET_SIZE` that stayed in each of
its buckets, and goes for the one that agrees most. Dropping all that is connected would chain unlike documents.

A task has only some of the buckets, so it may not know whether an earlier document stays. It records what is certain,
and leaves a role open where the answer depends on what it does not know. Given all that is open, it settles all.

Pages that merely share boilerplate thus part after one round, where connected components would join them all. In blocks
of 500, Linux's 78,580 files leave 960 open after the first round, and 65 after the second.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from formats.documents import Int64
from pipelines.curate.compiled import ODD, helper, kernel, signed
from pipelines.curate.large_arrays import zeros
from pipelines.curate.members import EXACT, Bands, Members, States, is_likelier, is_open, key_of
from pipelines.curate.signatures import EXACT_SIZE, Rows

# A bucket holds the first so many that stay. Unlike pages that share a boilerplate would else take quadratic time.
BUCKET_SIZE = 256
# While it is open which those are, a task considers the first so many that may be among them.
MOST_CANDIDATES = 4 * BUCKET_SIZE
_MOST_UNDER_A_LABEL = 4096  # More would make one task of the next round too large.
_NONE = -1

# A member's place in a bucket. A bucket's candidates are a chain from its `newest`, through each one's `older`.
# One `is_certain` if the bucket holds it, and `is_late` if that depends on how many before it stay.
_ENTRY = np.dtype(
    [("bucket", "i8"), ("older", "i8"), ("member", "u4"), ("band", "u1")]
    + [(name, "?") for name in ("is_certain", "is_late", "is_needed")]
)
# How many candidates a bucket has `listed`, how many of those are `certain`, and how many `stay`.
# One that `overflows` has candidates beyond those. One that `needs_all` of them has a late one that is needed.
_BUCKET = np.dtype(
    [("key", "u8"), ("newest", "i8"), ("last_member", "i8")]
    + [(name, "i2") for name in ("listed", "certain", "stay")]
    + [("overflows", "?"), ("needs_all", "?")]
)
# A member's entries go from `start` to `stop`. Connected members have one root among their `parent`s, and are a
# chain through `next`. `agreement` is that with the member that it was last `compared_with`.
_LINK = np.dtype(
    [(name, "i8") for name in ("start", "stop", "parent", "next", "size", "compared_with", "agreement")], align=True
)


class _Tables(NamedTuple):
    entries: NDArray[Any]
    buckets: NDArray[Any]
    links: NDArray[Any]  # One for each member.


def compare(members: Members, bands: Bands) -> States:
    """Change the members' states by what they show of each other. Return those that have a twin or an open role."""
    states, signatures = members
    count = _count_roles(states)
    tables = _Tables(zeros(count, _ENTRY), zeros(count, _BUCKET), zeros(len(states), _LINK))
    _fill_buckets(states, signatures, bands, tables, zeros(1 << (3 * count // 2 + 1).bit_length(), np.int64))
    _decide(states, signatures, bands.least, tables, BUCKET_SIZE, MOST_CANDIDATES)
    _keep_open_roles(states, tables, _MOST_UNDER_A_LABEL)
    answers: States = states[is_open(states) | (states["agreement"] > 0)]
    return answers


@kernel
def _count_roles(states: States) -> int:
    count = 0
    for state in states:
        roles = signed(state["seeks"] | state["holds"])
        while roles:
            roles, count = roles & (roles - 1), count + 1
    return count


@kernel
def _fill_buckets(states: States, signatures: Rows, bands: Bands, tables: _Tables, slots: Int64) -> None:
    """Make the entries, and connect the members of each bucket. `slots` finds a key's bucket, counted from 1."""
    (entries, buckets, links), keys = tables, np.empty(1 + bands.number, np.uint64)
    entry_count = bucket_count = 0
    for member in range(len(states)):
        link, roles = links[member], states[member]["seeks"] | states[member]["holds"]
        link["start"], link["parent"], link["next"], link["compared_with"] = entry_count, member, _NONE, _NONE
        for band in range(1 + bands.number):
            if roles >> band & 1:
                entries[entry_count]["member"], entries[entry_count]["band"] = member, band
                keys[band], entry_count = key_of(signatures[member], band, bands), entry_count + 1
        link["stop"] = entry_count
        for entry in entries[link["start"] : link["stop"]]:
            key = keys[entry["band"]]
            slot = signed((key * ODD) >> np.uint64(16)) & (len(slots) - 1)
            while slots[slot] and buckets[slots[slot] - 1]["key"] != key:
                slot = (slot + 1) & (len(slots) - 1)
            if not slots[slot]:
                bucket, bucket_count = buckets[bucket_count], bucket_count + 1
                bucket["key"], bucket["newest"], bucket["last_member"], slots[slot] = key, _NONE, member, bucket_count
            entry["bucket"] = slots[slot] - 1
            _connect(links, member, buckets[entry["bucket"]]["last_member"])


@helper
def _root(links: NDArray[Any], member: int) -> int:
    while links[member]["parent"] != member:
        links[member]["parent"] = links[links[member]["parent"]]["parent"]
        member = links[member]["parent"]
    return member


@helper
def _connect(links: NDArray[Any], one: int, other: int) -> None:
    """The earliest of the connected members is their root."""
    one, other = _root(links, one), _root(links, other)
    links[max(one, other)]["parent"] = min(one, other)


@kernel
def _decide(states: States, signatures: Rows, least: int, tables: _Tables, bucket_size: int, most_listed: int) -> None:
    """Take connected members one after the other, so that the signatures which they compare stay in the cache."""
    entries, buckets, links = tables
    _chain_connected(links)
    for root in range(len(states)):
        member = root if links[root]["parent"] == root else _NONE
        while member != _NONE:
            state = states[member]
            for entry in entries[links[member]["start"] : links[member]["stop"]]:
                if state["cut"] >> entry["band"] & 1 and buckets[entry["bucket"]]["stay"] < bucket_size:
                    buckets[entry["bucket"]]["overflows"] = True
            _seek_twin(states, signatures, least, tables, member)
            state["seeks"] = _open_searches(states, signatures, least, tables, member)
            state["holds"] = 0 if state["agreement"] else _hold(state, tables, member, bucket_size, most_listed)
            member = links[member]["next"]


@helper
def _chain_connected(links: NDArray[Any]) -> None:
    for member in range(len(links) - 1, -1, -1):
        root = _root(links, member)
        if root != member:
            links[member]["next"], links[root]["next"] = links[root]["next"], member


@helper
def _seek_twin(states: States, signatures: Rows, least: int, tables: _Tables, member: int) -> None:
    """Compare with the members that the buckets are certain to hold."""
    (entries, buckets, links), state = tables, states[member]
    for entry in entries[links[member]["start"] : links[member]["stop"]]:
        bucket = buckets[entry["bucket"]]
        is_sought = state["seeks"] >> entry["band"] & 1 and bucket["certain"] and state["agreement"] != EXACT
        place = bucket["newest"] if is_sought else _NONE
        while place != _NONE:
            candidate, place = entries[place], entries[place]["older"]
            if candidate["is_certain"]:
                other = signed(candidate["member"])
                agreement = _agreement(signatures, links, member, other, entry["band"])
                if agreement >= least and is_likelier(agreement, states[other]["number"], state):
                    state["agreement"], state["twin"] = agreement, states[other]["number"]
                    state["twin_line"] = states[other]["line"]


@helper
def _open_searches(states: States, signatures: Rows, least: int, tables: _Tables, member: int) -> int:
    """Give the buckets that may yet turn out to hold a better twin, and mark the candidates for that."""
    (entries, buckets, links), state, seeks = tables, states[member], 0
    for entry in entries[links[member]["start"] : links[member]["stop"]]:
        bucket = buckets[entry["bucket"]]
        if not state["seeks"] >> entry["band"] & 1 or state["agreement"] == EXACT:
            continue
        if bucket["overflows"]:
            seeks |= 1 << entry["band"]
            continue
        place = bucket["newest"] if bucket["certain"] < bucket["listed"] else _NONE
        while place != _NONE:
            candidate, place = entries[place], entries[place]["older"]
            if not candidate["is_certain"]:
                other = signed(candidate["member"])
                agreement = _agreement(signatures, links, member, other, entry["band"])
                if agreement >= least and is_likelier(agreement, states[other]["number"], state):
                    seeks |= 1 << entry["band"]
                    candidate["is_needed"] = True
                    bucket["needs_all"] |= candidate["is_late"]
    return seeks


@helper
def _hold(state: Any, tables: _Tables, member: int, bucket_size: int, most_listed: int) -> int:
    """Enter a member that has no twin so far as a candidate. Give the buckets that are not known to be full."""
    entries, buckets, links = tables
    stays, holds = not (state["seeks"] or state["seeks_elsewhere"]), 0
    for place in range(links[member]["start"], links[member]["stop"]):
        entry = entries[place]
        bucket = buckets[entry["bucket"]]
        if not state["holds"] >> entry["band"] & 1 or bucket["stay"] >= bucket_size:
            continue
        holds |= 1 << entry["band"]
        bucket["overflows"] |= bucket["listed"] == most_listed
        if not bucket["overflows"]:
            entry["is_late"] = bucket["listed"] >= bucket_size
            entry["is_certain"] = stays and not entry["is_late"]
            entry["older"], bucket["newest"] = bucket["newest"], place
            bucket["listed"] += 1
            bucket["certain"] += entry["is_certain"]
            bucket["stay"] += stays
    return holds


@helper
def _agreement(signatures: Rows, links: NDArray[Any], one: int, other: int, band: int) -> int:
    if band == 0:
        return EXACT if _equal_values(signatures[one, :EXACT_SIZE], signatures[other, :EXACT_SIZE]) == EXACT_SIZE else 0
    link = links[other]
    if link["compared_with"] != one:
        link["compared_with"] = one
        link["agreement"] = _equal_values(signatures[one, EXACT_SIZE:], signatures[other, EXACT_SIZE:])
    return int(link["agreement"])


@helper
def _equal_values(one: Rows, other: Rows) -> int:
    count = np.uint16(0)
    for column in range(len(one)):  # A narrow sum lets the processor take 16 values at a time.
        count = np.uint16(count + np.uint16(one[column] == other[column]))
    return signed(count)


@kernel
def _keep_open_roles(states: States, tables: _Tables, most_under_a_label: int) -> None:
    """End the holding that no open search needs. Give members that still depend on each other their lowest label."""
    entries, buckets, links = tables
    for member in range(len(states)):
        links[member]["parent"] = member
    for entry in entries:
        buckets[entry["bucket"]]["last_member"] = _NONE
    for entry in entries:
        member, bucket = signed(entry["member"]), buckets[entry["bucket"]]
        if not (entry["is_needed"] or bucket["needs_all"] or bucket["overflows"]):
            states[member]["holds"] &= ~(1 << signed(entry["band"]))
        if (states[member]["seeks"] | states[member]["holds"]) >> entry["band"] & 1:
            if bucket["last_member"] != _NONE:
                _connect(links, member, bucket["last_member"])
            bucket["last_member"] = member
    for member in range(len(states)):
        links[_root(links, member)]["size"] += 1
    for _ in range(2):  # The root gets the lowest, and then the others get the root's.
        for member in range(len(states)):
            root = _root(links, member)
            if links[root]["size"] <= most_under_a_label:
                states[member]["label"] = states[root]["label"] = min(states[member]["label"], states[root]["label"])
