"""Models whose attention sees only the keys that an indexer chooses. Their own code computes every part.

- `indexer.py`: DeepSeek's kind of indexer, with `scores.py` for what it scores and `keys.py` for its keys.
- `blocks.py`: MiniMax's, which chooses blocks.
- `compressed.py`: DeepSeek-V4's attention, to a window and to pooled keys.
- `ngrams.py`: Qwen4's embedding of the last few tokens.
"""
