# tokenmill pack --config deploy/configs/pack-c4.yaml
inputs: [hf://datasets/allenai/c4/en/c4-train.*.json.gz]
val: [hf://datasets/allenai/c4/en/c4-validation.*.json.gz]
output: out/c4
tokenizer: openai-community/gpt2
on_error: skip
