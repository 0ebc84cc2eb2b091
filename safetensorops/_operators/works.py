"""The handles of collectives, and adding a last step to one that is under way."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from safetensorops._compat import dynamo, private
from safetensorops._findings.interruptions import tolerating
from safetensorops._operators.collectives import C10D

_Work: Any = private.optional(f"{C10D}.Work", object)
_register = private.optional(f"{C10D}._register_work")
_are_works_registered = private.optional(f"{C10D}._allow_inflight_collective_as_graph_input", lambda: False)

WAIT, POLL = f"{C10D}.Work.wait", f"{C10D}.Work.is_completed"
HANDOVERS = tuple(f"{C10D}.Work.{name}" for name in ("get_future", "get_future_result", "boxed", "synchronize"))
"""After one of these, somebody may wait for the Work where no hook sees it."""
UNSEEN_WAITS = (f"{C10D}.ProcessGroup.monitored_barrier", f"{C10D}._register_work", "torch._C.Future.wait")
WAIT_TENSOR = "_c10d_functional::wait_tensor"
FUNCTIONAL_MESSAGES = tuple(f"_c10d_functional::{name}" for name in ("isend", "irecv", "batch_p2p_ops"))
GROUP_BEGINS = f"{C10D}._register_process_group"
GROUP_ENDS = (f"{C10D}._unregister_process_group", f"{C10D}._unregister_all_process_groups")

_MOST_SECONDS_AT_EXIT = 30  # gloo's own destructor waits for longer
_unfinished: set[object] = set()


def is_native(work: object) -> bool:
    return type(work) is _Work


def future_of(work: Any) -> Any:
    """None for gloo's messages and its reduce_scatter, which have none."""
    with tolerating(RuntimeError):
        return work.get_future()
    return None


def box(work: Any) -> object:
    """A second owner of the Work that does not keep its Python object alive; None where torch has none."""
    return work.boxed() if hasattr(work, "boxed") else None


class Ending:
    """What remains to be done."""

    given: list[Tensor]
    """The caller's tensors that torch has not seen, and so cannot wait for."""

    def finish(self) -> None:
        """Called once, on any thread, if the collective succeeds."""
        raise NotImplementedError

    def verify(self) -> None:
        """Called after that, by whoever waits."""
        raise NotImplementedError

    def restore(self, results: Any) -> Any:
        """What the caller should see of these tensors, or lists of them."""
        raise NotImplementedError


def with_ending(result: Any, ending: Ending, *, is_async: bool = True) -> Any:
    """In place of what a collective has returned: a Work, boxed or not, perhaps after some tensors; or a tensor."""
    if isinstance(result, tuple):
        return *ending.restore(result[:-1]), with_ending(result[-1], ending)
    if isinstance(result, torch.ScriptObject):
        return _FollowedWork(_Work.unbox(result), ending).boxed()
    if isinstance(result, Tensor):
        _leave_to_wait_tensor(_TensorWork(result, ending), ending)
        return ending.restore(result)
    followed = _FollowedWork(result, ending)
    if is_async and _are_works_registered():
        _leave_to_wait_tensor(followed, ending)
    return followed


def _leave_to_wait_tensor(work: Any, ending: Ending) -> None:
    if _register is None:
        work.wait()
        return
    for tensor in ending.given:
        _register(tensor, work)


def _delegate(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: getattr(self._work, name)(*args, **kwargs)


class _FollowedWork(_Work):  # type: ignore[misc]
    """Gloo runs a future's callbacks before it marks the work as complete. So whatever waits for the work itself,
    as a barrier does, finds the ending done, even if this object has been dropped. Only those who wait for its
    future are woken too early, and they get another.
    """

    def __init__(self, work: Any, ending: Ending) -> None:
        super().__init__()
        self._work, self._ending = work, ending
        future = future_of(work)
        self._has_future = future is not None
        if future is not None:
            _unfinished.add(token := object())
            _wait_at_exit()
            self._future = future.then(partial(_finish_in_callback, token, ending))
        else:  # gloo's reduce_scatter has no future
            self._thread = threading.Thread(target=_finish_quietly, args=(work, ending), name="safetensorops")
            self._thread.start()

    @dynamo.skipped_with_callees
    def wait(self, *args: Any, **kwargs: Any) -> Any:
        answer = self._work.wait(*args, **kwargs)
        self._future.wait() if self._has_future else self._thread.join()
        self._ending.verify()
        return answer

    def get_future(self) -> Any:
        return self._future if self._has_future else self._work.get_future()

    def result(self) -> Any:
        return self._ending.restore(self._work.result())

    def boxed(self) -> Any:
        """A box holds only the C++ part of its Work."""
        if self._has_future:
            return self._work.boxed()
        if (calling_back := private.optional(f"{C10D}.PythonCallbackWork")) is not None:
            return calling_back(self.wait).boxed()
        self.wait()
        return self._work.boxed()


for _name, _member in vars(_Work).items():
    if callable(_member) and not _name.startswith(("__", "_pybind")) and _name not in ("unbox", *vars(_FollowedWork)):
        setattr(_FollowedWork, _name, _delegate(_name))


@dynamo.skipped_with_callees
def _finish(wait: Callable[[], Any], ending: Ending) -> Any:
    results = wait()
    ending.finish()
    return ending.restore(results)


@dynamo.skipped_with_callees
def _finish_in_callback(token: object, ending: Ending, done: Any) -> Any:
    try:
        return _finish(done.value, ending)
    finally:
        _unfinished.discard(token)


@cache
def _wait_at_exit() -> None:
    """Gloo's thread aborts the process if it calls into an interpreter that is shutting down."""

    @atexit.register
    def wait() -> None:
        deadline = time.monotonic() + _MOST_SECONDS_AT_EXIT
        while _unfinished and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.02)  # for it to let go of the last callback

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_unfinished.clear)


def _finish_quietly(work: Any, ending: Ending) -> None:
    has_succeeded = False
    with tolerating(RuntimeError):  # its own wait will say why it has failed
        has_succeeded = work.wait()
    if has_succeeded:
        ending.finish()


class _TensorWork(_Work):  # type: ignore[misc]
    """For a functional collective, whose result may be used only after wait_tensor."""

    def __init__(self, result: Tensor, ending: Ending) -> None:
        super().__init__()
        self._result, self._ending = result, ending

    @dynamo.skipped_with_callees
    def wait(self, timeout: object = None) -> bool:
        _finish(lambda: private.find("torch.ops._c10d_functional.wait_tensor")(self._result), self._ending)
        self._ending.verify()
        return True
