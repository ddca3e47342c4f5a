"""FSDP2 on gloo, under torchrun."""

import torch
import torch.distributed as dist
from known_moment import peak_here
from torch.distributed.fsdp import fully_shard

dist.init_process_group("gloo")
torch.manual_seed(0)
model = torch.nn.Sequential(*(torch.nn.TransformerEncoderLayer(128, 4, 512, 0, batch_first=True) for _ in range(3)))
mesh = dist.init_device_mesh("cpu", (dist.get_world_size(),))
for module in [*model, model]:
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
torch.manual_seed(dist.get_rank())
for step in range(40):
    inputs = torch.randn(4, 16, 128)
    loss = torch.nn.functional.mse_loss(model(inputs), inputs)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 13 == 0 and dist.get_rank() == 0:
        print(f"{loss.item():.3f}")
peak_here(model)
dist.barrier()
dist.destroy_process_group()
