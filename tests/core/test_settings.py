"""The spelling of settings, and who wins among install(), a scope and the variable."""

import pytest

import safetensorops
from safetensorops._findings import context
from safetensorops._findings.settings import CAP_VARIABLE, Options, max_held_bytes, parse, resolve
from safetensorops._runtime import activation
from tests.core.support import is_refused

pytestmark = pytest.mark.core

TIERS = {"a": False, "b": False, "s": True}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", Options()),
        (" , ", Options()),
        (" WARN , Strict ", Options("warn", True)),
        ("strict=no", Options(None, False)),
        ("log, Repair = OFF", Options("log", repair=False)),
        ("repair=0,repair", Options(repair=True)),
        ("log,1", Options("log")),
        ("Pool-Arguments = OFF", Options(rules=(("pool-arguments", "off"),))),
        ("a=warn,a=log", Options(rules=(("a", "log"),))),
        *((word, Options("on")) for word in ("1", "true", "On", "YES")),
        *((word, Options("off")) for word in ("0", "False", "off", "no")),
    ],
)
def test_spelling(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize("text", ["wran", "warn strict", "a=", "a=maybe", "strict=warn", "repair=log", "2"])
def test_unknown_word_is_answered_with_the_valid_ones(text):
    with pytest.raises(ValueError, match=r"unknown setting.*raise, warn, log, off"):
        parse(text)


@pytest.mark.parametrize(
    ("installed", "scoped", "variable", "expected"),
    [
        ("", "", "", "a=raise,b=raise"),
        ("warn,strict", "", "", "a=warn,b=warn,s=warn"),
        ("s=log", "", "", "a=raise,b=raise,s=log"),
        ("off,a=warn", "", "", "a=warn"),
        # The variable wins over the code.
        ("raise,a=raise", "raise", "warn", "a=warn,b=warn"),
        ("strict,a=raise", "b=raise", "off", ""),
        ("strict", "", "strict=0", "a=raise,b=raise"),
        ("", "", "off,b=log", "b=log"),
        # Its policy hardens no rule that has been softened by name.
        ("log,a=warn", "", "raise", "a=warn,b=raise"),
        ("", "a=log", "warn", "a=log,b=warn"),
        ("a=warn", "", "log", "a=log,b=log"),
        ("a=log", "warn", "raise", "a=warn,b=raise"),
        ("a=log", "raise", "warn", "a=warn,b=warn"),
        ("a=raise", "log", "raise", "a=raise,b=raise"),
        ("a=log,b=log", "", "raise,a=raise,b=on", "a=raise,b=raise"),
        # "1" says only "on".
        ("warn,a=log", "", "1", "a=log,b=warn"),
        ("warn,a=log", "", "a=1,s=1", "a=log,b=warn,s=warn"),
        # What the code turns off stays off unless the variable names it.
        ("a=off", "", "warn,strict", "b=warn,s=warn"),
        ("a=off", "", "a=log", "a=log,b=raise"),
        ("a=off", "", "a=on", "a=raise,b=raise"),
        ("", "off", "warn,strict", ""),
        ("", "off", "a=warn", "a=warn"),
        # A scope inherits what it leaves out.
        ("warn,strict", "a=off", "", "b=warn,s=warn"),
        ("a=off,b=log", "warn", "", "b=warn"),
        ("a=off", "a=log", "", "a=log,b=raise"),
        # A third party's rule waits until it is registered.
        ("shop/pair=warn", "", "shop/other=log", "a=raise,b=raise"),
    ],
)
def test_precedence(installed, scoped, variable, expected):
    assert resolve(parse(installed), parse(scoped), parse(variable), TIERS) == dict(parse(expected).rules)


@pytest.mark.parametrize("way_in", [safetensorops.install, safetensorops.guard])
@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"policy": "loud"}, ValueError, "unknown policy 'loud'; choose from raise, warn, log, off"),
        ({"strict": "no"}, TypeError, "strict must be True or False"),
        ({"repair": "off"}, TypeError, "repair must be True or False"),
        ({"rules": ["invalid-size"]}, TypeError, "rules must map"),
        ({"rules": {"invalid-size": False}}, ValueError, "unknown policy False for rule"),
        ({"rules": {"invalid_size": "off"}}, ValueError, "did you mean 'invalid-size'.*shared-growth"),
    ],
)
def test_bad_options_are_rejected_and_change_nothing(way_in, options, error, words):
    safetensorops.install()
    with pytest.raises(error, match=words):
        way_in(**options)
    assert is_refused()


def test_variable_overrides_install_and_guard(monkeypatch):
    monkeypatch.setenv("SAFETENSOROPS", "log")
    safetensorops.install("raise")
    assert not is_refused()
    with safetensorops.guard("raise") as found:
        assert not is_refused()
    assert "invalid-size" in {finding.rule for finding in found}


@pytest.mark.parametrize(
    ("installed", "scoped", "variable", "expected"),
    [
        (None, None, "", True),
        (False, None, "raise", False),
        (False, True, "", True),
        (True, False, "", False),
        (True, True, "repair=off", False),
        (False, False, "repair=on", True),
    ],
)
def test_repair_has_the_same_precedence(monkeypatch, installed, scoped, variable, expected):
    monkeypatch.setenv("SAFETENSOROPS", variable)
    safetensorops.install(repair=installed)
    assert safetensorops.guard(lambda: context.policies().repair, repair=scoped)() is expected


@pytest.mark.parametrize(
    ("variable", "policy"), [("", "raise"), ("log", "log"), ("off", "off"), ("invalid-size=0", "off")]
)
def test_needed_rule_is_on_alone_while_nothing_else_is(monkeypatch, variable, policy):
    def policies():
        return context.policy_of("invalid-size"), context.policy_of("pool-arguments")

    monkeypatch.setenv("SAFETENSOROPS", variable)
    with activation.needing("invalid-size"):
        with activation.needing("invalid-size"), safetensorops.guard(rules={"invalid-size": "off"}):
            assert policies()[0] == "off"
        assert policies() == (policy, "off") and is_refused() == (policy == "raise")
    assert not safetensorops.is_installed()


def test_kill_switch_leaves_torch_alone(monkeypatch):
    monkeypatch.setenv("SAFETENSOROPS", "0")
    safetensorops.install(strict=True, rules={"invalid-size": "raise"})
    with safetensorops.guard("raise"):
        assert not safetensorops.is_installed() and not is_refused()


def test_bad_variable_is_named(monkeypatch):
    monkeypatch.setenv("SAFETENSOROPS", "no-such-rule=off")
    with pytest.raises(ValueError, match="SAFETENSOROPS: unknown rule"):
        safetensorops.install()
    with pytest.raises(ValueError, match="SAFETENSOROPS: unknown rule"), safetensorops.guard():
        pass
    assert not safetensorops.is_installed()


def test_third_partys_rule_may_be_named_before_it_is_registered(monkeypatch):
    monkeypatch.setenv("SAFETENSOROPS", "Shop/Pair-Sizes=warn")
    safetensorops.install(rules={"shop/other": "log"})
    with safetensorops.guard(rules={"shop/third": "off"}):
        assert is_refused()


@pytest.mark.parametrize("name", ["shop/", "/pair", "shop/pair/sizes", "Shop/pair", "shop/two words"])
def test_name_that_no_third_party_could_register_is_unknown(name):
    with pytest.raises(ValueError, match="unknown rule"):
        safetensorops.install(rules={name: "off"})


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("", 1 << 30),
        ("0", 0),
        ("4096", 4096),
        ("4096 B", 4096),
        ("1_000_000", 10**6),
        ("1e9", 10**9),
        (" 2 MiB", 2 << 20),
        ("512MiB", 512 << 20),
        ("2gb", 2 << 30),
        ("2Gi", 2 << 30),
        ("1.5G", 3 << 29),
        (".5k", 512),
        ("1T", 1 << 40),
    ],
)
def test_size_as_people_type_it(text, size, monkeypatch):
    monkeypatch.setenv(CAP_VARIABLE, text)
    assert max_held_bytes() == size


@pytest.mark.parametrize("text", ["-1", "lots", "G", "1.5", "1,5G", "1.2.3M", "5X", "nan", "inf", "9e99", "9" * 400])
def test_senseless_size_is_explained(text, monkeypatch):
    monkeypatch.setenv(CAP_VARIABLE, text)
    with pytest.raises(ValueError, match=f"{CAP_VARIABLE}: '{text}' is not a size"):
        max_held_bytes()
