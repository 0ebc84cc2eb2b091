"""`safetensorops doctor` and `safetensorops rules`."""

import re
import sys

import pytest
import torch

from safetensorops import _cli, _hooks
from safetensorops._runtime import engine
from tests.production.programs import command


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["safetensorops", *arguments])
        return _cli.main(), capsys.readouterr().out

    return run


def state_of(subject, output):
    return re.search(rf"^  {re.escape(subject)}  +(.*)", output, re.M)[1]


@pytest.mark.core
def test_doctor_tries_every_rule(tmp_path):
    variables = {
        "SAFETENSOROPS": "warn,strict,repair=off,invalid-size=off",
        "SAFETENSOROPS_REPORT": str(tmp_path / "new"),
    }
    ended = command("doctor", env=variables)
    assert ended.returncode == 0 and ended.stdout.endswith("The guards work.\n"), ended.stdout + ended.stderr
    assert state_of("repairs", ended.stdout) == "off in SAFETENSOROPS"
    assert state_of("torch", ended.stdout) == torch.__version__
    assert state_of("hook backend", ended.stdout).startswith("native" if _hooks.backend().is_native else "wrapt")
    for name in engine.RULES:
        expected = r"ready \(off in SAFETENSOROPS\)" if name == "invalid-size" else r"active \(warn\)"
        without_hooks = "its operators are not loaded" if name.startswith("torchvision/") else "it widens"
        expected = (
            "inactive: ."
            if engine.why_inactive(name)
            else rf"{expected}( in part)?: ([1-9][\d,]* hooks? fired|{without_hooks})"
        )
        assert re.match(expected, state_of(name, ended.stdout)), name
    assert not list(tmp_path.iterdir())


def test_doctor_notices_a_hook_that_does_not_fire(run, monkeypatch):
    activate = _hooks.activate

    def activate_all_but_one(plan):
        if plan is not None:
            plan.wrapped = [each for each in plan.wrapped if not each[0].path.endswith(".MaxPool2d.__init__")]
        activate(plan)

    monkeypatch.setattr(_hooks, "activate", activate_all_but_one)
    monkeypatch.setattr("safetensorops._cli.selftest.try_faults", list)  # the engine would keep the crippled plan
    status, output = run("doctor")
    assert (status, state_of("pool-arguments", output)) == (1, "FAILED: no hook fires on torch.nn.MaxPool2d.__init__")


def test_doctor_notices_faults_that_get_through(run, monkeypatch):
    monkeypatch.setattr("safetensorops.install", lambda: None)
    status, output = run("doctor")
    assert (status, state_of("AdaptiveAvgPool2d((-5, 7)) is refused", output)) == (1, "FAILED: no")
    assert state_of("safe calls go through", output) == "yes"


def test_doctor_notices_bad_variables(run, monkeypatch):
    monkeypatch.setenv("SAFETENSOROPS", "wran")
    monkeypatch.setenv("SAFETENSOROPS_REPORT", f"{__file__}/reports")
    monkeypatch.setenv("SAFETENSOROPS_MAX_HELD_BYTES", "lots")
    monkeypatch.setenv("SAFETENSOROPS_CONFIG", __file__)
    monkeypatch.setattr("safetensorops._cli.processes.has_startup_hook", lambda: False)
    status, output = run("doctor")
    failures = "start-up hook; SAFETENSOROPS; SAFETENSOROPS_REPORT; SAFETENSOROPS_MAX_HELD_BYTES; settings file"
    assert status == 1 and output.endswith(f"{failures}.\n")


def test_rules_lists_them_all():
    ended = command("rules", env={"SAFETENSOROPS": "1"})
    listed = [line.split()[:2] for line in ended.stdout.splitlines()[1:]]
    assert listed == [[name, "strict" if strict else "default"] for name, strict in engine.TIERS.items()]


def test_rules_explains_one(run):
    rule = engine.RULES["shared-growth"]
    status, output = run("rules", "Shared-Growth")
    text = " ".join(output.split())
    assert status == 0 and all(part in text for part in (rule.summary, rule.explanation, rule.remedy, "aten::resize_"))


@pytest.mark.parametrize(("name", "hint"), [("shared_growth", "did you mean shared-growth?"), ("x", "pool-arguments")])
def test_rules_helps_with_an_unknown_name(run, capsys, name, hint):
    with pytest.raises(SystemExit) as caught:
        run("rules", name)
    assert caught.value.code == 2 and hint in capsys.readouterr().err
