"""Subscribers and log records, and the manual's examples of them."""

import logging
import re
import signal
from contextlib import suppress
from functools import partial

import pytest
import torch

import safetensorops
from safetensorops import UnsafeOperationError
from safetensorops._findings import reporting, subscribers
from tests.isolation import ROOT, isolated

pytestmark = pytest.mark.core


@pytest.fixture(autouse=True)
def no_subscribers_left():
    yield
    subscribers.subscriptions.clear()


def unsafe(size=-5):
    torch.nn.AdaptiveAvgPool2d((size, 7))


def repaired():
    with suppress(RuntimeError):
        torch.frombuffer(bytearray(4), dtype=torch.uint8).resize_(64)


@pytest.mark.filterwarnings("ignore::safetensorops.UnsafeOperationWarning")
@pytest.mark.parametrize("policy", ["raise", "warn", "log"])
def test_each_occurrence_is_heard_until_unsubscribed(policy):
    heard = []
    unsubscribe = safetensorops.subscribe(heard.append)
    safetensorops.install(policy)
    for size in (-1, -2):
        with suppress(UnsafeOperationError):
            unsafe(size)
    repaired()
    unsubscribe()
    unsubscribe()
    repaired()
    assert [(f.rule, f.count, f.repaired) for f in heard] == [
        ("pool-arguments", 1, False),
        ("pool-arguments", 2, False),
        ("failed-resize", 1, True),
    ]
    assert "-2" in heard[1].message


def test_callback_that_raises_is_contained(caplog):
    heard = []
    safetensorops.subscribe(lambda finding: 1 / 0)
    safetensorops.subscribe(heard.append)
    safetensorops.install()
    for _ in range(2):
        with pytest.raises(UnsafeOperationError):
            unsafe()
    assert len(heard) == 2 and caplog.text.count("ZeroDivisionError") == 1


def test_signal_handlers_exception_gets_through_a_callback():
    def give_up(number, frame):
        raise RuntimeError("pre-empted")

    previous = signal.signal(signal.SIGUSR1, give_up)
    safetensorops.subscribe(lambda finding: signal.raise_signal(signal.SIGUSR1))
    try:
        with pytest.raises(RuntimeError, match="pre-empted"):
            subscribers.tell(None)
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_callback_may_unsubscribe_and_make_unsafe_calls():
    heard = []
    unsubscribe = safetensorops.subscribe(lambda finding: unsubscribe())
    safetensorops.subscribe(lambda finding: (heard.append(finding), unsafe()))
    safetensorops.install("log")
    unsafe()
    assert len(heard) == len(subscribers.subscriptions) == 1


async def coroutine(finding):
    pass


@pytest.mark.parametrize("callback", [None, coroutine])
def test_what_could_never_be_called_is_turned_down(callback):
    with pytest.raises(TypeError, match="plain function"):
        safetensorops.subscribe(callback)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("policy", ["raise", "warn", "log"])
def test_other_peoples_code_is_left_for_afterwards(policy, folder, caplog):
    heard, later = [], []
    safetensorops.subscribe(heard.append)
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("SAFETENSOROPS_REPORT")
        safetensorops.install(policy)
    folder.parent.write_text("a file is in the way")
    caplog.clear()
    with suppress(UnsafeOperationError):
        reporting.report(
            "invalid-size", "op", "m", "r", cause=None, error=UnsafeOperationError, after_check=later.append
        )
    assert (heard, caplog.text) == ([], "")
    for action in later:
        with suppress(safetensorops.UnsafeOperationWarning):
            action()
    assert len(heard) == 1 and "cannot write to" in caplog.text


def test_log_records_carry_the_finding_and_a_template_per_rule(caplog):
    safetensorops.install("log")
    unsafe()
    torch.nn.MaxPool2d(-1)
    repaired()
    records = [record for record in caplog.records if hasattr(record, "finding")]
    assert [(record.rule, record.finding) for record in records] == [(f.rule, f) for f in safetensorops.findings()]
    assert [record.msg for record in records] == [f"%s[{record.rule}]%s" for record in records]
    assert [record.getMessage() for record in records[1:]] == [
        str(records[1].finding),
        f"repaired {records[2].finding}",
    ]


def run_example(word):
    page = (ROOT / "docs" / "monitoring.md").read_text(encoding="utf-8")
    (example,) = (code for code in re.findall(r"^```python\n(.*?)^```", page, re.M | re.S) if word in code)
    exec(example, {})


def test_prometheus_example():
    registry = pytest.importorskip("prometheus_client").REGISTRY
    run_example("prometheus_client")
    safetensorops.install("log")
    unsafe()
    unsafe()
    labels = {"rule": "pool-arguments", "repaired": "False"}
    assert registry.get_sample_value("safetensorops_findings_total", labels) == 2


def send_to_sentry():
    import sentry_sdk

    events = []

    class Kept(sentry_sdk.transport.Transport):
        def capture_envelope(self, envelope):
            events.append(envelope.get_event())

    sentry_sdk.init = partial(sentry_sdk.init, dsn="", transport=Kept(), auto_enabling_integrations=False)
    run_example("sentry_sdk")
    unsafe()
    torch.nn.MaxPool2d(-1)
    logging.getLogger("other").warning("this makes no event")
    assert [event["logentry"]["message"] for event in events] == ["%s[pool-arguments]%s"] * 2
    assert events[0]["extra"]["rule"] == "pool-arguments"


def test_sentry_example():
    pytest.importorskip("sentry_sdk")
    ending = isolated(send_to_sentry, {"policy": "log"})
    assert ending.outcome == "ok", ending.detail
