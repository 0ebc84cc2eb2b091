"""Under `warn` and `log`, finding out what a pin on borrowed memory would have refused.

An owner tells nobody that it is closed or resized. So it is looked at when the borrowing storage dies, and at exit.
"""

from __future__ import annotations

import atexit
import mmap
import operator
import weakref
from collections.abc import Callable
from functools import partial
from itertools import compress, count
from typing import Any

from torch import UntypedStorage

from safetensorops._checking import causes
from safetensorops._checking.guards import EVERY_OPERATOR
from safetensorops._checking.rule import Rule, Tracker
from safetensorops._compat import storages
from safetensorops._findings import places
from safetensorops._guards.memory import lenders
from safetensorops._hooks import AddressSet
from safetensorops._hooks.triggers import READ, nonempty, takes

CHANGED_OWNERS = Tracker("changed owners")

_serials = count(1)
_watched = AddressSet()
_changed = AddressSet()


def watch(rule: Rule, storage: UntypedStorage, owner: Any) -> None:
    if (probe := _probe_for(owner)) is None or not storages.OBJECTS_LAST:
        return
    serial, note = next(_serials), (rule, type(owner).__name__, causes.now())
    # A weak reference's callback must run no Python, which would swallow a signal handler's exception. These are lazy.
    differs = map(operator.ne, map(probe, [owner]), [probe(owner)])
    steps = zip(
        map(_watched.discard, [serial]), map(_changed.__setitem__, compress([serial], differs), [note]), strict=False
    )
    _watched[serial] = weakref.ref(storage, partial(next, steps)), steps


def _probe_for(owner: Any) -> Callable[[Any], object] | None:
    if isinstance(owner, mmap.mmap):
        return operator.attrgetter("closed")
    if lenders.is_array(owner):
        return operator.attrgetter("nbytes")
    return len if type(owner).__name__ in ("bytearray", "array") else None


@CHANGED_OWNERS.before(EVERY_OPERATOR, when=takes(READ) & nonempty(_changed), raw_args=True)
def tell_of_changes(*_: Any) -> None:
    for serial, (rule, kind, location) in _changed.copy().items():
        _changed.discard(serial)
        rule.notice(
            f"a {kind} was closed or resized while a tensor borrowed from it", cause=places.format_location(*location)
        )


@atexit.register
def _look_at_the_living() -> None:
    for _, steps in _watched.copy().values():
        next(steps, None)
    tell_of_changes()
