"""Stage 5, sampler: shuffles, packs and mixes stored or streamed tokens into numbered training rows."""
