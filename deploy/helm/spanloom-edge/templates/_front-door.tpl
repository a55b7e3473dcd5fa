{{/* The owners that the edge watches, as JSON: those of its table of kinds, and the operator's own. */}}
{{- define "edge.workloadKinds" -}}
{{- $kinds := list
  (dict "group" "batch" "plural" "jobs" "suspend" "spec.suspend")
  (dict "group" "jobset.x-k8s.io" "plural" "jobsets" "suspend" "spec.suspend")
  (dict "group" "trainer.kubeflow.org" "plural" "trainjobs" "suspend" "spec.suspend")
  (dict "group" "kubeflow.org" "plural" "pytorchjobs" "suspend" "spec.runPolicy.suspend")
  (dict "group" "kubeflow.org" "plural" "mpijobs" "suspend" "spec.runPolicy.suspend")
  (dict "group" "ray.io" "plural" "rayjobs" "suspend" "spec.suspend")
  (dict "group" "ray.io" "plural" "rayclusters" "suspend" "spec.suspend")
  (dict "group" "leaderworkerset.x-k8s.io" "plural" "leaderworkersets")
  (dict "group" "batch.volcano.sh" "plural" "jobs")
}}
{{- range .Values.frontDoor.kinds }}
  {{- $group := splitList "/" .api_version | initial | join "" }}
  {{- $kinds = append $kinds (dict "group" $group "plural" .plural "suspend" .suspend) }}
{{- end }}
{{- toJson $kinds }}
{{- end }}

{{- define "edge.inFrontDoor" -}}
{{- $named := dict "key" "kubernetes.io/metadata.name" "operator" "In" "values" (keys .Values.frontDoor.namespaces | sortAlpha) }}
{{- dict "namespaceSelector" (dict "matchExpressions" (list $named)) | toJson }}
{{- end }}

{{- define "edge.isGated" -}}
(has({{ . }}.spec.schedulingGates) && {{ . }}.spec.schedulingGates.exists(g, g.name == 'spanloom.io/admission'))
{{- end }}

{{- define "edge.wantsGpus" -}}
has(object.spec.resourceClaims) || (object.spec.containers + object.spec.?initContainers.orValue([])).exists(c,
c.?resources.?limits.orValue({}).exists(name,
name.matches('^(nvidia[.]com/([pv]?gpu|mig-)|amd[.]com/(gpu|.px_nps)|deviceclass[.]resource[.]kubernetes[.]io/)')))
{{- end }}

{{/* Of one kind: at each level of the path to `suspend`, no other key is added, removed or changed. */}}
{{- define "edge.onlySuspends" -}}
request.resource.group != '{{ .group }}' || request.resource.resource != '{{ .plural }}' || true
{{- $keys := splitList "." .suspend }}
{{- $path := first $keys }}
{{- range $key := rest $keys }}
  {{- $new := printf "object.?%s.orValue({})" $path }}
  {{- $old := printf "oldObject.?%s.orValue({})" $path }}
  {{- printf " && %s.all(k, k == '%s' || k in %s && %s[k] == %s[k])" $new $key $old $new $old }}
  {{- printf " && %s.all(k, k == '%s' || k in %s)" $old $key $new }}
  {{- $path = printf "%s.?%s" $path $key }}
{{- end }}
{{- end }}
