"""`python -m benchmarks.task MODULE.FUNCTION JSON`: call a framework's function, print JSON."""

import importlib
import json
import sys

from onchip.core.allocator import keep_large_blocks

if __name__ == "__main__":
    keep_large_blocks()  # As the `onchip` command does.
    module, name = sys.argv[1].split(".")
    function = getattr(importlib.import_module(f"benchmarks.frameworks.{module}"), name)
    print(f"\n{json.dumps(function(**json.loads(sys.argv[2])))}")
