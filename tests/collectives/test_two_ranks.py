"""All collectives, on one pair of gloo ranks."""

import logging
import pickle
import traceback
from functools import partial

import pytest

import safetensorops
from safetensorops._checking import containment
from tests.collectives import memory, sweep
from tests.collectives.calls import CALLS, collective_of
from tests.collectives.programs import PROGRAMS
from tests.core.support import needs_native
from tests.isolation import isolated
from tests.ranks import on_two_ranks
from tests.release import IS_THE_TESTED_RELEASE

pytestmark = [
    needs_native,
    pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases have other collectives"),
]

RULE = "strided-collective"
DENSE = ("transposed", "channels_last")


def run_program(program, rank):
    with safetensorops.guard() as findings:
        try:
            program(rank)
        except (Exception, pytest.fail.Exception):
            return traceback.format_exc()
    return sum(each.count for each in findings if (each.rule, each.repaired) == (RULE, True))


def everything(rank):
    logging.getLogger("safetensorops").disabled = True
    plain = sweep.verdicts(rank, sweep.cases(), guarded=False)
    safetensorops.install("off")  # or each scope would put the hooks in anew
    found = {"plain": plain, "guarded": sweep.verdicts(rank, sweep.cases(), guarded=True)}
    alike = [(name, pair) for name, pair in plain if name.startswith("dist.") and pair[0] == pair[1]]
    found["only rank 0 guarded"] = sweep.verdicts(rank, alike, guarded=rank == 0)
    safetensorops.install()
    found["correct"], roles = memory.correct_uses(rank)
    found["faulty"] = memory.faulty_uses(rank, roles)
    found["programs"] = {name: run_program(program, rank) for name, (program, _) in PROGRAMS.items()}
    return found | {"bugs": dict(containment.bugs)}


def run_ranks(path):
    path.write_bytes(pickle.dumps(on_two_ranks(everything)))


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    path = tmp_path_factory.mktemp("collectives") / "results"
    ending = isolated(partial(run_ranks, path), seconds=300)
    assert ending.outcome == "ok", ending.detail
    return pickle.loads(path.read_bytes())


def outcomes(ranks, run):
    return {case: {rank[run][case].outcome for rank in ranks} for case in ranks[0][run]}


def findings(ranks, run, case):
    return [finding for rank in ranks for finding in rank[run][case].findings]


def test_which_collectives_go_wrong_on_plain_torch(ranks):
    wrong = [case for case, found in outcomes(ranks, "plain").items() if "wrong" in found]
    ignore_strides = {"broadcast", "all_reduce", "reduce", "scatter", "reduce_scatter", "all_to_all_single"}
    assert {collective_of(name) for name, pair in wrong if pair[0] == pair[1]} == ignore_strides
    assert {collective_of(name) for name, _ in wrong} == ignore_strides | {"reduce_scatter_tensor"}


def can_be_known(name, pair):
    """Not if the ranks differ, and on one of them all that travels is dense in some other order than row-major."""
    if collective_of(name) == "scatter" and pair[0].output in DENSE and pair[0].input in ("contiguous", *DENSE):
        return pair[0].input == pair[0].output and pair[0] == pair[1]  # the root may be alone with such an output
    is_cloned = collective_of(name) == "reduce_scatter_tensor"  # a clone has no gaps, but keeps the order
    return pair[0] == pair[1] or not {pair[0].input, pair[1].input} & {*DENSE, is_cloned and "transposed_gaps"}


def test_what_goes_wrong_is_repaired(ranks):
    guarded = outcomes(ranks, "guarded")
    wrong = [case for case, found in outcomes(ranks, "plain").items() if "wrong" in found and can_be_known(*case)]
    assert len(wrong) > 250
    assert [case for case in wrong if guarded[case] != {"right"}] == []
    assert [case for case in wrong if set(findings(ranks, "guarded", case)) != {(RULE, True, 1)}] == []


@pytest.mark.parametrize("run", ["guarded", "only rank 0 guarded"])
def test_what_is_right_or_raises_is_left_alone(ranks, run):
    plain, guarded = outcomes(ranks, "plain"), outcomes(ranks, run)
    kept = [case for case in guarded if "wrong" not in plain[case]]
    assert {pair[0].output for _, pair in kept} == set(sweep.LAYOUTS)
    assert [case for case in kept if guarded[case] != plain[case] or findings(ranks, run, case)] == []


@pytest.mark.parametrize("rule", memory.SOURCES)
def test_memory_rules_refuse_each_operand_with_one_finding(ranks, rule):
    endings = [(case, ending) for rank in ranks for case, ending in rank["faulty"].items() if case[0] == rule]
    assert {case[1] for case, _ in endings} >= {name for name in CALLS if not name.startswith("functional.")}
    assert [(case, ending) for case, ending in endings if ending != (rule, [(rule, 1)])] == []


def test_memory_rules_pass_correct_uses(ranks):
    assert [each for rank in ranks for each in rank["correct"].items() if each[1] != (None, [])] == []


@pytest.mark.parametrize("name", PROGRAMS)
def test_program(ranks, name):
    for rank in ranks:
        assert rank["programs"][name] == PROGRAMS[name][1], rank["programs"][name]


def test_no_check_had_a_bug(ranks):
    assert [rank["bugs"] for rank in ranks] == [{}, {}]
