"""Masks: sites add random vectors that cancel in the sum of the accepted sites."""
