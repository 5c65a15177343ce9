"""`transformers`' Llama in a plain loop, on rows that are on the device already."""

import json
import sys
import time

import numpy as np
import torch
from transformers import LlamaConfig, LlamaForCausalLM

shape, device, pass_rows = json.loads(sys.argv[1]), sys.argv[2], int(sys.argv[3])
steps = torch.from_numpy(np.load(sys.argv[4])).to(device)  # Each has its inputs, and their positions.
config = LlamaConfig(
    vocab_size=shape["vocab_size"],
    hidden_size=shape["hidden"],
    num_hidden_layers=shape["layers"],
    num_attention_heads=shape["heads"],
    num_key_value_heads=shape["kv_heads"],
    intermediate_size=shape["feed_forward"],
    tie_word_embeddings=shape["tied"],
    use_cache=False,
)
with torch.device(device):
    model = LlamaForCausalLM(config)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
ends = []
for inputs, positions in steps:
    for tokens, places in zip(inputs.split(pass_rows), positions.split(pass_rows), strict=True):
        with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
            loss = model(tokens, position_ids=places, labels=tokens).loss
        loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    ends.append(time.perf_counter())
print(json.dumps({"rate": inputs.numel() / np.median(np.diff(ends[len(ends) // 3 :]))}))
