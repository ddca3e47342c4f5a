import torch
from torch import nn

model = nn.Sequential(nn.Embedding(30_000, 256), nn.GELU(), nn.Linear(256, 30_000))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(3):
    tokens = torch.randint(30_000, (2048,))
    logits = model(tokens)
    loss = nn.functional.cross_entropy(logits, tokens)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
