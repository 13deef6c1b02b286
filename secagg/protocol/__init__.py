"""The protocol, as state machines that do no I/O beyond the store they are given."""
