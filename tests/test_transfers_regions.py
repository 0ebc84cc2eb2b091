"""Whether two views meet, against the bytes that they really cover."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safetensorops._guards.devices.ledger.index import Index
from safetensorops._guards.devices.ledger.records import LEAVING, span_of
from safetensorops._memory.regions import Region

MEMORY = torch.zeros(4096, dtype=torch.uint8)


@st.composite
def views(draw):
    axes = draw(st.lists(st.tuples(st.integers(1, 4), st.integers(0, 12)), max_size=3))
    memory = MEMORY.view(draw(st.sampled_from([torch.uint8, torch.int16, torch.float32])))
    return memory.as_strided([size for size, _ in axes], [stride for _, stride in axes], draw(st.integers(0, 12)))


def bytes_of(view):
    elements = torch.arange(4096).as_strided(view.shape, view.stride(), view.storage_offset()).flatten().tolist()
    return {element * view.element_size() + byte for element in elements for byte in range(view.element_size())}


@settings(derandomize=True, database=None, deadline=None, max_examples=400)
@given(views(), views())
def test_regions_agree_with_the_bytes(one, other):
    assert Region.of(one).overlaps(Region.of(other)) == bool(bytes_of(one) & bytes_of(other))
    assert not Region.of(one).contains(Region.of(other)) or bytes_of(one) >= bytes_of(other)


def indexed(views):
    index = Index(0)
    for position, view in enumerate(views):
        index.add(span_of(LEAVING, view), position)
    return lambda view: list(index.near(*span_of(LEAVING, view)[1:2], Region.of(view)))


@settings(derandomize=True, database=None, deadline=None, max_examples=200)
@given(st.lists(views(), max_size=8), views())
def test_index_finds_every_span_that_overlaps(queued, view):
    found = {Region.of(queued[position]) for position in indexed(queued)(view)}
    assert found >= {Region.of(each) for each in queued if bytes_of(each) & bytes_of(view)}


def tiles(buffer):
    return [tile for rows in buffer.split(2) for tile in rows.split(2, 1)]


@pytest.mark.parametrize(
    "pieces",
    [
        lambda buffer: buffer.unbind(0),
        lambda buffer: buffer.unbind(1),
        lambda buffer: buffer.view(2, 40, 80).unbind(2),
        lambda buffer: buffer.view(2, 80, 40).unbind(1),
        lambda buffer: [buffer] * 80,
        tiles,
    ],
)
def test_index_passes_over_all_but_the_neighbours_of_a_piece(pieces):
    pieces = pieces(torch.empty(80, 80))
    near = indexed(pieces)
    assert max(len(near(piece)) for piece in pieces) <= 9


def test_interleaved_columns_of_a_large_buffer_are_told_apart():
    buffer = torch.empty(1 << 20, 1 << 10, 2, device="meta")
    assert not Region.of(buffer[..., 0]).overlaps(Region.of(buffer[..., 1]))
    assert Region.of(buffer[..., 0]).overlaps(Region.of(buffer[-1, -1]))
    assert Region.of(buffer[:, :512]).overlaps(Region.of(buffer[::3, 511:]))
