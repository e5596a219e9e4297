"""Turns a formula into a graph of operations, its derivative and a loop plan."""
