"""Groups requests that share a prompt prefix, so that an engine's prefix cache computes it once.

A prompt's *key* is the checksums of ever longer prefixes of its tokens. Sorted by key, prompts that
share a prefix are adjacent at every depth, as in a trie, and PostgreSQL's index does the sorting.
"""

import zlib
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import pairwise
from os.path import commonprefix

SHORTEST_PREFIX = 64  # Tokens. A shorter one is not worth reordering the file for.
_LEVEL_BYTES = 2
_SHORTEST_STORED = 32  # Tokens. A shorter prefix is not worth a row of its own.
_ID_BYTES = array("I").itemsize


def prefix_key(tokens: Sequence[int]) -> bytes:
    """A prompt's sort key. Each prefix is an eighth longer than the last, so keys stay short."""
    key, checksum, start, end = b"", 0, 0, SHORTEST_PREFIX
    while end <= len(tokens):
        checksum = zlib.crc32(array("Q", tokens[start:end]), checksum)
        key += checksum.to_bytes(4)[:_LEVEL_BYTES]
        start, end = end, end + max(32, end // 8)
    return key


def find_shared_prefixes(
    prompts: Sequence[list[int]],
) -> tuple[list[list[int]], list[tuple[int, int]]]:
    """The prefixes worth storing once, and for each prompt the index and length of what it uses.

    This is front coding: in sorted order, a prompt shares the most with its neighbours.
    """
    packed = [array("I", prompt).tobytes() for prompt in prompts]
    order = sorted(range(len(prompts)), key=packed.__getitem__)
    with_next = [_common_tokens(packed[a], packed[b]) for a, b in pairwise(order)]
    prefixes: list[list[int]] = []
    uses, length = [(0, 0)] * len(prompts), 0
    for index, common in zip(order, [*with_next, 0], strict=False):
        if common >= length + _SHORTEST_STORED:
            prefixes.append(prompts[index][:common])
            length = common
        if length >= _SHORTEST_STORED:
            uses[index] = (len(prefixes) - 1, length)
        length = min(length, common)
    return prefixes, uses


def _common_tokens(first: bytes, second: bytes) -> int:
    size = min(len(first), len(second))
    differing_bits = (int.from_bytes(first[:size]) ^ int.from_bytes(second[:size])).bit_length()
    return (8 * size - differing_bits) // (8 * _ID_BYTES)


def group_bytes(keys: Iterable[bytes]) -> int:
    """How many bytes of a key identify its group: one level more than all the keys share."""
    shared = len(commonprefix([key for key in keys if key]))  # noqa: RUF071  # Not paths.
    return shared - shared % _LEVEL_BYTES + _LEVEL_BYTES


def assign_by_prefix(
    queue: Sequence[bytes], rooms: Mapping[int, int], begun: Collection[tuple[int, bytes]]
) -> dict[int, list[int]]:
    """The queue positions that each worker should take. `begun` has the workers' latest keys.

    A worker continues its own prefix groups, then opens new ones, and joins another worker's only
    if it would otherwise have room left.
    """
    depth = group_bytes([*queue, *(key for _, key in begun)])
    owners = {key[:depth]: worker for worker, key in begun if len(key) >= depth}
    taken: dict[int, list[int]] = {worker: [] for worker in rooms}
    with_room = {worker: None for worker, room in rooms.items() if room}  # An ordered set.
    free = [(position, key[:depth]) for position, key in enumerate(queue)]
    for phase in ("own", "new", "any"):
        offered, free = free, []
        for position, group in offered:
            worker = owners.get(group)
            if phase == "any" or (worker is None and phase == "new"):
                worker = next(iter(with_room), None)
            if worker is None or worker not in with_room:
                free.append((position, group))
                continue
            taken[worker].append(position)
            if len(group) == depth:
                owners.setdefault(group, worker)
            if len(taken[worker]) == rooms[worker]:
                del with_room[worker]
    return taken
