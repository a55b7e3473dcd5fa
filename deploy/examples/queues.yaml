# Two of Kueue's queues that lend to each other, for `spanloom inspect`.
apiVersion: kueue.x-k8s.io/v1beta1
kind: ClusterQueue
metadata: {name: llm}
spec:
  cohort: research
  resourceGroups:
    - coveredResources: [nvidia.com/gpu]
      flavors:
        - {name: default, resources: [{name: nvidia.com/gpu, nominalQuota: 64}]}
---
apiVersion: kueue.x-k8s.io/v1beta1
kind: ClusterQueue
metadata: {name: vision}
spec:
  cohort: research
  resourceGroups:
    - coveredResources: [nvidia.com/gpu]
      flavors:
        - {name: default, resources: [{name: nvidia.com/gpu, nominalQuota: 16, borrowingLimit: 16}]}
