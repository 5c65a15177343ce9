"""litdata's `TokensLoader`: write the same tokens as its chunks, or read shuffled batches of 32 x 2048 from them."""

import gc
import json
import sys
import time

import numpy as np
import torch
from litdata import StreamingDataset, TokensLoader
from litdata.streaming import Cache

ROWS, SEQ_LEN = 32, 2048

if sys.argv[1] == "write":
    tokens = np.fromfile(sys.argv[2], np.uint16)
    cache = Cache(sys.argv[3], chunk_size=(SEQ_LEN + 1) * 8012, item_loader=TokensLoader())
    for number, part in enumerate(np.array_split(tokens, max(len(tokens) // 100_000, 1))):
        cache[number] = part
    cache.done()
    cache.merge()
else:
    data, figures = StreamingDataset(sys.argv[2], item_loader=TokensLoader(SEQ_LEN + 1), shuffle=True), {}
    for name in ("first", "second"):
        gc.collect()
        started, count, rows = time.perf_counter(), 0, []
        for row in data:
            rows.append(row)
            if len(rows) == ROWS:
                batch, rows = torch.from_numpy(np.stack(rows).astype(np.int64)), []
                inputs, targets = batch[:, :-1], batch[:, 1:]
                count += inputs.numel()
        figures[name] = count / (time.perf_counter() - started) / 1e6
    print(json.dumps(figures))
