"""Watching the fetches of one epoch of a DataLoader. Other epochs, and other loaders, run none of our code."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol

from safetensorops._compat import dynamo

__tracebackhide__ = True


class FetchListener(Protocol):
    is_done: bool

    def wants(self, indices: Any) -> bool:
        """Whether it is to hear of this fetch."""

    def before_fetch(self, indices: Any) -> None: ...

    def before_collation(self, samples: Any) -> None: ...

    def after_fetch(self, batch: Any) -> None: ...


def listen(
    fetcher: Any, listener: FetchListener, contain: Callable[[Callable[..., None]], Callable[..., None]]
) -> None:
    """Override `fetch` on this one object, until the listener is done. `contain` makes a check of each callback."""
    before_fetch, before_collation, after_fetch = map(
        contain, (listener.before_fetch, listener.before_collation, listener.after_fetch)
    )
    reference, original = weakref.ref(fetcher), type(fetcher).fetch

    @dynamo.skipped_with_callees
    def is_wanted(self: Any, indices: Any) -> bool:
        if listener.is_done:
            vars(self).pop("fetch", None)
        return not listener.is_done and listener.wants(indices)

    @dynamo.skipped
    def show_and_collate(collate: Callable[[Any], Any], samples: Any) -> Any:
        before_collation(samples)
        return collate(samples)

    def fetch(indices: Any) -> Any:
        self: Any = reference()
        if not is_wanted(self, indices):
            return original(self, indices)
        collate = self.collate_fn
        before_fetch(indices)
        try:
            self.collate_fn = partial(show_and_collate, collate)
            batch = original(self, indices)
        finally:
            self.collate_fn = collate
        after_fetch(batch)
        return batch

    fetcher.fetch = dynamo.skipped(fetch)
