"""The implementations of `protocol.Engine`. Only `dispatch` selects one."""
