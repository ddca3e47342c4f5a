"""The programs that gpu-check gives to `run`. The arguments are the name of one, and memprobe's build folder."""

import ctypes
import os
import subprocess
import sys
import time

import torch

SCENE, BUILD = sys.argv[1:]


def launch_selftest_kernel(planted: bool) -> None:
    library = ctypes.CDLL(f"{BUILD}/libexec/memprobe/libmemprobe-planted-kernels.so")
    source, target = torch.ones(5).cuda(), torch.empty(5, device="cuda")
    addresses = [ctypes.c_void_p(tensor.data_ptr()) for tensor in (source, target)]
    assert library.memprobe_launch_planted(b"write_past_end", *addresses, 5, planted) == 0
    torch.cuda.synchronize()


def clean_kernel() -> None:
    launch_selftest_kernel(False)


def planted_kernel() -> None:
    launch_selftest_kernel(True)


def planted_in_child() -> None:
    subprocess.run([sys.executable, __file__, "planted_kernel", BUILD], check=True)


def shrunk_storage() -> None:
    """One of PyTorch's own kernels reads an element that the storage no longer has."""
    values = torch.ones(5, device="cuda")
    values.untyped_storage().resize_(16)
    values.neg()
    torch.cuda.synchronize()


def bad_index() -> None:
    torch.ones(4).cuda().index_select(0, torch.tensor([9]).cuda()).cpu()


def training() -> None:
    """It uses cuDNN, cuBLAS, pinned memory and a forked worker."""
    layers = torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten(), torch.nn.Linear(144, 2)
    model = torch.nn.Sequential(*layers).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in torch.utils.data.DataLoader(torch.randn(12, 3, 8, 8), batch_size=4, num_workers=1, pin_memory=True):
        optimizer.zero_grad()
        model(batch.cuda(non_blocking=True)).square().mean().backward()
        optimizer.step()
    torch.cuda.synchronize()


def make_batches(kept_at_most: int) -> None:
    kept = []
    for _ in range(5000):
        kept.append(torch.empty(4096, device="cuda"))
        del kept[:-kept_at_most]


def steady() -> None:
    make_batches(10)


def hoarding() -> None:
    make_batches(sys.maxsize)


def with_peak() -> None:
    weight = torch.nn.Parameter(torch.empty(2**22, device="cuda"))
    batch = torch.empty(3 * 2**20, pin_memory=True).cuda()
    spike = torch.empty(2**26, device="cuda")
    del spike, batch, weight


def out_of_memory() -> None:
    torch.cuda.set_per_process_memory_fraction(2**29 / torch.cuda.get_device_properties(0).total_memory)
    held = [torch.empty(2**26, device="cuda")]
    held.append(torch.empty(2**27, device="cuda"))


def matmul() -> None:
    square = torch.ones(4096, 4096, dtype=torch.bfloat16, device="cuda")
    (square @ square).sum().item()


def attention() -> None:
    heads = torch.ones(2, 8, 1024, 64, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    torch.nn.functional.scaled_dot_product_attention(heads, heads, heads, is_causal=True).sum().backward()
    torch.cuda.synchronize()


def triton_kernel() -> None:
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    torch.compile(lambda values: values.sin() + 1)(torch.ones(1000, device="cuda")).sum().item()


def train_and_measure(model: torch.nn.Module, *shape: int) -> None:
    """The context is all that the card has in use beyond PyTorch's reserve, so nothing else may run on it."""
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    for _ in range(3):
        optimizer.zero_grad()
        model(torch.ones(shape, device="cuda")).square().mean().backward()
        optimizer.step()
    free, total = torch.cuda.mem_get_info()
    print("card", torch.cuda.get_device_name(), "has", total, "context", total - free - torch.cuda.memory_reserved())


def perceptron() -> None:
    train_and_measure(torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(8))), 4096, 2048)


def encoder() -> None:
    layers = (torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True) for _ in range(6))
    train_and_measure(torch.nn.Sequential(*layers), 16, 512, 768)


def resnet() -> None:
    import torchvision

    train_and_measure(torchvision.models.resnet50(), 64, 3, 224, 224)


try:
    globals()[SCENE]()
finally:
    print("max_memory_allocated", torch.cuda.max_memory_allocated())
    # PyTorch aborts if Python shuts down while autograd's thread still waits for the GIL to free a tensor.
    time.sleep(0.2)
