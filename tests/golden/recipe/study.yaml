output: out
datasets:
  raw: {pack: pairs.jsonl, kind: pairs, tokenizer: words.json, on-error: skip, max-rejected: 0.9}
  again: {mix: raw, tokens: 100}
