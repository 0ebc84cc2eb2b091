"""A check that raises, recurses or is interrupted leaves torch working."""

import os
import signal
import time

import pytest
import torch

from safetensorops import UnsafeOperationError, _hooks, guard, install
from safetensorops._checking import containment
from safetensorops._checking.rule import Followup
from tests.core.support import new_rule, only_rules
from tests.isolation import script

pytestmark = pytest.mark.core

TARGET = "torch.Tensor.resize_"


def as_before(rule, action):
    rule.before(TARGET, runs_on_fallback=True)(lambda *_: action())


def as_after(rule, action):
    rule.after(TARGET, runs_on_fallback=True)(lambda *_: action())


def as_followup(rule, action):
    rule.before(TARGET, runs_on_fallback=True)(lambda *_: Followup(after=lambda _: action()))


by_stage = pytest.mark.parametrize("declare", [as_before, as_after, as_followup])


def divide_by_zero():
    return 1 / 0


def recurse():
    return recurse()


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(10)


@by_stage
@pytest.mark.parametrize("bug", [divide_by_zero, recurse])
def test_bug_is_logged_once_and_the_call_goes_ahead(declare, bug, caplog):
    rule = new_rule("buggy")
    declare(rule, bug)
    with only_rules(rule), guard():
        assert [torch.empty(0).resize_(n).numel() for n in (1, 2)] == [1, 2]
    assert len(caplog.records) == 1 and "rule buggy failed" in caplog.text
    assert containment.bugs.pop("buggy")


def test_bug_in_one_rule_does_not_stop_another():
    buggy, sound = new_rule("buggy"), new_rule("sound")
    as_before(buggy, divide_by_zero)
    as_before(sound, lambda: sound.report("no"))
    with only_rules(buggy, sound), guard(), pytest.raises(UnsafeOperationError, match="sound"):
        torch.empty(0).resize_(1)
    assert containment.bugs.pop("buggy")


def test_bug_after_a_failure_leaves_torchs_own_error():
    rule = new_rule("buggy")
    rule.failed(TARGET, runs_on_fallback=True)(lambda *_: divide_by_zero())
    with only_rules(rule), guard(), pytest.raises(TypeError, match="resize_"):
        torch.empty(0).resize_("one")
    assert containment.bugs.pop("buggy")


@by_stage
def test_check_may_make_the_call_that_it_guards(declare):
    rule, sizes = new_rule("reentrant"), []
    declare(rule, lambda: sizes.append(torch.empty(0).resize_(3).numel()))
    with only_rules(rule), guard():
        torch.empty(0).resize_(1)
    assert sizes == [3]


@by_stage
def test_ctrl_c_in_a_check_reaches_the_program_and_the_guards_go_on(declare):
    rule, actions = new_rule("slow"), [lambda: None, press_ctrl_c]
    declare(rule, lambda: actions.pop()())
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
    try:
        with only_rules(rule), guard():
            with pytest.raises(KeyboardInterrupt):
                torch.empty(0).resize_(1)
            assert _hooks.operation_checked() is None and torch._C._is_torch_function_enabled()
            assert torch.empty(0).resize_(2).numel() == 2
    finally:
        signal.signal(signal.SIGINT, previous)
    assert not actions


def test_users_stack_overflow_is_not_taken_for_a_bug(caplog):
    def descend():
        torch.empty(0).resize_(1)
        descend()

    install()
    with pytest.raises(RecursionError):
        descend()
    assert torch.empty(0).resize_(2).numel() == 2
    assert not [record for record in caplog.records if record.levelname == "ERROR"]  # the fallback warns, once


def test_rule_whose_api_is_missing_turns_itself_off_and_says_so(caplog):
    rule = new_rule("homeless")
    rule.before("torch.no_such_function", runs_on_fallback=True)(print)
    with only_rules(rule):
        install()
    assert "turned off homeless" in caplog.text


def test_calls_while_the_interpreter_is_torn_down_are_silent():
    ended = script("""
        import logging, os, safetensorops, torch

        logging.disable(logging.WARNING)  # the notice of the fallback; a bug is logged as an error

        class Late:
            def __del__(self, tensor=torch.empty(0), write=os.write):
                write(1, b"%d" % tensor.resize_(3).numel())

        safetensorops.install()
        os.late = Late()
    """)
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "3", "")
