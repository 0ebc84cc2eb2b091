"""Real training programs compute the same bits in both tiers as on plain torch, with no finding."""

import importlib.util
from functools import partial

import pytest
import torch

from tests.isolation import isolated, python
from tests.workloads import architectures, distributed, fingerprint, libraries, single

TIERS = {"plain": None, "default": {}, "strict": {"strict": True}}


def is_importable(module):
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def slow(workload, *modules):
    missing = [module for module in modules if not is_importable(module)]
    return pytest.param(
        workload, marks=[pytest.mark.slow, pytest.mark.skipif(bool(missing), reason=f"needs {missing}")]
    )


WORKLOADS = [
    single.loader_workers,
    single.offloading_by_hand,
    slow(single.recomputation_in_mixed_precision),
    slow(single.saving_and_resuming),
    slow(single.quantization_aware, "torch.ao.quantization"),
    slow(single.compiled_with_inductor),
    slow(distributed.data_parallel),
    slow(distributed.fsdp1),
    slow(distributed.fsdp2, "torch.distributed.fsdp._fully_shard"),
    slow(libraries.transformers_trainer, "transformers", "accelerate"),
    slow(libraries.peft_lora, "peft"),
    slow(libraries.accelerate_offload, "transformers", "accelerate"),
    slow(libraries.lightning_trainer, "lightning"),
    slow(libraries.pretrained_distilgpt2, "transformers"),
    slow(libraries.pretrained_resnet50, "transformers"),
]


def record(workload, folder):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    (folder / "result").write_text(fingerprint(workload(folder)))


@pytest.mark.parametrize("workload", WORKLOADS)
def test_same_bits_and_no_finding(workload, tmp_path):
    for tier, options in TIERS.items():
        (tmp_path / tier).mkdir()
        ending = isolated(partial(record, workload, tmp_path / tier), options, seconds=900)
        assert (ending.outcome, ending.findings, ending.bugs) == ("ok", (), ()), f"{tier}: {ending.detail}"
        assert (tmp_path / tier / "result").read_text() == (tmp_path / "plain" / "result").read_text(), tier


def test_fingerprint_tells_single_bits_apart():
    values = [0.0, -0.0, 1.0, 1.0000001]
    assert len({fingerprint({"key": [torch.tensor(value)]}) for value in values}) == len(values)


@pytest.mark.slow
def test_torchs_own_samples_of_the_most_guarded_operations():
    ended = python("-m", "tests.opinfo", "--samples=6", "-k", "[pP]ool2d|^(resize_|resize_as_|to|add|div|cat)$")
    assert ended.returncode == 0, ended.stdout + ended.stderr


def survey_architectures():
    surveyed = list(architectures.survey())
    assert sum(outcome is True for _, outcome, _ in surveyed) >= 100
    found = {(name, finding.rule): str(finding) for name, _, findings in surveyed for finding in findings}
    for name in "gemma3", "t5gemma2":  # their default configurations build AvgPool2d(0), for images
        found.pop((name, "pool-arguments"), None)
    assert found == {}


@pytest.mark.slow
@pytest.mark.skipif(not is_importable("transformers"), reason="needs transformers")
def test_a_hundred_architectures_make_no_finding():
    ending = isolated(survey_architectures, seconds=1800)
    assert (ending.outcome, ending.bugs) == ("ok", ()), ending.detail
