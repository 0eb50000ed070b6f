"""Start a test bed, and give a shell whose sbatch or kubectl reaches it alone. Leaving the shell stops it."""

import subprocess
import sys

from support.testbeds import kubernetes_bed, slurm_bed

module = {"slurm": slurm_bed, "kubernetes": kubernetes_bed}[sys.argv[1]]
if reason := module.unavailable():
    sys.exit(reason)
with module.started() as bed:
    if module is kubernetes_bed and kubernetes_bed.CRDS.is_dir():
        bed.install(*kubernetes_bed.NEWEST)
    print(f"The {sys.argv[1]} test bed is up, in {bed.folder}. Leave this shell to stop it.", flush=True)
    sys.exit(subprocess.run([*bed.prefix, "bash", "--norc"], env=bed.env).returncode)
