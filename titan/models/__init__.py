"""The models, written as for one device. `titan.parallel` applies parallelism from outside."""
