import random

import pytest

from safetensorops._hooks import AddressSet
from tests.core.support import needs_native

pytestmark = needs_native


@pytest.mark.parametrize("population", [12, 300, 5000])
@pytest.mark.parametrize("alignment", [1, 64, 1 << 40])
def test_it_behaves_like_a_set(population, alignment):
    chance = random.Random(0)
    addresses = [alignment * n for n in chance.sample(range(1, 1 << 20), population)]
    ours, model = AddressSet(), set()
    for _ in range(20):
        for address in chance.choices(addresses, k=population):
            action = chance.choice(["add", "discard"])
            getattr(ours, action)(address)
            getattr(model, action)(address)
        assert len(ours) == len(model)
        assert {address for address in addresses if address in ours} == model


@pytest.mark.parametrize(("value", "error"), [(0, ValueError), ("1", TypeError), (1 << 70, OverflowError)])
def test_it_takes_only_addresses(value, error):
    addresses = AddressSet()
    with pytest.raises(error):
        addresses.add(value)
    assert len(addresses) == 0
