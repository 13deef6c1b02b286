"""Rewrites a maker's certificate as strict DER, which is all that `cryptography` parses.

A certificate in a chip cannot be issued again, so its maker's slips in the encoding stay. The
rewritten copy is only read. A signature is always checked over the bytes as they came.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from cryptography import x509
from cryptography.hazmat import asn1

SEQUENCE = 0x30

_SET = 0x31
_VERSION, _EXTENSIONS = 0xA0, 0xA3
_CONSTRUCTED = 0x20
_MAX_DEPTH = 12
_MAX_LENGTH_BYTES = 4

_BOOLEAN = 0x01
_TRUE = b"\x01\x01\xff"
_ONE = b"\x02\x01\x01"
_ECDSA = bytes.fromhex("2a8648ce3d04")  # how the identifier of each ECDSA signature starts
# The copy has no other extension, so a slip inside another does no harm.
_READ = {
    x509.KeyUsage.oid,
    x509.ExtendedKeyUsage.oid,
    x509.BasicConstraints.oid,
    x509.SubjectAlternativeName.oid,
}


@dataclass(frozen=True)
class Element:
    """One value of ASN.1, and the bytes that it was read from."""

    tag: int
    content: bytes
    raw: bytes

    @property
    def children(self) -> list["Element"]:
        return list(_elements(self.content))


@dataclass(frozen=True)
class StrictCopy:
    """A certificate in a form that can be parsed, and what that form has lost."""

    der: bytes
    signed: bytes  # exactly what the issuer's signature covers
    extensions: dict[x509.ObjectIdentifier, bool]  # all that it has, and whether each is critical


def first_element(data: bytes) -> Element:
    """Return the element that `data` starts with. Raises ValueError if there is none."""
    tag, length = data[:2].ljust(2, b"\x80")
    start = 2
    if length & 0x80:
        if not 0 < length & 0x7F <= _MAX_LENGTH_BYTES:
            raise ValueError("an element has no length")
        start += length & 0x7F
        length = int.from_bytes(data[2:start])
    if start + length > len(data):
        raise ValueError("it is cut short")
    return Element(tag, data[start : start + length], data[: start + length])


def encode(tag: int, *parts: bytes) -> bytes:
    content = b"".join(parts)
    if len(content) < 0x80:
        return bytes([tag, len(content)]) + content
    width = (len(content).bit_length() + 7) // 8
    return bytes([tag, 0x80 | width]) + len(content).to_bytes(width) + content


def strict_copy(certificate: Element) -> StrictCopy:
    """Raises ValueError if the element does not have the parts of a certificate."""
    signed, algorithm, signature = certificate.children
    fields = signed.children
    version = [_strict(fields.pop(0))] if fields and fields[0].tag == _VERSION else []
    # The serial number is never read, and some are negative or start with zeros.
    _serial, stated, *others = fields
    if _algorithm(stated) != _algorithm(algorithm):
        raise ValueError("it names two algorithms for its signature")
    extensions = []
    if others and others[-1].tag == _EXTENSIONS:
        (listed,) = others.pop().children
        extensions = [_Extension.of(each) for each in listed.children]
    critical = {each.oid: each.critical for each in extensions}
    if len(critical) != len(extensions):
        raise ValueError("it has an extension twice")
    read = [each.strict() for each in extensions if each.oid in _READ]
    ending = [encode(_EXTENSIONS, encode(SEQUENCE, *read))] if read else []
    body = encode(signed.tag, *version, _ONE, _algorithm(stated), *map(_strict, others), *ending)
    der = encode(certificate.tag, body, _algorithm(algorithm), _strict(signature))
    return StrictCopy(der, signed.raw, critical)


@dataclass(frozen=True)
class _Extension:
    oid: x509.ObjectIdentifier
    critical: bool
    value: Element

    @classmethod
    def of(cls, element: Element) -> "_Extension":
        name, *flag, value = element.children
        oid = asn1.decode_der(x509.ObjectIdentifier, _strict(name))
        return cls(oid, any(map(_strict, flag)), value)

    def strict(self) -> bytes:
        (inner,) = self.value.children
        return encode(SEQUENCE, asn1.encode_der(self.oid), encode(self.value.tag, _strict(inner)))


def _elements(data: bytes) -> Iterator[Element]:
    while data:
        element = first_element(data)
        yield element
        data = data[len(element.raw) :]


def _strict(element: Element, depth: int = 0) -> bytes:
    if depth > _MAX_DEPTH:
        raise ValueError("it is nested too deeply")
    if element.tag == _BOOLEAN:
        # Each boolean in a certificate is false by default, and DER leaves a default out.
        return _TRUE if any(element.content) else b""
    if not element.tag & _CONSTRUCTED:
        return encode(element.tag, element.content)
    parts = [_strict(child, depth + 1) for child in element.children]
    return encode(element.tag, *(sorted(parts) if element.tag == _SET else parts))


def _algorithm(identifier: Element) -> bytes:
    name, *_ = identifier.children
    # ECDSA has no parameters, and some makers write a NULL for them.
    return encode(SEQUENCE, name.raw) if name.content.startswith(_ECDSA) else _strict(identifier)
