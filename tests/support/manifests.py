"""Small Kubernetes workloads, as trees to change and to save."""


def pod(gpus=1, *, annotations=None, spec=None, **container):
    main = {"name": "pytorch", "image": "trainer"} | container
    if gpus:
        main = {"resources": {"limits": {"nvidia.com/gpu": gpus}}} | main
    return {"metadata": {"annotations": annotations or {}}, "spec": {"containers": [main]} | (spec or {})}


def manifest(api_version, kind, spec, **metadata):
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": "train"} | metadata, "spec": spec}


def pytorch_job(master, worker, workers=2, metadata=None, **spec):
    roles = {"Worker": {"replicas": workers, "template": worker, "restartPolicy": "Never"}}
    if master:
        roles["Master"] = {"template": master, "restartPolicy": "Never"}
    return manifest("kubeflow.org/v1", "PyTorchJob", {"pytorchReplicaSpecs": roles} | spec, **metadata or {})


def job_spec(template, pods=2, **spec):
    sizes = {"parallelism": pods, "completions": pods, "completionMode": "Indexed", "backoffLimit": 0}
    return sizes | {"template": template} | spec


def indexed_job(template, pods=2, metadata=None, **spec):
    return manifest("batch/v1", "Job", job_spec(template, pods, **spec), **metadata or {})


def job_set(metadata=None, spec=None, **jobs):
    """Returns a JobSet. Each of `jobs` is a pair: a number of Jobs, and their spec."""
    replicated = [
        {"name": name, "replicas": replicas, "template": {"spec": each}}
        for name, (replicas, each) in jobs.items()
    ]
    whole = {"replicatedJobs": replicated} | (spec or {})
    return manifest("jobset.x-k8s.io/v1alpha2", "JobSet", whole, **metadata or {})


def leader_worker_set(leader, worker, size=2, metadata=None, **spec):
    group = {"size": size, "workerTemplate": worker} | ({"leaderTemplate": leader} if leader else {})
    whole = {"leaderWorkerTemplate": group} | spec
    return manifest("leaderworkerset.x-k8s.io/v1", "LeaderWorkerSet", whole, **metadata or {})


def from_field(name, path):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
