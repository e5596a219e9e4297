"""Each module yields its `Case` objects from ``cases(data)``; `data` is a folder or None."""
