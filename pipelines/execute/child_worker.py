"""The allocator's settings in a worker process."""

# glibc then reuses freed buffers. Fresh ones cost a page fault for each 4 kB, a fifth of the CPU time.
ALLOCATOR = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(64 << 20)}
