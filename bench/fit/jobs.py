"""The jobs of published.csv and h100.csv. A row's `run` is the name of a function here, and its arguments. On a real
card, the last line that a job prints is its row's `measured_mib`.

What is alive at once decides a figure, so each job keeps its source's variables and the order of its statements."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS, LENGTH, DROPOUT = 768, 12, 1024, 0.1


def optimizer_named(name: str, model: nn.Module) -> Any:
    return getattr(torch.optim, name)(model.parameters(), lr=1e-3)


def on_card(*shape: int, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """A batch that comes from the host."""
    return (torch.empty(shape) if dtype.is_floating_point else torch.zeros(shape, dtype=dtype)).cuda()


def classifier(name: str, batch: int, side: int, method: str, classes: int, clears_after_copy: int) -> None:
    import torchvision

    options = {"aux_logits": False, "init_weights": False} if name == "inception_v3" else {}
    model = torchvision.models.get_model(name, num_classes=classes, **options).cuda()
    optimizer = optimizer_named(method, model)
    for _ in range(4):
        if not clears_after_copy:
            optimizer.zero_grad()
        pair: list[torch.Tensor] = []
        pair += on_card(batch, 3, side, side), on_card(batch, dtype=torch.long)
        optimizer.zero_grad()
        scores = model(pair[0])
        loss = functional.cross_entropy(scores, pair[1])
        loss.backward()
        optimizer.step()


def language_model(name: str, batch: int, method: str) -> None:
    import transformers as hub

    layers = [[["global", "local"], 6]]
    model = {
        "neo": lambda: hub.GPTNeoForCausalLM(
            hub.GPTNeoConfig(hidden_size=WIDTH, num_layers=12, num_heads=HEADS, attention_types=layers)
        ),
        "t5": lambda: hub.T5ForConditionalGeneration(hub.T5Config(decoder_start_token_id=0)),
        "distilgpt2": lambda: hub.AutoModelForCausalLM.from_config(hub.GPT2Config(n_layer=6)),
    }[name]()
    optimizer = optimizer_named(method, model.train())
    model.cuda()
    tokens = torch.randint(5, 30_000, (batch, 128))
    is_text = torch.ones_like(tokens)
    is_text[1::2, 60:] = 0
    columns = {"input_ids": tokens, "attention_mask": is_text, "labels": torch.where(is_text == 1, tokens, -100)}
    for _ in range(4):
        optimizer.zero_grad()
        given = {key: column.cuda() for key, column in columns.items()}
        answer = model(**given)
        answer.loss.backward()
        optimizer.step()


def timm_steps(name: str, batch: int, side: int) -> None:
    import timm

    timm.layers.set_fused_attn(False)
    torch.backends.cudnn.benchmark = True
    model = timm.create_model(name).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9, nesterov=True, foreach=False)
    pictures = torch.randn(batch, 3, side, side, device="cuda")
    for _ in range(3):
        optimizer.zero_grad(set_to_none=False)
        with torch.autocast("cuda"):
            scores = model(pictures)
            functional.cross_entropy(scores, scores.new_zeros(batch, dtype=torch.long)).backward()
        optimizer.step()
        del scores


def mixed_precision(name: str, batch: int, *options: str) -> None:
    import timm

    torch.backends.cudnn.benchmark = "benchmark" in options
    layout = torch.channels_last if "channels_last" in options else torch.contiguous_format
    model = timm.create_model(name).cuda().to(memory_format=layout)
    optimizer = optimizer_named("AdamW", model)
    for _ in range(4):
        with torch.autocast("cuda", dtype=torch.bfloat16):
            scores = model(torch.randn(batch, 3, 224, 224, device="cuda").to(memory_format=layout))
        scores.float().square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def llama(batch: int, *options: str) -> None:
    import transformers as hub

    config = hub.LlamaConfig(hidden_size=1024, intermediate_size=2816, num_hidden_layers=8, num_attention_heads=16)
    with torch.device("cuda"):
        model = hub.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    if "checkpointed" in options:
        model.gradient_checkpointing_enable()
    optimizer = optimizer_named("AdamW", model)
    for _ in range(4):
        tokens = torch.randint(1000, (batch, LENGTH), device="cuda")
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def vit(batch: int, precision: str, batches_per_step: int = 1) -> None:
    import torchvision

    dtype = {"bf16": torch.bfloat16, "fp32": torch.float32}[precision]
    model = torchvision.models.vit_l_16(num_classes=10).to(dtype).cuda()
    optimizer = optimizer_named("Adam", model)
    for number in range(12):
        pictures = on_card(batch, 3, 224, 224)
        classes = on_card(batch, dtype=torch.long)
        scores = model(pictures.to(dtype)).float()
        loss = functional.cross_entropy(scores, classes)
        if batches_per_step == 1:
            optimizer.zero_grad()
        loss.backward()
        if number % batches_per_step == 0:
            optimizer.step()
        if number % batches_per_step == 0 and batches_per_step > 1:
            optimizer.zero_grad()


def normalised(norm: nn.LayerNorm, states: torch.Tensor, level: int) -> torch.Tensor:
    if level >= 6:
        return norm(states)
    centre, spread = states.mean(-1, keepdim=True), states.var(-1, keepdim=True, correction=0)
    unit = (states - centre) / (spread + norm.eps).sqrt()
    return norm.weight * unit + norm.bias


class Layer(nn.Module):  # type: ignore[misc]
    def __init__(self, level: int) -> None:
        super().__init__()
        self.level = level
        widths = [3 * WIDTH] if level >= 7 else [WIDTH] * 3
        self.projections = nn.ModuleList(nn.Linear(WIDTH, width, bias=False) for width in widths)
        self.merge, self.up, self.down = (
            nn.Linear(WIDTH, WIDTH),
            nn.Linear(WIDTH, 4 * WIDTH),
            nn.Linear(4 * WIDTH, WIDTH),
        )
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(2))
        self.register_buffer("future", torch.ones(LENGTH, LENGTH).triu(1) if level == 0 else None)

    def attend(self, states: torch.Tensor) -> torch.Tensor:
        if self.level >= 7:
            parts = self.projections[0](states).unflatten(-1, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
            mixed = functional.scaled_dot_product_attention(*parts, dropout_p=DROPOUT * self.training, is_causal=True)
            return self.merge(mixed.transpose(1, 2).flatten(2))
        keys, queries, values = (one(states).unflatten(-1, (HEADS, -1)).transpose(1, 2) for one in self.projections)
        matches = queries @ keys.mT
        future = self.future.bool() if self.level == 0 else states.new_ones(LENGTH, LENGTH, dtype=torch.bool).triu(1)
        matches.masked_fill_(future, -torch.inf)
        weights = functional.dropout((matches / 8).softmax(-1), DROPOUT, self.training)
        return self.merge((weights @ values).transpose(1, 2).flatten(2))

    def feed_forward(self, states: torch.Tensor) -> torch.Tensor:
        wide = self.up(states)
        if self.level >= 6:
            return self.down(functional.gelu(wide, approximate="tanh"))
        return self.down(0.5 * wide * (1 + (0.79788 * (wide + 0.044715 * wide**3)).tanh()))

    def forward(self, states: torch.Tensor) -> torch.Tensor:
        for norm, part in zip(self.norms, (self.attend, self.feed_forward)):
            states = functional.dropout(part(normalised(norm, states, self.level)), DROPOUT, self.training) + states
        return states


class Decoder(nn.Module):  # type: ignore[misc]
    def __init__(self, level: int) -> None:
        super().__init__()
        vocabulary = 50_304 if level >= 9 else 50_257
        self.level = level
        self.tokens, self.positions = nn.Embedding(vocabulary, WIDTH), nn.Embedding(LENGTH, WIDTH)
        self.layers = nn.Sequential(*(Layer(level) for _ in range(12)))
        self.norm, self.scores = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, vocabulary, bias=False)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        meanings, places = self.tokens(tokens), self.positions(torch.arange(LENGTH, device=tokens.device))
        states = self.layers(functional.dropout(meanings + places, DROPOUT, self.training))
        states = normalised(self.norm, states, self.level)
        return self.scores(states)


def gpt(level: int) -> None:
    """The source makes one change after another, and numbers them. From 3 on AdamW is fused, from 5 the model is in
    bfloat16, and from 6 it has torch's own layers. 7 adds flash attention, 8 compiles, 9 pads, and 10 has 32 rows."""
    model = torch.compile(Decoder(level)) if level >= 8 else Decoder(level)
    model.cuda().to(torch.bfloat16 if level >= 5 else torch.float32)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True if level >= 3 else None)

    def loss_of_a_batch() -> torch.Tensor:
        tokens, following = (on_card(32 if level >= 10 else 8, LENGTH, dtype=torch.long) for _ in range(2))
        scores = model(tokens)
        return functional.cross_entropy(scores.flatten(0, 1), following.flatten())

    for number in range(8):
        optimizer.zero_grad()
        loss = loss_of_a_batch()
        loss.backward()
        optimizer.step()
        model.train(number % 4 != 0)
        with torch.no_grad():
            for _ in range(0 if model.training else 2):
                loss_of_a_batch().item()
        model.train()


globals()[sys.argv[1]](*(int(word) if word.isdigit() else word for word in sys.argv[2:]))
print(torch.cuda.max_memory_reserved() >> 20)
