{{- if and .Values.frontDoor.namespaces .Values.frontDoor.installCrd }}
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  name: spanloomjobs.spanloom.io
  labels: {{- include "edge.labels" . | nindent 4 }}
  # Deleting it would delete every SpanloomJob, which cancels their jobs.
  annotations: {helm.sh/resource-policy: keep}
spec:
  group: spanloom.io
  scope: Namespaced
  names: {kind: SpanloomJob, plural: spanloomjobs, singular: spanloomjob, shortNames: [sj]}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      subresources: {status: {}}
      additionalPrinterColumns:
        - {name: State, type: string, jsonPath: .status.state}
        - {name: GPUs, type: integer, jsonPath: .status.gpus}
        - {name: Job, type: string, jsonPath: .status.id}
        - {name: Age, type: date, jsonPath: .metadata.creationTimestamp}
        - {name: Nodes, type: string, jsonPath: .status.nodes, priority: 1}
        - {name: Why, type: string, jsonPath: .status.message}
      schema:
        openAPIV3Schema:
          type: object
          required: [spec]
          x-kubernetes-validations:
            - rule: "!has(oldSelf.status) || !has(oldSelf.status.id) || oldSelf.status.id == '' || self.spec == oldSelf.spec"
              message: the spec of an accepted job cannot change; delete the object and create it again
          properties:
            spec:
              description: A job file. Its name defaults to this object's, and its tenant is the namespace's.
              type: object
              x-kubernetes-preserve-unknown-fields: true
              required: [gpus]
              properties:
                gpus: {type: integer, minimum: 0}
            status:
              type: object
              properties:
                id: {type: string}
                state: {type: string}
                message: {type: string}
                gpus: {type: integer}
                runs: {type: integer}
                nodes: {type: string}
                lastStop: {type: string}
                conditions:
                  type: array
                  x-kubernetes-list-type: map
                  x-kubernetes-list-map-keys: [type]
                  items:
                    type: object
                    required: [type, status, lastTransitionTime]
                    properties:
                      type: {type: string}
                      status: {type: string}
                      reason: {type: string}
                      message: {type: string}
                      lastTransitionTime: {type: string, format: date-time}
{{- end }}
