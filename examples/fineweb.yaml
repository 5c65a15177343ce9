# FineWeb's recipe (Penedo et al. 2024), for one crawl:
#   tokenmill pack CRAWL --config examples/fineweb.yaml --output out/fineweb
# CRAWL is WARC files, their folder, or a list of them such as Common Crawl's warc.paths.gz.
tokenizer: openai-community/gpt2
extract: precise  # FineWeb uses trafilatura. `--extract fast` is about 4 times as fast.
languages: [en]
min_language_score: 0.65
filters: [gopher, repetition, c4, fineweb]
masks: [email, ip]
dedup: near
on_error: skip  # A page that the extractor cannot take is listed, and does not stop the job.
# FineWeb also uses two files that you download yourself:
#   --language-model lid.176.bin    fastText's model, in place of the built-in one
#   --block-domains FILE            a list of domains to leave out
