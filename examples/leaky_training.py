"""A training loop with two leaks, for docs/memory.md. It knows nothing of minivllm."""

import numpy as np
import torch
from torch import nn

model = nn.Sequential(nn.Linear(256, 512), nn.ReLU(), nn.Linear(512, 10))
optimizer = torch.optim.Adam(model.parameters())
history = []
batches = {}


def load_batch(index):
    if index not in batches:  # No index comes twice, so this cache only grows.
        batches[index] = np.random.rand(64, 256).astype(np.float32)
    return torch.tensor(batches[index]), torch.randint(10, (64,))


def compute_loss(inputs, labels):
    return nn.functional.cross_entropy(model(inputs), labels)


for step in range(300):
    inputs, labels = load_batch(step)
    optimizer.zero_grad()
    compute_loss(inputs, labels).backward()
    optimizer.step()
    loss = compute_loss(inputs, labels)
    history.append(loss)  # It should be loss.item(): the tensor keeps its whole graph.

print(f"The last loss was {history[-1]:.3f}.")
