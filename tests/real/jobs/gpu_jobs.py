"""Jobs as people write them for a GPU, for `fit`. The first argument names one."""

import os
import sys

import torch

NAME = "distilbert/distilgpt2"


def lora_trainer():
    import transformers
    from peft import LoraConfig, get_peft_model

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    tokenizer.pad_token = tokenizer.eos_token
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    lora = LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM")
    texts = [tokenizer("one, two" + ", and so on" * (20 + number % 3)) for number in range(64)]
    options = transformers.TrainingArguments(
        "out", max_steps=8, gradient_accumulation_steps=2, eval_strategy="steps", eval_steps=2, save_steps=2, bf16=True
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    transformers.Trainer(get_peft_model(model, lora), options, collator, texts[8:], texts[:8]).train()


def late_validation():
    """Its validation, after the first epoch, has batches of 24 GiB, and reads guessed classes."""
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.rows = torch.nn.Embedding(10, 4096)

        def training_step(self, batch):
            return self.rows(batch).sum()

        def validation_step(self, batch):
            self.rows(batch)[0].argmax(-1).cpu()

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    tokens = torch.zeros(100_000, 512, dtype=torch.int)
    loaders = (torch.utils.data.DataLoader(tokens, size) for size in (2, 3072))
    lightning.Trainer(max_epochs=1, num_sanity_val_steps=0).fit(Model(), *loaders)


def late_evaluation():
    """Its evaluation, after the training, gathers 19 GiB of logits on the card."""
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    samples = [{"input_ids": torch.arange(256), "labels": torch.arange(256)}] * 400
    options = transformers.TrainingArguments("out", max_steps=2000)
    trainer = transformers.Trainer(model, options, None, samples, samples, compute_metrics=lambda _: {})
    trainer.train()
    trainer.evaluate()


def generate():
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.bfloat16).cuda()
    prompt = tokenizer("The weather was", return_tensors="pt").to("cuda")
    for options in ({}, {"num_beams": 2}, {"do_sample": True, "top_p": 0.9}):
        tokens = model.generate(**prompt, max_new_tokens=12, pad_token_id=tokenizer.eos_token_id, **options)
        assert tokens.shape == (1, 15) and tokenizer.decode(tokens[0]).startswith("The weather was")


def timm_amp():
    import timm

    model = timm.create_model("resnet50").cuda().to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    scaler = torch.amp.GradScaler()
    while True:
        images, labels = torch.randn(32, 3, 224, 224, device="cuda"), torch.randint(1000, (32,), device="cuda")
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()


def lightning_timm():
    import lightning
    import timm
    import torchmetrics

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = timm.create_model("resnet10t", num_classes=10)
            self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=10)

        def training_step(self, batch):
            scores = self.net(batch[0])
            self.log("accuracy", self.accuracy(scores, batch[1]))
            return torch.nn.functional.cross_entropy(scores, batch[1])

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    images = torch.utils.data.TensorDataset(torch.randn(256, 3, 64, 64), torch.randint(10, (256,)))
    loader = torch.utils.data.DataLoader(images, batch_size=16, num_workers=2, pin_memory=True)
    lightning.Trainer(max_epochs=100, precision="16-mixed").fit(Classifier(), loader)


def train(model, forward):
    optimizer = torch.optim.AdamW(model.parameters())
    while True:
        forward(torch.randn(8, 128, 1024, device="cuda")).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def encoder():
    return torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(1024, 8, 4096, batch_first=True) for _ in range(4)))


def compiled():
    model = torch.nn.Sequential(torch.nn.Linear(1024, 4096), torch.nn.GELU(), torch.nn.Linear(4096, 10)).cuda()
    train(model, torch.compile(lambda batch: model(batch + torch.ones(1024, device="cuda"))))


def fsdp2():
    from torch.distributed.fsdp import fully_shard

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    torch.distributed.init_process_group("nccl")
    model = encoder()
    for module in [*model, model]:
        fully_shard(module)
    train(model, model)


def mixtral():
    import transformers

    config = transformers.MixtralConfig(num_hidden_layers=2, hidden_size=1024, intermediate_size=2048)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    tokens = torch.randint(1000, (4, 512), device="cuda")
    model(tokens, labels=tokens).loss.backward()


globals()[sys.argv[1]]()
