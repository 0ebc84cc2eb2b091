"""No affected build is at hand, so the gate is forced open: the workarounds are watched, and one fault is put back."""

import subprocess
import sys
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import safetensorops
from safetensorops._guards.operators import development_builds
from tests.isolation import isolated, script
from tests.sanitize import runtime

AFFECTED = "2.1.0.dev20230515+cpu"


@pytest.mark.parametrize(
    ("version", "is_affected"),
    [(AFFECTED, True), ("2.1.0a0+git1234", True), ("2.1.0.dev20230801", False), ("2.1.0", False), ("2.0.1", False)],
)
def test_gate(monkeypatch, version, is_affected):
    monkeypatch.setattr(torch, "__version__", version)
    assert (development_builds.unaffected() is None) == is_affected


def as_version(version, program, **expected):
    real, torch.__version__ = torch.__version__, version
    reason, torch.__version__ = development_builds.unaffected(), real
    development_builds.BF16_MATMUL.unneeded = development_builds.FUNCTIONAL_RESIZE.unneeded = lambda: reason
    safetensorops.install()
    program(**expected)


def products_see_onednn(enabled):
    seen = []

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            if func is torch.ops.aten.mm.default:
                seen.append(torch.backends.mkldnn.enabled)
            return func(*args, **(kwargs or {}))

    single, brain = torch.ones(2, 2), torch.ones(2, 2, dtype=torch.bfloat16)
    with Watching():
        assert (brain @ brain).sum() == 8
        with pytest.raises(RuntimeError):
            torch.mm(brain, brain[:1])
        with torch.autocast("cpu", dtype=torch.bfloat16):
            torch.matmul(single, single)
        single @ single
    assert seen == [enabled, enabled, enabled, True] and torch.backends.mkldnn.enabled


def inner_tensor_outlasts_the_kernel(held):
    """A torch function mode runs after the kernel has replaced the inner tensor, but before the call ends."""
    wrapper = torch._to_functional_tensor(torch.ones(2))
    inner = weakref.ref(torch._from_functional_tensor(wrapper))
    alive = []

    class Watching(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            result = func(*args, **(kwargs or {}))
            alive.append(inner() is not None)
            return result

    with Watching():
        wrapper.resize_(3, 3)
    assert alive == [held] and inner() is None


@pytest.mark.parametrize(("version", "is_affected"), [(AFFECTED, True), ("2.1.0", False)])
def test_bf16_products_avoid_onednn(version, is_affected):
    ending = isolated(partial(as_version, version, products_see_onednn, enabled=not is_affected))
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail


@pytest.mark.parametrize(("version", "is_affected"), [(AFFECTED, True), ("2.1.0", False)])
def test_functional_resize_keeps_the_inner_tensor(version, is_affected):
    ending = isolated(partial(as_version, version, inner_tensor_outlasts_the_kernel, held=is_affected))
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail


@pytest.fixture(scope="module")
def faulty_kernel(tmp_path_factory):
    library, home = tmp_path_factory.mktemp("kernel") / "dangling_sizes.so", Path(torch.__file__).parent
    source = Path(__file__).with_name("kernels") / "dangling_sizes.cpp"
    # Symbolic binding keeps the read in the kernel's own copies of inline functions: torch's are not instrumented.
    flags = "-std=c++20 -fsanitize=address -shared -fPIC -Wl,-Bsymbolic-functions"
    flags += f" -D_GLIBCXX_USE_CXX11_ABI={torch.compiled_with_cxx11_abi():d}"
    linked = (f"-L{home / 'lib'}", "-lc10", "-ltorch_cpu")
    subprocess.run(["g++", *flags.split(), f"-I{home / 'include'}", source, *linked, "-o", library], check=True)
    return library


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux" or torch.__version__ < "2.6", reason="needs gcc and a recent torch")
@pytest.mark.parametrize("policy", ["off", "raise"])
def test_the_guard_removes_the_dangling_read(faulty_kernel, policy):
    done = script(
        f"""
        import torch, safetensorops
        torch.ops.load_library({str(faulty_kernel)!r})
        real, torch.__version__ = torch.__version__, {AFFECTED!r}
        safetensorops.install(rules={{"functional-resize": {policy!r}}})
        torch.__version__ = real
        print(torch._to_functional_tensor(torch.ones(2, 2)).resize_(3, 3).shape)
        """,
        env={"LD_PRELOAD": f"{runtime('libasan.so')} {runtime('libstdc++.so')}", "ASAN_OPTIONS": "detect_leaks=0"},
    )
    if policy == "off":
        read, _, release = done.stderr.partition("freed by thread")
        assert "heap-use-after-free" in read and faulty_kernel.name in read, done.stderr
        assert faulty_kernel.name in release, done.stderr
    else:
        assert (done.returncode, done.stdout) == (0, "torch.Size([3, 3])\n"), done.stderr
