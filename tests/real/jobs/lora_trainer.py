"""Hugging Face's Trainer, with LoRA and an evaluation."""

import tempfile

import torch
import transformers
from known_moment import peak_here
from peft import LoraConfig, get_peft_model

transformers.set_seed(0)
name = "distilbert/distilgpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
tokenizer.pad_token = tokenizer.eos_token
model = transformers.AutoModelForCausalLM.from_pretrained(name)
model = get_peft_model(model, LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True, task_type="CAUSAL_LM"))
texts = [tokenizer(f"{number} plus {number} is {2 * number}" + ", and so on" * (number % 3)) for number in range(64)]

with tempfile.TemporaryDirectory() as folder:
    options = transformers.TrainingArguments(
        folder,
        max_steps=16,
        per_device_train_batch_size=2,
        eval_strategy="steps",
        eval_steps=8,
        save_steps=8,
        report_to=[],
        disable_tqdm=True,
        use_cpu=True,
    )
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = transformers.Trainer(model, options, collator, texts[8:], texts[:8])
    trainer.remove_callback(transformers.PrinterCallback)
    print(f"{trainer.train().training_loss:.3f} {trainer.evaluate()['eval_loss']:.3f}")
print(sum(torch.numel(one) for one in model.parameters() if one.requires_grad))
peak_here(model)
