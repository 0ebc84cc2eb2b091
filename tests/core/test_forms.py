"""A hook passes over the triggers that a call's form rules out. That must never lose one that would have fired."""

import random
from contextlib import suppress

import pytest
import torch

from safetensorops import _hooks
from safetensorops._hooks import triggers
from safetensorops._hooks.training import storage_key
from safetensorops._operators.selectors import NOTHING, Selector
from tests.core.support import counted, needs_native

pytestmark = needs_native

KEYWORDS = ("out", "other", "device")
WATCHED = _hooks.AddressSet()

KINDS = {
    "given": lambda first, second: triggers.given(first),
    "is_true": lambda first, second: triggers.is_true(first),
    "is_text": lambda first, second: triggers.is_text(first, "cpu"),
    "is_instance": lambda first, second: triggers.is_instance(first, list),
    "outside": lambda first, second: triggers.outside(first, 0, 4),
    "watched": lambda first, second: triggers.watched(WATCHED, first),
    "on_device": lambda first, second: triggers.on_device(first),
    "has_no_allocator": lambda first, second: triggers.has_no_allocator(first),
    "has_no_memory": lambda first, second: triggers.has_no_memory(first),
    "not_resizable": lambda first, second: triggers.not_resizable(first),
    "unstrided": lambda first, second: triggers.unstrided(first),
    "has_elements": lambda first, second: triggers.has_elements(first),
    "not_contiguous": lambda first, second: triggers.not_contiguous(first),
    "misaligned": lambda first, second: triggers.misaligned(4, first),
    "overlaps_itself": lambda first, second: triggers.overlaps_itself(first),
    "may_overlap": triggers.may_overlap,
}


class Subclass(torch.Tensor):
    pass


def values():
    whole, memory = torch.ones(8), bytearray(40)
    tensors = [
        *(whole, whole[2:], whole[::2], torch.nn.Parameter(whole), whole.as_subclass(Subclass)),
        *(torch.ones(8), torch.arange(3), torch.empty(0), torch.ones(1).expand(4), torch.ones(4).to_sparse()),
        *(torch.frombuffer(memory, dtype=torch.float32, offset=offset, count=8) for offset in (0, 1, 4)),
        torch.ones(4, device="meta"),
    ]
    lists = [[tensors[0]], tensors[5:7], tuple(tensors[1:3]), [torch.ones(2) for _ in range(7)] + tensors[:1]]
    return [*tensors, *lists, [], [1, 2], (1, 7), None, True, False, 3, 9, 0.5, "cpu", "meta", slice(2), torch.int8]


def leaf(kind, rng):
    """No argument is both first and second, since it would overlap itself."""
    positions, keywords = rng.sample([0, 1, 2, 3, 7, 9], 4), rng.sample(KEYWORDS, 3)
    selectors = {
        ("first",): Selector.of(set(positions[: rng.randrange(3)]), set(keywords[: rng.randint(1, 2)])),
        ("second",): Selector.of(set(positions[2:]), set(keywords[2:])),
    }
    return KINDS[kind]("first", "second").placed(lambda names: selectors.get(names, NOTHING))


@pytest.mark.parametrize("kind", KINDS)
def test_hook_fires_exactly_when_its_trigger_does(kind):
    rng, pool, verdicts = random.Random(kind), values(), set()
    WATCHED.add(key := storage_key(pool[0]))
    for _ in range(40):
        own, other = leaf(kind, rng), leaf(rng.choice(list(KINDS)), rng)
        trigger = rng.choice([own, own, own | other, own & other, own & ~other])
        fires = _hooks._compile(trigger).fires
        with counted("torch._C._has_torch_function_variadic", when=trigger) as calls:
            for _ in range(15):
                count, names = rng.choice([1, 2, 2, 3, 10]), rng.sample(KEYWORDS, rng.randrange(3))
                few = rng.sample(pool, 4)  # so that forms recur, with other values
                for _ in range(8):
                    args, kwargs = tuple(rng.choices(few, k=count)), {name: rng.choice(few) for name in names}
                    calls.clear()
                    with suppress(TypeError):
                        torch._C._has_torch_function_variadic(*args, **kwargs)
                    assert bool(calls) == fires(args, kwargs), (trigger, args, kwargs)
                    verdicts.add(bool(calls))
    WATCHED.discard(key)
    assert verdicts == {False, True}
