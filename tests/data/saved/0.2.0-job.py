import ctypes

import torch

weight = torch.ones(9, 2, requires_grad=True)
torch.nn.functional.embedding(torch.tensor([8, 0, 3]), weight).t().exp().sum().backward()
values = torch.arange(9.0)[4::2].sin()
ctypes.string_at(values.data_ptr(), 13)
