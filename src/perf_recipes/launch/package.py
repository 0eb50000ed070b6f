"""This copy of the package, for a job whose image does not have it. The package is on no index."""

import base64
import gzip
import hashlib
import io
import tarfile
from pathlib import Path

from perf_recipes.launch.kubernetes import parts
from perf_recipes.launch.kubernetes.text import Manifest
from perf_recipes.launch.site import Site

FOLDER = Path(__file__).resolve().parents[1]
ARCHIVE = "package.tar.gz"


def config_map_name() -> str:
    """It follows the contents, so jobs share a ConfigMap until the code changes, and a queued job keeps its code."""
    digest = hashlib.sha256()
    for name, content in _files().items():
        digest.update(f"{name}\0{len(content)}\0".encode() + content)
    return f"perf-recipes-{digest.hexdigest()[:12]}"


def config_map(site: Site) -> Manifest:
    """The package as an archive in a ConfigMap."""
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        for name, content in _files().items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return {
        "apiVersion": "v1",
        "kind": "ConfigMap",
        "metadata": parts.metadata(config_map_name(), site, {"app.kubernetes.io/name": "perf-recipes"}),
        "binaryData": {ARCHIVE: base64.b64encode(gzip.compress(buffer.getvalue(), mtime=0)).decode()},
    }


def _files() -> dict[str, bytes]:
    found: dict[str, bytes] = {}
    for folder, inner, names in FOLDER.walk():
        inner[:] = sorted(set(inner) - {"__pycache__"})
        prefix = Path("perf_recipes", folder.relative_to(FOLDER)).as_posix()
        found |= {f"{prefix}/{name}": path.read_bytes() for name in sorted(names) if (path := folder / name).is_file()}
    return found
