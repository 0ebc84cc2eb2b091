"""The notation of contracts, and that each names operators and arguments that exist."""

import pytest
import torch

from safetensorops._checking.guards import Precondition
from safetensorops._compat import private
from safetensorops._compat.tensors import is_dense
from safetensorops._guards.operators.contracts.clauses import CONTRACTS
from safetensorops._guards.operators.contracts.patterns import Pattern
from safetensorops._operators.schemas import schemas_of
from safetensorops._runtime import registry
from tests.release import IS_THE_TESTED_RELEASE


@pytest.mark.parametrize(
    ("text", "shape", "known", "learnt"),
    [
        ("N _ N", (2, 7, 2), {}, {"N": 2}),
        ("N _ N", (2, 7, 3), {}, None),
        ("N _", (2,), {}, None),
        ("*B _ 2", (4, 5, 9, 2), {}, {"B": (4, 5)}),
        ("*B _ 2", (9, 2), {"B": ()}, {}),
        ("*B _ 2", (1, 9, 2), {"B": ()}, None),
        ("_ *B _", (3,), {}, None),
        ("... 3*E", (5, 12), {"E": 4}, {}),
        ("... 3*E", (5, 11), {"E": 4}, None),
        ("#N*size", (2, 1, 3), {"N": 3, "size": 2}, {}),
        ("#N", (), {}, {"N": 1}),
        ("N", (0,), {"N": 1}, None),
    ],
)
def test_pattern_learns_sizes_only_if_it_matches(text, shape, known, learnt):
    sizes = dict(known)
    assert Pattern(text).match(shape, sizes) == (learnt is not None)
    assert sizes == known | (learnt or {})


def test_pattern_is_spelled_with_what_is_known():
    assert Pattern("*B C _ 2*C").spelled({"B": (4, 5), "C": 3}) == "have shape (4, 5, 3, *, 6)"
    assert Pattern("#C").spelled({"C": 3}) == "have 3 elements"


def test_dense_means_without_gaps_or_repeats():
    block = torch.ones(2, 3, 4)
    assert all(map(is_dense, (block, block.permute(2, 0, 1), block[:1], block[:, :0, ::2])))
    assert not any(map(is_dense, (block[:, :2], block[..., ::2], block[:1].expand(2, 3, 4))))


@pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases have other operators")
@pytest.mark.parametrize("contract", CONTRACTS, ids=lambda contract: contract.operators[0])
def test_contract_has_no_misspelt_name(contract):
    """A clause passes what a schema lacks, so a misspelling would silently turn it off."""
    known = set()
    for operator in contract.operators:
        packet, dot, overload = operator.partition(".")
        schemas = [each for each in schemas_of(packet) if not dot or each.overload == overload.removeprefix("default")]
        assert schemas or operator in private.OPTIONAL_TARGETS, operator
        known |= {parameter.name for schema in schemas for parameter in schema.parameters}
    asked = {name for clause in contract.clauses for name in clause.names}
    assert asked - known <= {"offsets", "storage_offset"}, "only these are shared with another contract's operators"


def test_an_operator_with_a_contract_has_no_precondition_outside_it():
    contracted = {operator.partition(".")[0] for contract in CONTRACTS for operator in contract.operators}
    stated = {guard for contract in CONTRACTS for guard in contract.guards}
    others = [
        (rule.name, target.name)
        for rule in registry.RULES.values()
        for guard in rule.guards
        if isinstance(guard, Precondition)
        and guard not in stated
        and "._guards.operators." in guard.function.__module__
        for target in guard.targets
    ]
    assert others and [each for each in others if each[1] in contracted] == []
