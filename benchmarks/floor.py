"""The least that a round of the protocol could cost: its trips and its primitives, and no more.

Sites and server hash, mask, sketch, sign, verify and encrypt as often as in a short round of 10
sites, around the same client as in the other rows. A site deals its sketch and computes as a juror,
and flushes once in each trip. They parse nothing, act on no check and could not survive a dropout.
"""

import os
from functools import cache
from pathlib import Path

import numpy as np
from flwr.app import ConfigRecord, Message, MessageType, RecordDict

from secagg.crypto import field
from secagg.crypto.hashing import sha256
from secagg.crypto.masks import WORD, Mask, Masker
from secagg.crypto.sealing import decrypt, encrypt
from secagg.crypto.shared_vectors import Sharing, blinded_products
from secagg.crypto.signing import SigningKey, verify_once
from secagg.protocol.derivations import model_digest
from secagg.protocol.wire import Packet
from secagg.tensors import sketch
from secagg.tensors.fixed_point import encode
from secagg.tensors.layout import raw
from secagg.transports.flower import records
from secagg.transports.flower.transport import round_trips

# For each trip, the signatures that a site verifies and those that it makes.
FLOORS = {
    "floor, no filter": {"train": (1, 1), "confirm": (2, 1)},
    "floor, `auto`": {"train": (1, 1), "sketch": (1, 1), "confirm": (1, 1)},
    "floor, a jury": {"train": (1, 1), "sketch": (1, 1), "jury": (1, 1), "confirm": (1, 1)},
}
SEED, SHARE = bytes(32), bytes(12_000)
SHARING = Sharing(degree=2, values=sketch.SIZE, blinds=11)
UNIT = 2.0**-40  # the masks do not cancel here, so the sum must barely move the model


@cache
def keys():
    key = SigningKey.generate()
    return key, key.sign("floor", SEED)


def signatures(verified, made):
    key, signature = keys()
    for _ in range(verified):
        verify_once.cache_clear()
        key.public.verify(signature, "floor", SEED)
    for _ in range(made):
        key.sign("floor", SEED)


def masker(count):
    return Masker(Mask(bytes([n]) * 32) for n in range(count))


def dealt(values, jurors):
    polynomials = SHARING.polynomials(values.tolist())
    shares = SHARING.shares(polynomials, jurors)
    sealed = [encrypt(SEED, share.tobytes()) for share in shares]
    return sealed, SHARING.proof(polynomials, SEED)


@cache
def one_dealing():
    return dealt(np.ones(sketch.SIZE, int), 1)


def serve_as_juror(dealers):
    (sealed,), proof = one_dealing()
    opened = b"".join(decrypt(SEED, sealed) for _ in range(dealers))
    shares = field.from_bytes(opened, dealers, -1)
    SHARING.fit(0, shares, np.stack([proof] * dealers), [SEED] * dealers)
    values, blinds = SHARING.parts(shares)
    blinded_products(0, values, values[0], blinds[:, : dealers + 1])


def site(name, folder, sites, train, message, context):
    step, bulk = records.read_packet(message.content).step, b""
    change = Path(folder, f"change-{context.node_id}")
    if step == "train":
        message.content = records.without_packet(message.content)
        model = records.sole_tensors(message.content)
        model_digest(model)
        new = records.sole_tensors(train(message, context).content).values()
        moved = (after - before for after, before in zip(new, model.values(), strict=True))
        words = np.empty(sum(map(len, new)), WORD)
        encoded = encode((each, 2.0**20) for each in moved)
        for place, chunk in zip(sketch.chunks_of(words), encoded, strict=True):
            place[:] = chunk
        if "sketch" in FLOORS[name]:
            words.tofile(change)
        masker(sites).apply(words)
        sha256(bulk := raw(words))
    elif step == "sketch":
        values = sketch.sketch(SEED, sketch.chunks_of(np.memmap(change, WORD, "r")))
        change.unlink()
        if "jury" in FLOORS[name]:
            bulk = b"".join(dealt(values, sites)[0][1:])  # it keeps its own
    elif step == "jury":
        serve_as_juror(sites)
    signatures(*FLOORS[name][step])
    with Path(folder, f"answer-{context.node_id}").open("wb", buffering=0) as answer:
        answer.write(SHARE)
        os.fsync(answer.fileno())
    return Message(records.packet_records(Packet(step, 0, SHARE, bulk)), reply_to=message)


def run_floor(name, grid, model, rounds, ended):
    nodes = sorted(grid.get_node_ids())
    ended()
    for _ in range(rounds):
        model_digest(model)
        total = np.zeros(sum(values.size for values in model.values()), WORD)
        shares = b""
        for step, (_, made) in FLOORS[name].items():
            signatures(0, 1)
            if step == "confirm" and "sketch" in FLOORS[name]:  # in place of the trend's
                sketch.sketch(SEED, sketch.chunks_of(total))
            # A juror is sent as many bytes of shares as a site deals.
            request = Packet(step, 0, SHARE, shares if step == "jury" else b"")
            content = records.packet_records(request)
            if step == "train":
                sent = {"arrays": records.array_record(model), "config": ConfigRecord()}
                content.update(records.lent(RecordDict(sent)))
            messages = (Message(content, node, MessageType.TRAIN) for node in nodes)
            for _, reply in round_trips(grid, messages, None):
                signatures(made, 0)
                if len(bulk := records.read_packet(reply).bulk):
                    sha256(bulk)
                if step == "train":
                    total += np.frombuffer(bulk, WORD)
                elif step == "sketch":
                    shares = bytes(bulk)
        masker(len(nodes)).apply(total)
        if "sketch" in FLOORS[name]:
            sketch.sketch(SEED, sketch.chunks_of(total))
        changes = zip(model.items(), np.split(total, len(model)), strict=True)
        model = {
            name: old + np.multiply(sum_, UNIT, dtype=old.dtype) for (name, old), sum_ in changes
        }
        ended()
