"""torch.compile, with its compiler and its pool of workers."""

import torch
from known_moment import peak_here

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 10))
optimizer = torch.optim.AdamW(model.parameters())
loss_of = torch.compile(lambda inputs, labels: torch.nn.functional.cross_entropy(model(inputs), labels))
inputs, labels = torch.randn(128, 256), torch.randint(10, (128,))
for step in range(300):
    optimizer.zero_grad()
    loss = loss_of(inputs, labels)
    loss.backward()
    optimizer.step()
    if step in (0, 5, 299):
        print(f"{loss.item():.2f}")
peak_here(model)
