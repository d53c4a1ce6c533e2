"""Communication through shared memory and named pipes, and the tuning of the memory allocator for CPU ranks."""
