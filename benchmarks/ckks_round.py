"""A whole round under CKKS, beside plain TenSEAL at its usual parameters, in one run.

    .venv/bin/python benchmarks/ckks_round.py [--parameters N] [--sites N] [--repeats N]

Both sides encrypt and serialise every site's update, load and add them, and decrypt the sum. Ours
also signs, verifies, checksums and makes a fresh key. TenSEAL's key is made once, and not timed.
Rounds under masks are shown for scale. Times are CPU seconds of all parties together, in one
process, which verifies each signature once.
"""

import argparse
import time
from functools import partial

import numpy as np
import tenseal

import secagg

DEGREE = 8192


def tenseal_round(context, updates):
    totals, sent = None, 0
    for update in updates:
        pieces = np.split(update, range(DEGREE // 2, len(update), DEGREE // 2))
        upload = [tenseal.ckks_vector(context, piece.tolist()).serialize() for piece in pieces]
        sent = sum(map(len, upload))
        vectors = [tenseal.ckks_vector_from(context, data) for data in upload]
        totals = (
            [total.add_(v) for total, v in zip(totals, vectors, strict=True)] if totals else vectors
        )
    return np.concatenate([total.decrypt() for total in totals]) / len(updates), sent


def secagg_round(federation, updates):
    result = federation.aggregate(updates)
    return result.mean, result.upload_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--parameters", type=int, default=1_000_000)
    parser.add_argument("--sites", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    updates = np.random.default_rng(0).standard_normal((options.sites, options.parameters), "f")
    context = tenseal.context(
        tenseal.SCHEME_TYPE.CKKS, DEGREE, coeff_mod_bit_sizes=[60, 40, 40], n_threads=1
    )
    context.global_scale = 2**40
    rounds = {"TenSEAL ckks_vector": partial(tenseal_round, context)}
    for name, settings in {
        "CKKS, no filter": {"scheme": "ckks", "filter": "none"},
        "CKKS, auto": {"scheme": "ckks"},
        "multi-key, no filter": {"scheme": "mk-ckks", "filter": "none"},
        "multi-key, auto": {"scheme": "mk-ckks"},
        "masks, auto, referee": {"referee": True},
        "masks, auto": {"judge": "coordinator"},
    }.items():
        federation = secagg.InMemoryFederation(options.sites, **settings)
        federation.aggregate(updates[:, :5000])  # enrolment happens once in a run
        rounds[name] = partial(secagg_round, federation)

    def timed(one_round):
        started = time.process_time()
        mean, sent = one_round(updates)
        seconds = time.process_time() - started
        np.testing.assert_allclose(mean, updates.mean(axis=0), atol=1e-4)
        return seconds, sent

    samples = [[timed(one) for one in rounds.values()] for _ in range(options.repeats)]
    medians = np.median(samples, axis=0)
    print(f"{options.parameters:,} parameters, {options.sites} sites, median of {options.repeats}")
    for name, (seconds, sent) in zip(rounds, medians, strict=True):
        print(
            f"{name:21} {seconds:6.2f} s  {medians[0][0] / seconds:4.1f}× as fast  "
            f"{sent / options.parameters:.2f} bytes per parameter"
        )


if __name__ == "__main__":
    main()
