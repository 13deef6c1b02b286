"""FedAvg and FedBN as their papers give them, with nothing of secagg, to compare its runs with."""

import numpy as np
import torch
from torch.utils.data import DataLoader


def fedavg(build, datasets, loss_of, optimizer_of, rates, batch_size, epochs=1, clip=0, local=()):
    """Return each site's state after a round for each rate. Names in `local` are not averaged."""
    torch.manual_seed(0)
    model = build()
    tensors = {n: p for n, p in model.named_parameters() if p.requires_grad}
    tensors |= dict(model.named_buffers())
    states = [{name: each.detach().clone() for name, each in tensors.items()} for _ in datasets]
    shares = [len(each) / sum(map(len, datasets)) for each in datasets]
    for number, rate in enumerate(rates, 1):
        for site, dataset in enumerate(datasets):
            model.load_state_dict(states[site], strict=False)
            model.train()
            optimizer = optimizer_of([p for p in model.parameters() if p.requires_grad], rate)
            for inputs, targets in _batches(dataset, [0, site, number], batch_size, epochs):
                optimizer.zero_grad()
                loss_of(model, inputs, targets).backward()
                if clip:
                    torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
                optimizer.step()
            states[site] = {name: each.detach().clone() for name, each in tensors.items()}
        for name in tensors.keys() - set(local):
            mean = sum(w * each[name].double() for w, each in zip(shares, states, strict=True))
            for state in states:
                state[name] = mean.to(tensors[name].dtype)
    return [{name: each.numpy() for name, each in state.items()} for state in states]


def _batches(dataset, seed, size, epochs):
    """The same shuffling and dropout as a site's, or the two could not be compared closely."""
    torch.manual_seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
    rng, count = np.random.default_rng(seed), len(dataset)
    orders = [np.array_split(rng.permutation(count), -(-count // size)) for _ in range(epochs)]
    rows = [batch.tolist() for order in orders for batch in order]
    return DataLoader(dataset, batch_sampler=rows, generator=torch.Generator())
