"""Text generation, with its cache of keys and values."""

import transformers
from known_moment import peak_here

name = "distilbert/distilgpt2"
tokenizer = transformers.AutoTokenizer.from_pretrained(name)
model = transformers.AutoModelForCausalLM.from_pretrained(name)
for turn in range(12):
    prompt = tokenizer(f"On day {turn} the weather was", return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=8, num_beams=1 + turn % 2, pad_token_id=tokenizer.eos_token_id)
    print(repr(tokenizer.decode(tokens[0])))
peak_here(model)
