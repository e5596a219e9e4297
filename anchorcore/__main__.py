"""``python -m anchorcore``, which is the ``anchorcore`` command."""

from anchorcore.cli import main

if __name__ == "__main__":
    main()
