"""Programs of one process, on torch alone."""

import copy

import numpy as np
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential
from torch.utils.data import DataLoader, TensorDataset

from tests.workloads import STEPS, classifying, convnet, encoder, images, tokens, train


def loader_workers(folder):
    pixels = np.random.default_rng(0).standard_normal((4 * STEPS, 3, 14, 14), dtype=np.float32)
    data = TensorDataset(torch.from_numpy(pixels), torch.arange(len(pixels)))
    batches = iter(DataLoader(data, 4, shuffle=True, num_workers=2, multiprocessing_context="fork"))
    model = convnet().to(memory_format=torch.channels_last)
    return train(model, classifying(model, lambda: next(batches)), amsgrad=True), model.state_dict()


def recomputation_in_mixed_precision(folder):
    model = encoder()

    @torch.autocast("cpu", torch.bfloat16)
    def forward(ids):
        return checkpoint_sequential(model, 2, ids, use_reentrant=False)

    losses = train(model, classifying(forward, tokens), foreach=True)
    with torch.inference_mode():
        return losses, model.eval()(tokens()[0])


def offloading_by_hand(folder):
    """Weights live in one flat buffer, leave between forward and backward, and are swapped for their average."""
    model = convnet()
    weights = list(model.parameters())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(weights).detach(), weights)
    averages, gathered = [weight.detach().clone() for weight in weights], torch.empty(0)

    def compute_loss():
        loss = classifying(model, images)()
        for weight, average in zip(weights, averages, strict=True):
            away, weight.data = weight.data.clone(), torch.empty(0)
            weight.data = away
            average.lerp_(away, 0.5)
        torch.cat([average.flatten() for average in averages], out=gathered.resize_(0))
        return loss

    losses = train(model, compute_loss)
    for weight, average in zip(weights, averages, strict=True):
        weight.data = average
    return losses, gathered, model(images()[0])


def saving_and_resuming(folder):
    model = nn.Sequential(convnet(), nn.LazyLinear(60)).to("cpu", torch.float32)
    model(images()[0])
    losses = train(model, classifying(model, images))
    torch.save(model.state_dict(), folder / "weights.pt")
    resumed = copy.deepcopy(model)
    resumed.load_state_dict(torch.load(folder / "weights.pt"))
    losses += train(resumed, classifying(resumed, images))
    torch.save(resumed.state_dict(), folder / "weights.pt")
    return losses, torch.load(folder / "weights.pt"), resumed.double()(images()[0].double())


def quantization_aware(folder):
    from torch.ao import quantization

    model = quantization.QuantWrapper(
        nn.Sequential(nn.Conv2d(3, 4, 3), nn.MaxPool2d(4), nn.Flatten(), nn.Linear(36, 50))
    )
    model.qconfig = quantization.get_default_qat_qconfig(torch.backends.quantized.engine)
    trained, reloaded = quantization.prepare_qat(model), quantization.prepare_qat(model)
    losses = train(trained, classifying(trained, images))
    reloaded.load_state_dict(trained.state_dict())  # this resizes the observers' buffers
    return losses, quantization.convert(reloaded.eval())(images()[0])


def compiled_with_inductor(folder):
    model = convnet()
    compiled = torch.compile(model, fullgraph=True)
    losses = train(model, classifying(compiled, images))
    return losses, model.state_dict(), torch._dynamo.utils.counters["stats"]["unique_graphs"]
