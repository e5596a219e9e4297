"""One module for each area. Its ``cases(device)`` yields `gpu_harness.Case` objects."""
