"""Watching the fetches of one epoch of a DataLoader. Other epochs, and other loaders, run none of our code."""

from __future__ import annotations

import weakref
from collections.abc import Callable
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

    def fetch(indices: Any) -> Any:
        self: Any = reference()
        if listener.is_done:
            vars(self).pop("fetch", None)
        if listener.is_done or not listener.wants(indices):
            return original(self, indices)
        collate = self.collate_fn

        def show_and_collate(samples: Any) -> Any:
            before_collation(samples)
            return collate(samples)

        before_fetch(indices)
        try:
            self.collate_fn = dynamo.skipped(show_and_collate)
            batch = original(self, indices)
        finally:
            self.collate_fn = collate
        after_fetch(batch)
        return batch

    fetcher.fetch = dynamo.skipped(fetch)
