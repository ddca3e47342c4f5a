"""A program that is installed, so that none of its files is outside site-packages."""

import torch
from known_moment import peak_here


def main():
    torch.manual_seed(0)
    model = torch.nn.GRU(64, 256, batch_first=True)
    optimizer = torch.optim.Adam(model.parameters())
    for step in range(150):
        optimizer.zero_grad()
        loss = model(torch.randn(16, 8, 64))[0].square().mean()
        loss.backward()
        optimizer.step()
        if step % 50 == 0:
            print(f"{loss.item():.4f}")
    peak_here(model)
