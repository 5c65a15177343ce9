"""The stages of `tokenmill mix`, in order.

Bundle sorts each shard's documents into random bundles of about equal tokens. Send writes each shard's chosen bundles
to a file, with a part for each partition of the mixture. Write shuffles a partition's documents into its shards.
"""
