"""The protocol of handlers, on every kind of site."""

import collections
import ctypes
import re
import threading
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.overrides import TorchFunctionMode

from safetensorops import _hooks
from safetensorops._hooks import core
from safetensorops._hooks.handlers import Outcome, Stage, find_target
from safetensorops._hooks.triggers import given, is_true, nonempty, other_than
from safetensorops._operators.selectors import ANY_ARGUMENT, NOTHING
from tests.core.support import PassingOn, by_site, counted, handler, hooked, needs_native
from tests.isolation import script

pytestmark = needs_native


class Subclass(torch.Tensor):
    pass


@by_site
def test_hook_fires_in_a_warm_loop_and_only_while_active(site):
    t = torch.ones(4)

    def loop():
        for _ in range(200):
            site.call(t)

    loop()
    with counted(site.path) as calls:
        loop()
    loop()
    assert len(calls) == 200
    assert all(args[0] is t for args in calls)


@by_site
def test_result_is_untouched(site):
    expected = site.call(torch.arange(4.0))
    with counted(site.path):
        result = site.call(torch.arange(4.0))
    assert repr(result) == repr(expected)


@by_site
@pytest.mark.parametrize("kind", [torch.Tensor, Subclass])
def test_one_call_counts_once_under_modes(site, kind):
    t = torch.ones(4).as_subclass(kind)
    with counted(site.path) as calls, torch.device("cpu"), PassingOn(), PassingOn():
        site.call(t)
        site.call(t)
    assert sum(args[0] is t for args in calls) == 2


def test_another_call_made_by_a_mode_is_seen():
    other = torch.ones(2)

    class AlsoNegating(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            torch.neg(other)
            return func(*args, **(kwargs or {}))

    t = torch.ones(4)
    with counted("torch.neg") as calls, AlsoNegating():
        torch.neg(t)
    assert [args[0] is other for args in calls] == [False, True]


def test_references_taken_earlier_are_hooked():
    t = torch.ones(4)
    bound, unbound = t.to, torch.Tensor.to
    with counted("torch.Tensor.to") as calls:
        bound("cpu"), unbound(t, "cpu"), unbound(*(t,), **{"device": "cpu"})  # noqa: PIE804
    assert len(calls) == 3


def test_indexing_is_hooked_in_subclasses_made_before_and_meanwhile():
    with counted("torch.Tensor.__getitem__") as calls:
        late = torch.ones(4).as_subclass(type("Late", (torch.Tensor,), {}))
        for t in (torch.nn.Parameter(torch.ones(4)), torch.ones(4).as_subclass(Subclass), late):
            t[0]
    assert late[0].item() == 1
    assert len(calls) == 3


@by_site
def test_refusal_stops_the_call_and_ends_at_the_callers_line(site):
    t, refusal = torch.zeros(4), ValueError("no")
    with hooked(site.path, handler(lambda args, kwargs: refusal)), pytest.raises(ValueError) as caught:
        site.call(t)
    assert caught.value is refusal
    assert caught.traceback[-1].frame.code.raw is site.call.__code__
    assert t._version == 0


def test_deletions_reach_torch():
    t = torch.ones(4)
    with counted("torch.Tensor.data"), pytest.raises(RuntimeError, match="Deleting"):
        del t.data
    with counted("torch.Tensor.__setitem__"), pytest.raises(TypeError, match="deleting"):
        del t[0]


def test_trigger_keeps_python_out():
    t = torch.ones(4)
    with counted("torch.Tensor.to", when=is_true(ANY_ARGUMENT)) as calls:
        t.to("cpu"), t.to("cpu", non_blocking=False)
        assert not calls
        t.to("cpu", torch.float32, True), t.to("cpu", non_blocking=True)
    assert len(calls) == 2


def test_trigger_follows_its_set_as_it_fills_and_empties():
    t, addresses, totals = torch.ones(4), _hooks.AddressSet(), []
    with counted("torch.neg", when=nonempty(addresses) | given("out")) as calls:
        for change, address in ("discard", 8), ("add", 8), ("add", 16), ("discard", 8), ("discard", 16), ("add", 8):
            getattr(addresses, change)(address)
            torch.neg(t)
            totals.append(len(calls))
    assert totals == [0, 1, 2, 3, 3, 4]


def test_trigger_passes_over_the_values_and_types_that_it_is_told():
    t, fired = torch.ones(4), []
    with counted("torch.Tensor.to", when=other_than("device", "cpu", torch.device("cpu"), None)) as calls:
        for device in "cpu", torch.device("cpu"), None, "meta", torch.device("meta"), "cpu:0":
            t.to(device=device)
            fired.append(len(calls))
    assert fired == [0, 0, 0, 1, 2, 3]
    with counted("torch.Tensor.to", when=other_than("dtype", torch.dtype)) as calls:
        t.to(dtype=torch.int8)
    assert not calls


def test_keyword_that_is_not_interned_is_recognised():
    t = torch.ones(4)
    with counted("torch.neg", when=given("out")) as calls:
        torch.neg(t, **{"".join(["o", "ut"]): t})
    assert len(calls) == 1


def test_self_and_arguments_can_be_replaced():
    ones, twos = torch.ones(4), torch.full((4,), 2.0)
    with hooked("torch.Tensor.to", handler(lambda args, kwargs: ((twos,), {"dtype": torch.int8}, None))):
        assert repr(ones.to("cpu")) == repr(twos.char())
    with hooked("torch.add", handler(lambda args, kwargs: ((twos, twos), {"alpha": 3}, None))):
        assert torch.add(ones, ones).tolist() == [8] * 4
    with hooked("torch.Tensor.data", handler(lambda args, kwargs: ((args[0], twos), kwargs, None))):
        ones.data = torch.zeros(4)
    assert ones.tolist() == [2] * 4


def test_keywords_of_a_vector_call_can_be_replaced():
    with hooked("builtins.sorted", handler(lambda args, kwargs: (args, {"key": abs, "reverse": True}, None))):
        result = sorted([1, -3, 2])
    assert result == [-3, 2, 1]


@pytest.mark.parametrize(
    ("path", "call", "replacement"),
    [
        ("torch.Tensor.to", lambda t: t.to("cpu"), ("not a tensor", "cpu")),
        ("torch.Tensor.to", lambda t: t.to("cpu"), ()),
        ("torch.Tensor.__getitem__", lambda t: t[0], (torch.ones(1),)),
    ],
)
def test_unfit_replacement_never_reaches_torch(path, call, replacement):
    t = torch.ones(4)
    with hooked(path, handler(lambda args, kwargs: (replacement, {}, None))), pytest.raises(TypeError, match="unfit"):
        call(t)


def tracing_handlers(events, name):
    def before(args, kwargs):
        events.append(f"{name} before")
        return args, kwargs, lambda result, error: events.append(f"{name} finish {type(error).__name__}")

    return (
        handler(before),
        handler(lambda args, kwargs, result: events.append(f"{name} after"), Stage.AFTER),
        handler(lambda args, kwargs, error: events.append(f"{name} failed"), Stage.FAILED),
    )


# Both backends implement the protocol: the second target is written in Python.
by_backend = pytest.mark.parametrize("name", ["reshape", "unflatten"])


def call_of(name, size):
    t = torch.ones(4)
    return t.reshape(size) if name == "reshape" else t.unflatten(0, (size,))


@by_backend
@pytest.mark.parametrize(
    ("size", "ending"), [(4, ["after", "finish NoneType"]), (5, ["failed", "finish RuntimeError"])]
)
def test_handlers_start_in_order_and_finish_in_reverse(name, size, ending):
    events = []
    handlers = (*tracing_handlers(events, "a"), *tracing_handlers(events, "b"))
    with hooked(f"torch.Tensor.{name}", *handlers), nullcontext() if size == 4 else pytest.raises(RuntimeError):
        call_of(name, size)
    assert events == ["a before", "b before", *(f"{who} {event}" for who in "ba" for event in ending)]


@by_backend
def test_what_has_begun_is_finished_when_a_later_handler_refuses(name):
    events = []
    handlers = (*tracing_handlers(events, "a"), handler(lambda *_: KeyError()), *tracing_handlers(events, "b"))
    with hooked(f"torch.Tensor.{name}", *handlers), pytest.raises(KeyError):
        call_of(name, 4)
    assert events == ["a before", "a failed", "a finish KeyError"]


@by_backend
def test_refusal_after_a_failure_keeps_torchs_error_as_its_context(name):
    refusing = handler(lambda *_: KeyError(), Stage.FAILED)
    with hooked(f"torch.Tensor.{name}", refusing), pytest.raises(KeyError) as caught:
        call_of(name, 5)
    assert type(caught.value.__context__) is RuntimeError


@by_backend
def test_a_handlers_own_calls_are_not_hooked(name):
    operations = []

    def before(args, kwargs):
        operations.append(_hooks.operation_checked())
        call_of(name, 4)

    with hooked(f"torch.Tensor.{name}", handler(before)):
        call_of(name, 4)
    assert operations == [f"torch.Tensor.{name}"]
    assert _hooks.operation_checked() is None


@by_backend
def test_a_handler_does_not_silence_other_threads(name):
    threads = []

    def before(args, kwargs):
        threads.append(threading.current_thread())
        if len(threads) == 1:
            other = threading.Thread(target=call_of, args=(name, 4))
            other.start()
            other.join()

    with hooked(f"torch.Tensor.{name}", handler(before)):
        call_of(name, 4)
    assert len(set(threads)) == 2


@by_backend
def test_a_call_is_finished_even_if_its_hook_goes_meanwhile(name):
    events = []
    unhooking = handler(lambda *_: _hooks.activate(None))
    with hooked(f"torch.Tensor.{name}", unhooking, *tracing_handlers(events, "a")):
        call_of(name, 4)
        call_of(name, 4)
    assert events == ["a before", "a after", "a finish NoneType"]


def test_outcome_not_self():
    results, t = [], torch.ones(4)
    after = handler(lambda args, kwargs, result: results.append(result.dtype), Stage.AFTER, outcome=Outcome.NOT_SELF)
    with hooked("torch.Tensor.to", after):
        t.to("cpu"), t.to(torch.int8)
    assert results == [torch.int8]


@pytest.mark.skipif(not _hooks.backend().reads_layout, reason="this build's tensors cannot be read")
@pytest.mark.parametrize("ndim", [1, 30])  # the second is too long for the snapshot's inline room
def test_outcome_reshaped_gives_the_former_geometry(ndim):
    formers, source = [], torch.ones((2,) + (1,) * (ndim - 1))
    empty = torch.empty((0,) * ndim)
    before = (empty, tuple(empty.shape), empty.stride(), 0, 0, empty.untyped_storage()._cdata)
    with hooked("torch.neg", handler(lambda *seen: formers.append(seen[3]), Stage.AFTER, outcome=Outcome.RESHAPED)):
        torch.neg(source, out=torch.empty_like(source))
        torch.neg(source, out=empty)
    assert formers == [[before]]


@pytest.mark.parametrize("size", [4, 5])
def test_arguments_are_released_without_the_cycle_collector(size, without_gc):
    t = torch.ones(4)
    alive = weakref.ref(t)
    with hooked("torch.Tensor.reshape", *tracing_handlers([], "a")):
        try:  # noqa: SIM105  # suppress() would hold the traceback
            t.reshape(size)
        except RuntimeError:
            pass
    del t
    assert alive() is None


def definition_of(target):
    """The bytes of the C structures that a hook changes."""
    word = ctypes.sizeof(ctypes.c_void_p)
    fields = ctypes.string_at(id(target) + 2 * word, type(target).__basicsize__ - 2 * word)
    pointer_at = 2 if type(target).__name__ == "builtin_function_or_method" else 5
    definition = ctypes.c_void_p.from_address(id(target) + pointer_at * word).value
    return fields + ctypes.string_at(definition, 3 * word)


@by_site
def test_torch_is_restored_byte_for_byte(site):
    target = find_target(site.path).native
    before, hashed = definition_of(target), hash(target)
    with counted(site.path):
        assert definition_of(target) != before
        assert hash(target) == hashed
    assert definition_of(target) == before


def test_another_librarys_pointer_is_left_in_place():
    ended = script("""
        import ctypes, torch
        from tests.core.support import counted

        definition = ctypes.c_void_p.from_address(id(torch.Tensor.numel) + 40).value
        pointer = ctypes.c_void_p.from_address(definition + 8)
        Method = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.py_object, ctypes.c_void_p)
        t, original = torch.ones(4), pointer.value
        with counted("torch.Tensor.numel") as calls:
            ours = pointer.value
            theirs = Method(lambda self, _: Method(ours)(self, None) + 100)
            pointer.value = ctypes.cast(theirs, ctypes.c_void_p).value
            assert t.numel() == 104
        assert t.numel() == 104 and len(calls) == 1

        for restored in (ours, original):
            pointer.value = restored
            with counted("torch.Tensor.numel") as calls:
                assert t.numel() == 4
            assert len(calls) == 1 and pointer.value == original
    """)
    assert ended.returncode == 0, ended.stderr


@pytest.mark.parametrize("target", [dict, 3, torch.Tensor.shape, dict.__len__])
def test_what_cannot_be_hooked_is_rejected(target):
    with pytest.raises(TypeError, match="cannot be hooked"):
        core.native.Plan(None).add(target, "name", None)


def test_malformed_descriptions_are_rejected():
    always = core.native.Trigger("all_of", NOTHING, NOTHING, 0, 0, ())
    with pytest.raises(ValueError, match="more than 64"):
        core.native.Hook(((always, print, 0, 0, 0),) * 65, NOTHING, False)
    with pytest.raises(TypeError, match="tuple"):
        core.native.Hook((print,), NOTHING, False)
    with pytest.raises(TypeError, match="a plan"):
        core.native.activate((print,))
    with pytest.raises(ValueError, match="no trigger"):
        core.native.Trigger("any_of", NOTHING, NOTHING, 0, 0, (print,))
    with pytest.raises(TypeError, match="interned"):
        core.native.Trigger("given", (0, (3,)), NOTHING, 0, 0, None)


@pytest.mark.parametrize(
    ("path", "call", "result"),
    [
        ("collections.deque.index", lambda: collections.deque("abc").index("c", 1), 2),
        ("re.Match.groups", lambda: re.match("(a)(b)?", "a").groups(default=0), ("a", 0)),
        ("re.Pattern.findall", lambda: re.compile("a").findall("aba", pos=1), ["a"]),
        ("re.Pattern.split", lambda: re.compile("b").split("aba", maxsplit=1), ["a", "a"]),
        ("re.Pattern.sub", lambda: re.compile("b").sub("c", "abab", count=1), "acab"),
    ],
)
def test_method_that_takes_a_vector_is_hooked(path, call, result):
    """Those of files do, from Python 3.12 on."""
    with counted(path) as calls:
        assert call() == result
    assert calls
