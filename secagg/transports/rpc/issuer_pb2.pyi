from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Application(_message.Message):
    __slots__ = ("name", "kind", "offer", "audience")
    NAME_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    AUDIENCE_FIELD_NUMBER: _ClassVar[int]
    name: str
    kind: str
    offer: bytes
    audience: str
    def __init__(self, name: _Optional[str] = ..., kind: _Optional[str] = ..., offer: _Optional[bytes] = ..., audience: _Optional[str] = ...) -> None: ...

class Nonce(_message.Message):
    __slots__ = ("nonce", "challenge", "pcrs")
    NONCE_FIELD_NUMBER: _ClassVar[int]
    CHALLENGE_FIELD_NUMBER: _ClassVar[int]
    PCRS_FIELD_NUMBER: _ClassVar[int]
    nonce: bytes
    challenge: bytes
    pcrs: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, nonce: _Optional[bytes] = ..., challenge: _Optional[bytes] = ..., pcrs: _Optional[_Iterable[int]] = ...) -> None: ...

class Attestation(_message.Message):
    __slots__ = ("application", "nonce", "evidence", "signature")
    APPLICATION_FIELD_NUMBER: _ClassVar[int]
    NONCE_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    SIGNATURE_FIELD_NUMBER: _ClassVar[int]
    application: Application
    nonce: bytes
    evidence: bytes
    signature: bytes
    def __init__(self, application: _Optional[_Union[Application, _Mapping]] = ..., nonce: _Optional[bytes] = ..., evidence: _Optional[bytes] = ..., signature: _Optional[bytes] = ...) -> None: ...

class Credentials(_message.Message):
    __slots__ = ("token", "revocations")
    TOKEN_FIELD_NUMBER: _ClassVar[int]
    REVOCATIONS_FIELD_NUMBER: _ClassVar[int]
    token: str
    revocations: bytes
    def __init__(self, token: _Optional[str] = ..., revocations: _Optional[bytes] = ...) -> None: ...
