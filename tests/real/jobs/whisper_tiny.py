"""Speech to text, on tones."""

import numpy as np
import transformers
from known_moment import peak_here

name = "openai/whisper-tiny"
processor = transformers.AutoProcessor.from_pretrained(name)
model = transformers.WhisperForConditionalGeneration.from_pretrained(name)
for pitch in 220, 440, 880, 1760:
    sound = np.sin(2 * np.pi * pitch * np.arange(32_000) / 16_000).astype(np.float32)
    features = processor(sound, sampling_rate=16_000, return_tensors="pt").input_features
    print(model.generate(features, max_new_tokens=6, language="en").tolist())
peak_here(model)
