"""`transformers`' Llama in a plain loop, on tokens that are on the device already."""

import json
import statistics
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM

shape, device = json.loads(sys.argv[1]), sys.argv[2]
seq_len, rows, steps = map(int, sys.argv[3:])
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
model = LlamaForCausalLM(config).to(device)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)
times = []
for tokens in torch.randint(config.vocab_size, (steps, rows, seq_len), device=device):
    started = time.perf_counter()
    with torch.autocast(device, torch.bfloat16, enabled=device == "cuda"):
        loss = model(tokens, labels=tokens).loss
    loss.backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    loss.item()
    times.append(time.perf_counter() - started)
print(json.dumps({"rate": rows * seq_len / statistics.median(times[steps // 3 :])}))
