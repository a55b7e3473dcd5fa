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


def mpi_job(launcher, worker, workers=2, **spec):
    roles = {"Worker": {"replicas": workers, "template": worker}, "Launcher": {"template": launcher}}
    return manifest("kubeflow.org/v2beta1", "MPIJob", {"mpiReplicaSpecs": roles} | spec)


def ray_job(head, worker, workers=2, parameters=None, **spec):
    cluster = {
        "headGroupSpec": {"template": head, "rayStartParams": parameters or {}},
        "workerGroupSpecs": [{"groupName": "trials", "replicas": workers, "template": worker}],
    }
    return manifest(
        "ray.io/v1", "RayJob", {"entrypoint": "python sweep.py", "rayClusterSpec": cluster} | spec
    )


def train_job(runtime="torch-distributed", **trainer):
    spec = {"runtimeRef": {"name": runtime}, "trainer": trainer}
    return manifest("trainer.kubeflow.org/v1alpha1", "TrainJob", spec)


def volcano_job(plugins, **tasks):
    """Returns Volcano's Job. Each of `tasks` is a pair: a number of pods, and their template."""
    listed = [{"name": name, "replicas": count, "template": each} for name, (count, each) in tasks.items()]
    return manifest("batch.volcano.sh/v1alpha1", "Job", {"tasks": listed, "plugins": plugins})


def from_field(name, path):
    return {"name": name, "valueFrom": {"fieldRef": {"fieldPath": path}}}
