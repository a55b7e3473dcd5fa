{{- $door := .Values.frontDoor }}
{{- if and $door.namespaces (ne .Values.mode "observe") }}
{{- $name := include "edge.name" . }}
{{- $global := print (include "edge.globalName" .) ".front-door" }}
{{- $kinds := include "edge.workloadKinds" . | fromJsonArray }}
{{- $edge := printf "system:serviceaccount:%s:%s" .Release.Namespace $name }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global }}
  labels: {{- include "edge.labels" . | nindent 4 }}
rules:
  - {apiGroups: [spanloom.io], resources: [spanloomjobs], verbs: [list, watch]}
  {{- range $kinds }}
  - {apiGroups: [{{ quote .group }}], resources: [{{ quote .plural }}], verbs: [list, watch]}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $global }}
  labels: {{- include "edge.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $global }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace | quote }}}
---
# Whoever may edit a namespace may submit SpanloomJobs in it.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $global }}.edit
  labels: {{- include "edge.labels" . | nindent 4 }}
    rbac.authorization.k8s.io/aggregate-to-edit: "true"
rules:
  - {apiGroups: [spanloom.io], resources: [spanloomjobs], verbs: [get, list, watch, create, update, patch, delete]}
{{- range $namespace, $_ := $door.namespaces }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $global }}
  namespace: {{ quote $namespace }}
  labels: {{- include "edge.labels" $ | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [patch, delete]}
  - {apiGroups: [""], resources: [pods/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [events], verbs: [create]}
  - {apiGroups: [spanloom.io], resources: [spanloomjobs/status], verbs: [patch]}
  {{- range $kinds }}
  {{- if .suspend }}
  - {apiGroups: [{{ quote .group }}], resources: [{{ quote .plural }}], verbs: [patch]}
  {{- end }}
  {{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $global }}
  namespace: {{ quote $namespace }}
  labels: {{- include "edge.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $global }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace | quote }}}
{{- end }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $global }}.gate
  labels: {{- include "edge.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE, UPDATE]}
  matchConditions:
    - {name: others, expression: "request.userInfo.username != '{{ $edge }}'"}
  variables:
    - {name: gated, expression: {{ include "edge.isGated" "object" | quote }}}
  validations:
    {{- if $door.requireGate }}
    - expression: {{ printf "oldObject != null || variables.gated || !(%s)" (include "edge.wantsGpus" .) | quote }}
      message: "Spanloom shares this namespace's GPUs: give the pod `schedulingGates: [{name: spanloom.io/admission}]`"
    {{- end }}
    - expression: {{ printf "oldObject == null || variables.gated || !%s" (include "edge.isGated" "oldObject") | quote }}
      message: only Spanloom lifts the gate spanloom.io/admission
    - expression: >-
        oldObject == null || object.metadata.?annotations[?'spanloom.io/seat'].orValue('') ==
        oldObject.metadata.?annotations[?'spanloom.io/seat'].orValue('')
      message: only Spanloom changes the annotation spanloom.io/seat
---
# RBAC cannot limit `patch` to a field.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $global }}.suspend
  labels: {{- include "edge.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      {{- range $kinds }}
      - {apiGroups: [{{ quote .group }}], apiVersions: ["*"], resources: [{{ quote .plural }}], operations: [UPDATE]}
      {{- end }}
  matchConditions:
    - {name: edge, expression: "request.userInfo.username == '{{ $edge }}'"}
  validations:
    {{- range $kinds }}
    {{- if .suspend }}
    - expression: {{ include "edge.onlySuspends" . | quote }}
      message: the edge may change nothing in the spec but {{ .suspend }}
    {{- end }}
    {{- end }}
{{- range list "gate" "suspend" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $global }}.{{ . }}
  labels: {{- include "edge.labels" $ | nindent 4 }}
spec:
  policyName: {{ $global }}.{{ . }}
  validationActions: [Deny]
  matchResources: {{ include "edge.inFrontDoor" $ }}
{{- end }}
{{- if $door.addGate }}
{{- $version := ternary "v1" "v1beta1" (.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy") }}
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $global }}
  labels: {{- include "edge.labels" . | nindent 4 }}
spec:
  failurePolicy: Fail
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE]}
  matchConditions:
    - {name: others, expression: "request.userInfo.username != '{{ $edge }}'"}
    - {name: gpus, expression: {{ include "edge.wantsGpus" . | quote }}}
    - {name: ungated, expression: {{ print "!" (include "edge.isGated" "object") | quote }}}
  mutations:
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          has(object.spec.schedulingGates)
          ? [JSONPatch{op: 'add', path: '/spec/schedulingGates/-', value: {'name': 'spanloom.io/admission'}}]
          : [JSONPatch{op: 'add', path: '/spec/schedulingGates', value: [{'name': 'spanloom.io/admission'}]}]
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $global }}
  labels: {{- include "edge.labels" . | nindent 4 }}
spec:
  policyName: {{ $global }}
  matchResources: {{ include "edge.inFrontDoor" . }}
{{- end }}
{{- end }}
