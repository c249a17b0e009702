"""A character-level GPT that learns from Python's language reference, in a loop of its own.

It needs `pip install torch`. Stampflow trains the module, and PyTorch then samples from it.
"""

from pydoc_data.topics import topics

import numpy as np
import torch
from torch import nn

import stampflow as sf

CONTEXT, STEPS = 64, 600


class GPT(nn.Module):
    def __init__(self, n_symbols, width=128, n_layers=2, context=CONTEXT):
        super().__init__()
        self.symbols, self.positions = nn.Embedding(n_symbols, width), nn.Embedding(context, width)
        options = {"dropout": 0.0, "activation": "gelu", "batch_first": True, "norm_first": True}
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 4 * width, **options) for _ in range(n_layers)
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, n_symbols)

    def forward(self, tokens):
        x = self.symbols(tokens) + self.positions(torch.arange(tokens.shape[1]))
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for layer in self.layers:
            x = layer(x, mask, is_causal=True)
        return self.head(self.norm(x))


if __name__ == "__main__":
    text = np.frombuffer(" ".join("".join(topics.values()).split()).encode("ascii", "ignore"), "u1")
    module, rng = GPT(128), np.random.default_rng(0)
    optimizer = sf.nets.AdamW(sf.nets.Cosine(6e-3, warmup_steps=30))
    net = sf.Network.from_torch(module, ["tokens"], optimizer=optimizer, clip_norm=1.0)
    with sf.Trainer(net, label="next", steps=STEPS) as trainer:
        while trainer.steps < STEPS:
            windows = text[rng.integers(len(text) - CONTEXT, size=(16, 1)) + np.arange(CONTEXT + 1)]
            loss = trainer.step({"tokens": windows[:, :-1], "next": windows[:, 1:]})
            if trainer.steps % 100 == 0:
                print(f"step {trainer.steps}: loss {loss:.3f}")
        trainer.model().to_torch(module).eval()

    tokens = list(b"The ")
    for _ in range(300):
        logits = module(torch.tensor([tokens[-CONTEXT:]]))[0, -1]
        tokens.append(int(torch.multinomial((logits / 0.6).softmax(0), 1)))
    print(bytes(tokens).decode())
