"""The microbenchmarks: optimizer steps and TorchRec embeddings."""
