"""Train a recipe, as one rank of a job. See --help.

    torchrun --nnodes 16 --nproc-per-node 4 run_script.py -m deepseek -s v3 -g gb300 -ng 64 -pp 1

The library comes from the installed package, and `utils` from beside this file. So a copy of this folder with an
edited `utils/overrides.py` changes a run without a new image.
"""

import sys

from utils.overrides import set_overrides

from perf_recipes.cli.run_script import main

if __name__ == "__main__":
    sys.exit(main(hook=set_overrides))
