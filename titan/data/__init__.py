"""The data pipeline. Data flows one way through these stages, and import-linter checks that imports do too:

1. `sources`: finds the files or the hub data set that the config names.
2. `records`: reads documents, conversations or rows of ids from them.
3. `encoding`: turns records into token ids, with `tokenizers`. For SFT, `sft` adds chat templates and loss masks.
4. `store`: writes the ids to a prepared folder or the token cache, and opens them again.
5. `sampler`: shuffles, packs and mixes them into numbered rows.

`open_split.py` connects the stages for one split, and returns a `Corpus`. `loader.py` turns that into each rank's
batches.
"""
