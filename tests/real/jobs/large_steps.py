"""Steps that are large enough for a trade-off. With `changed` after its name, each has taken the first that it gets."""

import json
import sys
import tempfile

import timm
import torch
import transformers
from torch.distributed._tools.mem_tracker import MemTracker

CHANGED = sys.argv[2:] == ["changed"]


def gpt2(**options):
    config = transformers.GPT2Config(n_embd=256, n_layer=6, n_head=8, vocab_size=2000, attn_pdrop=0, use_cache=False)
    config.update(options)
    return transformers.GPT2LMHeadModel(config)


def trainer_of(model, length, options, **more):
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(2000, (48, length))]
    options = transformers.TrainingArguments(
        FOLDER.name, max_steps=2, use_cpu=True, disable_tqdm=True, report_to=[], save_strategy="no", **options
    )
    return transformers.Trainer(model, options, train_dataset=rows, eval_dataset=rows, **more)


def trainer_steps():
    model = gpt2()
    trainer_of(model, 256, {"gradient_checkpointing": CHANGED}).train()


def trainer_evaluation():
    reduce = (lambda logits, labels: logits.argmax(-1)) if CHANGED else None
    model = gpt2(n_layer=1, vocab_size=20000)
    options = {"per_device_eval_batch_size": 2}
    trainer_of(model, 64, options, compute_metrics=lambda result: {}, preprocess_logits_for_metrics=reduce).evaluate()


def eager_attention():
    model = gpt2(n_layer=2, n_embd=128)
    model.set_attn_implementation("sdpa" if CHANGED else "eager")
    tokens = torch.randint(2000, (2, 1024))
    model(tokens, labels=tokens).loss.backward()


def timm_steps():
    model = timm.create_model("vit_tiny_patch16_224")
    model.set_grad_checkpointing(CHANGED)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    for _ in range(2):
        model(torch.randn(16, 3, 224, 224)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def without_a_switch():
    model = timm.create_model("convit_tiny")
    model(torch.randn(8, 3, 224, 224)).sum().backward()


def in_evaluation_mode():
    model = gpt2().eval()
    model(torch.randint(2000, (8, 256))).logits.sum().backward()


class Wide(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.up = torch.nn.Linear(64, 8192)
        self.down = torch.nn.Linear(8192, 1)

    def forward(self, x):
        hidden = self.up(x)
        return self.down(hidden.relu_()).sum()


def compiled():
    model = torch.compile(Wide())
    with torch.no_grad():
        model(torch.ones(8192, 64))


def tracked(model, inputs):
    """The peak comes when the forward pass is over. With `changed`, MemTracker says what each module has by then."""
    if not CHANGED:
        output = model(inputs)
        return output, torch.ones(1 << 28, dtype=torch.uint8)
    with MemTracker() as tracker:
        output = model(inputs)
    figures = {}
    for name, module in model.named_modules():
        if stats := tracker.memory_tracking.get(module):
            own = {
                state.value: one[-1].get(torch.device("cpu"), {}).get("Activation", 0)
                for state, one in stats.snapshots.items()
            }
            figures[name] = {"parameters": stats.parameter_mem, "made": own["Post-Forward"] - own["Pre-Forward"]}
    print(json.dumps(figures))
    return output


def tracked_timm():
    tracked(timm.create_model("resnet50"), torch.randn(8, 3, 224, 224))


def tracked_transformers():
    tracked(gpt2(n_embd=512), torch.randint(2000, (4, 256)))


FOLDER = tempfile.TemporaryDirectory()
globals()[sys.argv[1]]()
