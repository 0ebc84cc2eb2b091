"""Private parts of torch are kept out of the guards, and one that is missing costs only the rules that need it."""

import ast
import re

import pytest

from safetensorops._compat import private
from safetensorops._runtime import engine
from tests.isolation import ROOT, script
from tests.release import IS_THE_TESTED_RELEASE

PACKAGE = ROOT / "safetensorops"
SOURCES = {path.relative_to(PACKAGE).as_posix(): path.read_text(encoding="utf-8") for path in PACKAGE.rglob("*.py")}
PRIVATE_ATTRIBUTES = {"_C", "_base", "_cdata", "_indices", "_op", "_schema", "_use_count", "_values", "_version"}


def private_uses(source):
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__"):
            if node.attr in PRIVATE_ATTRIBUTES or ast.unparse(node.value).partition(".")[0] in ("torch", "Tensor"):
                yield ast.unparse(node)
        elif isinstance(node, ast.ImportFrom) and re.match(r"torch.*\._", node.module or ""):
            yield node.module
        elif isinstance(node, ast.Constant) and re.fullmatch(r"torch[\w.]*\._(?!_)[\w.]*", str(node.value)):
            yield node.value


def test_private_apis_are_used_only_where_torch_is_described():
    assert list(private_uses("torch._C.f(t._base, 'torch._ops.x', self._own)")) != []
    homes = "_compat/", "_operators/", "_memory/entry_points.py", "_memory/file_writers.py"
    outside = {name: [*private_uses(source)] for name, source in SOURCES.items() if not name.startswith(homes)}
    assert {name: uses for name, uses in outside.items() if uses} == {}


def test_raw_memory_is_touched_in_one_module():
    assert [name for name, source in SOURCES.items() if "import ctypes" in source] == ["_system/raw_memory.py"]


# One interpreter imports torch, and forks a child for each API, which is taken away before the package is imported.
WITHOUT_EACH = """
    import logging, os, sys, traceback, warnings
    import numpy, torch

    def work():
        import safetensorops
        from safetensorops._checking import containment
        from safetensorops._runtime import engine

        for restore in taken:
            restore()  # torch needs it too
        safetensorops.install("log", strict=True)
        weight = torch.nn.Parameter(torch.ones(1, 1, 4))
        loss = torch.max_pool1d(weight, 2).sum()
        weight.data = torch.from_numpy(numpy.ones((1, 1, 4), "float32"))
        loss.backward()
        torch.add(weight.data, 1, out=torch.ones(2, 1, 4)[:1]).numpy()
        weight.grad.untyped_storage().resize_(0)
        torch.nn.MaxPool2d(-1)
        assert not containment.bugs, containment.bugs
        assert "pool-arguments" in {finding.rule for finding in safetensorops.findings()}

    logging.disable()
    warnings.simplefilter("ignore")
    for path in sys.stdin.read().split():
        home, _, name = path.rpartition(".")
        if (child := os.fork()) == 0:
            try:
                owner = eval(home)
                value = vars(owner)[name]
                delattr(owner, name)
                taken = [lambda: setattr(owner, name, value)] if path in {needed_by_torch} else []
                work()
            except BaseException:
                print(path, traceback.format_exc(), flush=True)
            os._exit(0)
        if os.waitpid(child, 0)[1]:
            print(path, "crashed", flush=True)
"""
NEEDED_BY_TORCH = {
    "torch._C._functorch.is_functorch_wrapped_tensor",
    "torch._C._set_grad_enabled",
    "torch._ops.OpOverload",
    "torch._ops.OpOverloadPacket",
}


def can_be_deleted(path):
    home, _, name = path.rpartition(".")
    return name in getattr(private.find(home), "__dict__", ())


@pytest.mark.slow
@pytest.mark.skipif(not IS_THE_TESTED_RELEASE, reason="other releases lack some already")
def test_each_private_api_can_go_missing():
    for name in engine.RULES:
        engine.why_inactive(name)
    paths = sorted(filter(can_be_deleted, private.USED))
    ended = script(WITHOUT_EACH.replace("{needed_by_torch}", repr(NEEDED_BY_TORCH)), input=" ".join(paths), seconds=900)
    assert len(paths) > 30 and (ended.stdout, ended.returncode) == ("", 0), ended.stdout + ended.stderr


def test_a_rule_that_meets_a_missing_api_turns_itself_off():
    ended = script("""
        import torch
        del torch._C._get_mkldnn_enabled
        vars(torch._C._autograd).pop("_get_sequence_nr", None)
        import safetensorops
        safetensorops.install(strict=True)
        weight = torch.ones(2, requires_grad=True)
        view, weight.data = weight.view(2), torch.zeros(2)
        torch.empty(0).resize_(-1)
    """)
    assert "turned off replaced-values: this torch has no torch._C._autograd._get_sequence_nr" in ended.stderr or (
        engine.why_inactive("replaced-values")
    )
    assert "[invalid-size]" in ended.stderr
