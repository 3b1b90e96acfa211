"""What is chosen by the device: attention backends, oneDNN and the allocators."""
