"""`apply_chat_template` with assistant masks, through `datasets.map` on all cores."""

import os
import sys

import datasets
from transformers import AutoTokenizer

if __name__ == "__main__":
    folder, source, output = sys.argv[1:]
    tokenizer = AutoTokenizer.from_pretrained(folder)

    def encode(batch):
        encoded = tokenizer.apply_chat_template(batch["messages"], return_dict=True, return_assistant_tokens_mask=True)
        return {"input_ids": encoded["input_ids"], "assistant_masks": encoded["assistant_masks"]}

    chats = datasets.Dataset.from_json(source, cache_dir=output)
    chats.map(encode, batched=True, num_proc=len(os.sched_getaffinity(0)), remove_columns=chats.column_names)
