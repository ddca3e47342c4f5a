"""Three steps of a 7B Llama under Trainer, for bench/fit.py. With a folder, it loads the weights from there."""

import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

started = time.monotonic()
if len(sys.argv) > 1:
    model = LlamaForCausalLM.from_pretrained(sys.argv[1])
else:
    model = LlamaForCausalLM(LlamaConfig()).to(torch.bfloat16)
samples = [{"input_ids": torch.arange(512), "labels": torch.arange(512)}] * 8
options = TrainingArguments("out", max_steps=3, per_device_train_batch_size=1, save_strategy="no", disable_tqdm=True)
Trainer(model, options, train_dataset=samples).train()
with open("/proc/self/status") as status:
    print("measured", time.monotonic() - started, status.read().split("VmHWM:")[1].split()[0])
