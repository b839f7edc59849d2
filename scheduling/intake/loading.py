"""Store counted lines as requests, with the token ids that the engine will start from."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from scheduling import bulk
from scheduling.bulk import RequestRow
from scheduling.intake import repeats
from scheduling.intake.profile import Profile
from scheduling.intake.token_counter import CountedRequest
from scheduling.models import ModelRevision, PromptPrefix
from scheduling.policy.prefixes import find_shared_prefixes, prefix_key
from workers.messages import TokenIds

_BYTES_PER_TOKEN = 7  # At most, as base64 of MessagePack.
_BYTES_PER_DIMENSION = 24  # At most, as JSON.


class CountedLine(NamedTuple):
    number: int
    custom_id: str  # As JSON.
    counted: CountedRequest


class PackedRequests(NamedTuple):
    prefixes: list[bytes]
    rows: list[RequestRow]  # Until they are stored, `shared_prefix_id` is an index in `prefixes`.
    profile: Profile


def store_requests(job_id: int, packed: PackedRequests) -> None:
    stored = PromptPrefix.objects.bulk_create(
        PromptPrefix(job_id=job_id, token_ids=token_ids) for token_ids in packed.prefixes
    )
    rows = [
        row if (i := row.shared_prefix_id) is None else row._replace(shared_prefix_id=stored[i].pk)
        for row in packed.rows
    ]
    bulk.add_requests(rows)


def pack_requests(
    job_id: int, revision: ModelRevision, lines: Sequence[CountedLine]
) -> PackedRequests:
    """The rows of one chunk of a file. A prefix that several prompts share is included once."""
    model = revision.served_model
    digests = [
        repeats.digest_of(line.counted.body, is_sampled=revision.writes_text)
        if model.runs_repeats_once
        else None
        for line in lines
    ]
    prompts = _prompts_to_store(lines, digests)
    prefixes, uses = find_shared_prefixes([each[0] for each in prompts.values()])
    token_ids = _pack_token_ids(prompts, uses)
    rows = []
    for index, (number, custom_id, counted) in enumerate(lines):
        is_ordered = model.reorders_requests and counted.prompts and not revision.embedding_size
        row = RequestRow(
            job_id,
            number,
            custom_id,
            counted.body,
            counted.worst.input,
            counted.worst.output,
            prefix_key(counted.prompts[0]) if is_ordered else b"",
            _size_bytes(counted, revision),
            digests[index],
            *token_ids.get(index, (None, None)),
        )
        rows.append(row)
    profile = Profile.of([line.counted for line in lines], prompts, uses)
    return PackedRequests([msgspec.msgpack.encode(ids) for ids in prefixes], rows, profile)


def _prompts_to_store(
    lines: Sequence[CountedLine], digests: Sequence[bytes | None]
) -> dict[int, Sequence[list[int]]]:
    """The lines' prompts by index, without those of repeats, which will not run."""
    firsts: dict[bytes | int, int] = {}
    for index, digest in enumerate(digests):
        firsts.setdefault(digest or index, index)
    return {i: prompts for i in firsts.values() if (prompts := lines[i].counted.prompts)}


def _pack_token_ids(
    prompts: dict[int, Sequence[list[int]]], uses: Sequence[tuple[int, int]]
) -> dict[int, tuple[bytes, int | None]]:
    """Each line's `TokenIds`, with the index of its shared prefix."""
    packed = {}
    for (index, (first, *others)), (prefix, length) in zip(prompts.items(), uses, strict=True):
        token_ids = msgspec.msgpack.encode(TokenIds(length, [first[length:], *others]))
        packed[index] = (token_ids, prefix if length else None)
    return packed


def _size_bytes(counted: CountedRequest, revision: ModelRevision) -> int:
    """An upper bound on the bytes that the request, or its embeddings, take in a message."""
    request = len(counted.body.encode()) + _BYTES_PER_TOKEN * counted.worst.input
    request += sum(image.size_bytes for image in counted.images) * 4 // 3  # In base64.
    vectors = _BYTES_PER_DIMENSION * (revision.embedding_size or 0) * len(counted.prompts)
    return max(request, vectors)
