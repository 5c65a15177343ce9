"""Read each file of a folder and hash it."""

import sys
from pathlib import Path

import xxhash

buffer = memoryview(bytearray(1 << 20))
for path in Path(sys.argv[1]).iterdir():
    digest = xxhash.xxh3_64()
    with open(path, "rb", buffering=0) as file:
        while count := file.readinto(buffer):
            digest.update(buffer[:count])
    print(digest.hexdigest())
