"""The shard, a checksummed file of tokens: its header, its reader and its writer."""
