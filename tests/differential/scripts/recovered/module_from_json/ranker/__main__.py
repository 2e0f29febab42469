"""`python -m` with a JSON file of settings, which it also copies to its output. A `latest` link says where to resume.

Run: python -m ranker settings.json
"""

import json
import shutil
import sys
from pathlib import Path

from ranker.loop import train

settings = json.loads(Path(sys.argv[1]).read_text())
work_dir = Path(settings.pop("work_dir"))
work_dir.mkdir(exist_ok=True)
shutil.copy(sys.argv[1], work_dir)
train(work_dir, **settings)
