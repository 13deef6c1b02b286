from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Frame(_message.Message):
    __slots__ = ("step", "round", "message", "bulk", "protocol")
    STEP_FIELD_NUMBER: _ClassVar[int]
    ROUND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    BULK_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    step: str
    round: int
    message: bytes
    bulk: bytes
    protocol: int
    def __init__(self, step: _Optional[str] = ..., round: _Optional[int] = ..., message: _Optional[bytes] = ..., bulk: _Optional[bytes] = ..., protocol: _Optional[int] = ...) -> None: ...
