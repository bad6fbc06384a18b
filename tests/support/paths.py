from pathlib import Path

ROOT = Path(__file__).parents[2]
SUPPORT = Path(__file__).parent
SHARED_DATA = ROOT.parent / "shared" / "data"  # public data that is no part of the project; tests skip without it
