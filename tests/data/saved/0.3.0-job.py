import torch

kept = []
for _ in range(3000):
    kept.append(torch.ones(1024))
spike = torch.ones(8 << 20)
