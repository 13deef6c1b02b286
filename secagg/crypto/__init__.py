"""Thin, labelled wrappers around the primitives that the protocol uses."""
