"""What the instructions after an export say of the array's use."""

import sys
from types import SimpleNamespace

import pytest

from safetensorops._system.next_use import NextUse, next_use

UNKNOWN, ASIDE = NextUse(), NextUse(is_put_aside=True)


@pytest.mark.parametrize(
    ("body", "use"),
    [
        ("return export()", UNKNOWN),
        ("arrays.append(0); repr(export())", UNKNOWN),
        ("arrays.append(len(export()))", UNKNOWN),
        ("a = export(); return len(a)", UNKNOWN),
        ("a = export(); stream.synchronize(); return len(a)", NextUse(follows_wait=True)),
        ("export()[0] = 1", NextUse(is_written=True, is_part=True)),
        ("arrays.append(export())", ASIDE),
        ("return [export() for _ in range(1)]", ASIDE),
        ("arrays[0] = export()", ASIDE),
        ("stream.kept = export()", ASIDE),
    ],
)
def test_use_is_told(body, use):
    found = []

    def export():
        frame = sys._getframe(1)
        found.append(next_use(frame.f_code, frame.f_lasti))
        return [0]

    exec(f"def run(arrays, stream): {body}", names := {"export": export})
    names["run"]([0], SimpleNamespace(synchronize=int))
    assert found == [use]
