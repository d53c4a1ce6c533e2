"""What only CPU ranks need: collectives through shared memory, pipes between ranks, and the allocator's tuning."""
