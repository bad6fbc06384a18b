"""The web app's entry point: `python app.py`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    # A Space holds the two source roots, and installs only their requirements.
    sys.path[:0] = [str(Path(__file__).parent / root) for root in ("engine", "ui")]
    from grpo_lab_ui.cli.main import main

    sys.exit(main(["serve", *sys.argv[1:]]))
