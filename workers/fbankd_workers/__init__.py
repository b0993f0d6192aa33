"""The memory plan, the allocator guard and the pool of worker processes. Internal: import from `fbankd`."""
