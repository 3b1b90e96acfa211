"""Device-specific code: attention backends and masks, grouped matmuls, oneDNN and the allocators."""
