"""Programs made of other people's code, for run_false_alarms.py: `third_party.py NAME`."""

from __future__ import annotations

import sys
import warnings

import torch
from torchvision import models


def train_once(model: torch.nn.Module, size: int = 67) -> None:
    model(torch.rand(2, 3, size, size)).sum().backward()
    torch.optim.AdamW(model.parameters()).step()


def classification() -> None:
    names = "resnet18 mobilenet_v3_small efficientnet_b0 densenet121 shufflenet_v2_x0_5 convnext_tiny regnet_y_400mf"
    for name in [*names.split(), "squeezenet1_1", "swin_t"]:
        train_once(models.get_model(name))
    train_once(models.vit_b_32(), 224)
    with torch.autocast("cpu", torch.bfloat16):
        models.resnet18().to(memory_format=torch.channels_last)(torch.rand(2, 3, 67, 67))


def detection() -> None:
    target = {"boxes": torch.tensor([[3.0, 5, 60, 70]]), "labels": torch.tensor([1])}
    target["masks"] = torch.ones(1, 97, 131, dtype=torch.uint8)
    images = [torch.rand(3, 97, 131) for _ in range(2)]
    for name in "fasterrcnn_mobilenet_v3_large_320_fpn", "maskrcnn_resnet50_fpn", "retinanet_resnet50_fpn":
        model = models.get_model(name, weights_backbone=None, num_classes=3, min_size=97, max_size=131)
        torch.stack(list(model(images, [target, target]).values())).sum().backward()
        model.eval()(images)


def quantized() -> None:
    for engine in set(torch.backends.quantized.supported_engines) - {"none"}:
        torch.backends.quantized.engine = engine
        for model in models.quantization.resnet18().eval(), models.quantization.mobilenet_v2().eval():
            model.fuse_model()
            model.qconfig = torch.ao.quantization.get_default_qconfig(engine)
            torch.ao.quantization.prepare(model, inplace=True)(torch.rand(1, 3, 67, 67))
            torch.ao.quantization.convert(model)(torch.rand(1, 3, 67, 67))
        lstm = torch.nn.Sequential(torch.nn.Linear(7, 9), torch.nn.LSTM(9, 5))
        torch.ao.quantization.quantize_dynamic(lstm)(torch.rand(3, 2, 7))


def compiled() -> None:
    train_once(torch.compile(models.squeezenet1_1()))
    layer = torch.nn.TransformerEncoderLayer(24, 4, 40, batch_first=True)
    torch.compile(layer, dynamic=True)(torch.rand(3, 7, 24)).sum().backward()
    train_once(torch.jit.script(models.resnet18()))


def generation() -> None:
    from transformers import pipeline

    pipeline("text-generation", "distilbert/distilgpt2")("Memory is", max_new_tokens=30, num_beams=2, do_sample=False)


def opinfo() -> None:
    from torch.testing._internal.common_methods_invocations import op_db

    for info in op_db:
        dtypes = info.supported_dtypes("cpu") & {torch.float32, torch.bfloat16, torch.int64}
        for dtype in dtypes:
            backward = info.supports_autograd and dtype == torch.float32
            try:
                for sample in info.sample_inputs("cpu", dtype, requires_grad=backward):
                    output = info(sample.input, *sample.args, **sample.kwargs)
                    if isinstance(output, torch.Tensor) and output.requires_grad:
                        output.backward(torch.ones_like(output), retain_graph=True)
            except Exception as error:
                print(f"{info.name} {dtype}: {error}"[:200])


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    globals()[sys.argv[1]]()
