# yaml-language-server: $schema=../../schemas/recipe.schema.json
#
#   tokenmill build examples/study/recipe.yaml
#
# The crawl has 1,500 pages of stories, 1,500 of spam that is spun from stories, and 2,500 near copies of four pages.
output: ../../out/study

datasets:
  words:       {train-tokenizer: [crawl.warc.gz], vocab-size: 640}
  held-out:    {pack: [held-out.jsonl], tokenizer: words}
  raw:         {pack: [crawl.warc.gz], tokenizer: words}
  with-spam:   {curate: raw, dedup: near}
  with-copies: {curate: raw, filter: [gopher]}
  clean:       {curate: with-copies, dedup: near}

trials:  # Trials that train alike share their runs, so `clean` is trained once for all.
  does-cleaning-help: &alike
    train: [raw, clean]
    judge-on: held-out
    seeds: 3
    model: tiny
    tokens: 250k
    seq-len: 128
    batch-size: 8
  does-spam-harm:  {<<: *alike, train: [with-spam, clean]}
  do-copies-harm:  {<<: *alike, train: [with-copies, clean]}
  against-itself:  {<<: *alike, train: [clean, clean]}  # The second gets other seeds, which shows their noise.
