"""Survival: a Cox model, whose target is a time and whether the event was seen by then."""

import torch
from torch import nn

import secagg


class Cox(secagg.Task):
    metric_shapes = {"concordant": (), "pairs": ()}

    def model(self):
        return nn.Sequential(nn.Linear(20, 64), nn.ReLU(), nn.Linear(64, 1, bias=False))

    def data(self, site, path):
        """Made-up patients. A real site would read its own from `path`."""
        random = torch.Generator().manual_seed(site)
        features = torch.randn(400, 20, generator=random)
        hazard = (features[:, 0] + features[:, 1].abs() - features[:, 2] / 2).exp()
        death, leaving = torch.empty(2, 400).exponential_(generator=random)
        time, event = torch.minimum(death / hazard, leaving), death / hazard < leaving
        rows = [(x, (t, e)) for x, t, e in zip(features, time, event, strict=True)]
        return rows[80:], rows[:80]

    def loss(self, outputs, targets, class_weights):
        """The negative partial log-likelihood. Those at risk are the batch's own patients."""
        risk, (time, event) = outputs[:, 0], targets
        at_risk = torch.where(time >= time[:, None], risk, -torch.inf).logsumexp(1)
        return ((at_risk - risk) * event).mean()

    def metric_sums(self, outputs, targets):
        """Harrell's C compares pairs, and so only patients of one batch at one site."""
        risk, (time, event) = outputs[:, 0], targets
        pairs = event[:, None] & (time[:, None] < time)
        return {"concordant": (pairs & (risk[:, None] > risk)).sum(), "pairs": pairs.sum()}

    def finish_metrics(self, sums):
        return {"concordance": sums["concordant"] / sums["pairs"]}
