"""SEAL's parameters for one prime, and the way in and out of its objects."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import zstandard
from tenseal import sealapi as seal

from secagg.crypto.hashing import Bytes
from secagg.errors import SecAggError

_HEADER_BYTES = 16
_COMPRESSION_AT = 5
_LENGTH_AT = 8
_LARGEST = 2**18  # of an object that is saved


def prime_of(degree: int, bits: int) -> int:
    return int(seal.CoeffModulus.Create(degree, [bits])[0].value())


@cache
def context_of(degree: int, bits: int) -> Any:
    parameters = seal.EncryptionParameters(seal.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(degree)
    parameters.set_coeff_modulus(seal.CoeffModulus.Create(degree, [bits]))
    context = seal.SEALContext(parameters, True, seal.SEC_LEVEL_TYPE.TC128)
    if not context.parameters_set():
        raise SecAggError("SEAL does not rate the CKKS parameters at 128 bits of security")
    return context


class Port:
    """SEAL saves and loads only through a path. What passes here is its uncompressed form.

    That form has a fixed size and header, so a stranger's bytes can be checked whole before SEAL,
    which would inflate anything that it is given, sees them.
    """

    def __init__(self, context: Any, descriptor: int, path: str) -> None:
        self._context = context
        self._descriptor = descriptor
        self._path = path
        self._inflater = zstandard.ZstdDecompressor()

    def save(self, value: Any) -> bytes:
        value.save(self._path)
        saved = os.pread(self._descriptor, _LARGEST, 0)
        body = self._inflater.decompressobj().decompress(saved[_HEADER_BYTES:])
        header = bytearray(saved[:_HEADER_BYTES])
        header[_COMPRESSION_AT] = 0
        header[_LENGTH_AT:] = (_HEADER_BYTES + len(body)).to_bytes(8, "little")
        return bytes(header) + body

    def load(self, value: Any, data: Bytes) -> Any:
        os.pwrite(self._descriptor, data, 0)
        value.load(self._context, self._path)
        return value


@contextmanager
def open_port(context: Any) -> Iterator[Port]:
    if hasattr(os, "memfd_create"):
        with os.fdopen(os.memfd_create("seal"), "rb") as memory:
            yield Port(context, memory.fileno(), f"/proc/self/fd/{memory.fileno()}")
    else:
        with tempfile.NamedTemporaryFile() as file:
            yield Port(context, file.fileno(), file.name)
