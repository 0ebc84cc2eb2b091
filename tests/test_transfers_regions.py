"""Whether two views meet, against the bytes that they really cover."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from safetensorops import _hooks
from safetensorops._checking.regions import Region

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


@settings(derandomize=True, database=None, deadline=None)
@given(views())
def test_native_description_agrees_with_torch(view):
    meta, storage = torch.empty(1, device="meta"), view.untyped_storage()
    is_described = _hooks.backend().reads_layout and view.is_contiguous()
    for arrives, ends in enumerate([(view, meta), (meta, view)]):
        description = _hooks.describe_copy(*ends)
        expected = (arrives, storage._cdata, storage.nbytes(), *Region.of(view)[:2]) if is_described else None
        assert (description and (description[0], *description[2:])) == expected


def test_interleaved_columns_of_a_large_buffer_are_told_apart():
    buffer = torch.empty(1 << 20, 1 << 10, 2, device="meta")
    assert not Region.of(buffer[..., 0]).overlaps(Region.of(buffer[..., 1]))
    assert Region.of(buffer[..., 0]).overlaps(Region.of(buffer[-1, -1]))
    assert Region.of(buffer[:, :512]).overlaps(Region.of(buffer[::3, 511:]))
