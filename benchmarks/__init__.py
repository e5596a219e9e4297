"""Times anchorcore beside its peers. Run ``python -m benchmarks --help``."""

import os

os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false")
