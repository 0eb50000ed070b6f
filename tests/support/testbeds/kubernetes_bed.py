"""kube-apiserver and etcd on loopback. There are no controllers or nodes, so objects are validated and nothing runs."""

import contextlib
import gzip
import json
import os
import secrets
import socket
import sys
from pathlib import Path

import pytest

from support.testbeds.processes import Bed, wait_for

PROGRAMS = Path(sys.prefix, "testbeds", "kubernetes", "bin")
CRDS = Path(os.environ.get("TESTBED_CRDS") or Path(__file__).parents[4] / "shared" / "contracts" / "crds")
NEWEST = (
    "workloadrun-nvcre",
    "workloadrun-cre-legacy",
    "trainjob-v2.3.0",
    "trainingruntime-v2.3.0",
    "computedomain-v0.4.0",
    "mpijob-v0.8.0",
)


def unavailable():
    if absent := [name for name in ("kube-apiserver", "etcd", "kubectl") if not (PROGRAMS / name).exists()]:
        return f"the Kubernetes test bed needs {', '.join(absent)}: run `make testbeds`"
    return None


class Kubernetes(Bed):
    def kubectl(self, *words, input=None):
        return self.run(PROGRAMS / "kubectl", f"--cache-dir={self.folder / 'cache'}", *words, input=input)

    def dry_run(self, text):
        """The server's verdict on manifests, under strict validation. Standard output has them as it read them."""
        return self.kubectl("create", "--dry-run=server", "--validate=strict", "-o", "json", "-f", "-", input=text)

    def install(self, *names):
        """Add CRDs by the stems of their files, each in place of any other version. Skips if the files are absent."""
        paths = [next(CRDS.glob(f"{name}.yaml*"), None) for name in names]
        if None in paths:
            pytest.skip(f"the CRD files are not in {CRDS}: name their folder in TESTBED_CRDS")
        texts = [(gzip.decompress if path.suffix == ".gz" else bytes)(path.read_bytes()).decode() for path in paths]
        done = self.kubectl("apply", "--server-side", "--validate=false", "-f", "-", input="\n---\n".join(texts))
        assert done.returncode == 0, done.stderr
        wait_for(lambda: self.kubectl("wait", "--for=condition=established", "crd", "--all").returncode == 0, "CRDs")


def objects(output):
    """What `dry_run` printed, as a list."""
    decoder, found, rest = json.JSONDecoder(), [], output.strip()
    while rest:
        value, end = decoder.raw_decode(rest)
        found += value.get("items", [value])
        rest = rest[end:].lstrip()
    return found


def _free_ports(count):
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def started():
    inherited = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
    with Kubernetes(inherited | {"PATH": f"{PROGRAMS}{os.pathsep}{os.environ['PATH']}"}) as bed:
        folder, token, (client, peer, port) = bed.folder, secrets.token_hex(16), _free_ports(3)
        bed.env |= {"KUBECONFIG": str(folder / "kubeconfig"), "KUBECACHEDIR": str(folder / "cache")}
        cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": f"{folder}/certs/apiserver.crt"}
        config = {
            "clusters": [{"name": "bed", "cluster": cluster}],
            "users": [{"name": "bed", "user": {"token": token}}],
            "contexts": [{"name": "bed", "context": {"cluster": "bed", "user": "bed"}}],
            "current-context": "bed",
        }
        (folder / "kubeconfig").write_text(json.dumps({"apiVersion": "v1", "kind": "Config", **config}))
        (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
        assert bed.run("openssl", "genrsa", "-out", folder / "accounts.key", "2048").returncode == 0
        store, peers = f"http://127.0.0.1:{client}", f"http://127.0.0.1:{peer}"
        etcd = f"""etcd --data-dir=etcd --listen-client-urls={store} --advertise-client-urls={store}
            --listen-peer-urls={peers} --initial-advertise-peer-urls={peers} --initial-cluster=default={peers}"""
        server = f"""kube-apiserver --etcd-servers={store} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={port} --cert-dir=certs --endpoint-reconciler-type=none --token-auth-file=tokens.csv
            --authorization-mode=RBAC --service-account-key-file=accounts.key
            --service-account-signing-key-file=accounts.key --service-account-issuer=https://localhost
            --service-cluster-ip-range=10.0.0.0/24 --disable-admission-plugins=ServiceAccount"""
        bed.serve("etcd", *etcd.split())
        bed.serve("kube-apiserver", *server.split())
        wait_for((folder / "certs" / "apiserver.crt").exists, bed.logs)
        wait_for(lambda: bed.kubectl("get", "--raw", "/readyz").stdout == "ok", bed.logs)
        wait_for(lambda: bed.kubectl("get", "namespace", "default").returncode == 0, bed.logs)
        yield bed
