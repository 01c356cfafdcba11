"""Real text for the fine-tuning examples: the language reference that ships with Python."""

from pydoc_data.topics import topics

import torch


def packed_rows(tokenizer, seq_len: int) -> list[dict[str, torch.Tensor]]:
    """Documents laid end to end and cut into rows. Positions restart at each, which marks the packing."""
    documents = [
        [*ids, tokenizer.eos_token_id] for ids in tokenizer(list(topics.values()), verbose=False).input_ids
    ]
    tokens = torch.tensor([token for document in documents for token in document])
    starts = torch.cat([torch.arange(len(document)) == 0 for document in documents])
    rows = []
    for ids, is_start in zip(tokens.split(seq_len)[:-1], starts.split(seq_len)[:-1], strict=True):
        index = torch.arange(seq_len)
        positions = index - (index * is_start).cummax(0).values
        rows.append(
            {"input_ids": ids, "position_ids": positions, "labels": ids.masked_fill(positions == 0, -100)}
        )
    return rows
