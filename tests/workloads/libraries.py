"""Programs on transformers, peft, accelerate and lightning. The last two download pretrained weights."""

import torch
from torch.utils.data import DataLoader, TensorDataset

from tests.workloads import CLASSES, STEPS, convnet, images, tokens, train

TEXT = "A tensor is a view of a storage, and several tensors may share one. Resizing any of them can move them all."


def _tiny_gpt2():
    from transformers import GPT2Config, GPT2LMHeadModel

    ends = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return GPT2LMHeadModel(GPT2Config(vocab_size=CLASSES, n_positions=32, n_embd=16, n_layer=2, n_head=2, **ends))


def _continuation(model):
    return model.eval().generate(input_ids=tokens()[0].clamp(min=1), max_new_tokens=5, min_new_tokens=5)


def transformers_trainer(folder):
    from transformers import Trainer, TrainingArguments

    model = _tiny_gpt2()
    model.resize_token_embeddings(CLASSES + 6)
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(CLASSES, (8 * STEPS, 8))]
    options = TrainingArguments(
        str(folder), max_steps=STEPS, save_steps=STEPS, gradient_checkpointing=True, use_cpu=True, report_to=[]
    )
    return Trainer(model, options, train_dataset=rows).train().training_loss, model.state_dict(), _continuation(model)


def peft_lora(folder):
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(_tiny_gpt2().bfloat16(), LoraConfig(r=2, target_modules=["c_attn"], fan_in_fan_out=True))
    ids = tokens()[0]
    losses = train(model, lambda: model(input_ids=ids, labels=ids).loss)
    model.merge_adapter()
    model.unmerge_adapter()
    merged = model.merge_and_unload()
    return losses, merged.state_dict(), _continuation(merged)


def accelerate_offload(folder):
    from accelerate import cpu_offload, disk_offload

    host = torch.device("cpu")
    return _continuation(cpu_offload(_tiny_gpt2(), host)), _continuation(disk_offload(_tiny_gpt2(), folder, host))


def lightning_trainer(folder):
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = convnet()

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)

    classifier = Classifier()
    loader = DataLoader(TensorDataset(*images(4 * STEPS)), 4, num_workers=2, multiprocessing_context="fork")
    lightning.Trainer(accelerator="cpu", max_epochs=1, logger=False, default_root_dir=folder).fit(classifier, loader)
    return classifier.state_dict()


def pretrained_distilgpt2(folder):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name = "distilbert/distilgpt2"
    ids = AutoTokenizer.from_pretrained(name)(TEXT, return_tensors="pt").input_ids
    model = AutoModelForCausalLM.from_pretrained(name).train()
    losses = train(model, lambda: model(input_ids=ids, labels=ids).loss, lr=5e-5, fused=True)
    assert losses[-1] < losses[0]
    return losses, model.state_dict()


def pretrained_resnet50(folder):
    from transformers import AutoModelForImageClassification

    pixels, labels = torch.randn(2, 3, 224, 224), torch.tensor([1, 2])
    model = AutoModelForImageClassification.from_pretrained("microsoft/resnet-50").train()
    losses = train(model, lambda: model(pixel_values=pixels, labels=labels).loss, lr=1e-4)
    assert losses[-1] < losses[0]
    return losses, model.state_dict()
