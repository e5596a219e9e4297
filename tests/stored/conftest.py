collect_ignore = ["record.py"]  # a script that runs against an earlier release
