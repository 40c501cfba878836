"""The exporters run offline: no download, no update check, no telemetry and no install."""

import os
import runpy
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
SETTINGS = tempfile.TemporaryDirectory()

# The exporters read these on import.
os.environ.update(
    HF_HOME=SETTINGS.name,
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_OFFLINE="1",
    YOLO_AUTOINSTALL="false",
    YOLO_CONFIG_DIR=SETTINGS.name,
    YOLO_OFFLINE="true",
    PYTHONPATH=str(HERE),
)
runpy.run_path(HERE / "sitecustomize.py")
