"""Constructed output of `kubectl get nodes,deviceclasses -o json`."""

import json

CLASSES = ["compute-domain-daemon.nvidia.com", "compute-domain-default-channel.nvidia.com"]


def node(name, clique, gpus=4, product="NVIDIA-GB200", ready="True", instance="gpu-box", **spec):
    labels = {"nvidia.com/gpu.clique": clique, "nvidia.com/gpu.product": product}
    labels = {key: value for key, value in labels.items() if value} | {"node.kubernetes.io/instance-type": instance}
    amounts = {"cpu": "144"} | ({} if gpus is None else {"nvidia.com/gpu": str(gpus)})
    status = {"capacity": amounts, "allocatable": amounts, "conditions": [{"type": "Ready", "status": ready}]}
    return {"kind": "Node", "metadata": {"name": name, "labels": labels}, "spec": spec, "status": status}


def racks(*sizes):
    return [node(f"r{rack}-{index}", f"uuid.{rack}") for rack, size in enumerate(sizes) for index in range(size)]


def cluster(nodes, classes=CLASSES):
    head = node("head", None, None, None, instance="small")
    items = [head, *nodes, *({"kind": "DeviceClass", "metadata": {"name": name}} for name in classes)]
    return json.dumps({"kind": "List", "items": items}, indent=4)
