# The smallest Role that the driver works with. Bind it, in the workers' namespace, to whoever runs the pipeline:
#   kubectl -n ml apply -f role.yaml
#   kubectl -n ml create rolebinding tfx-k8s-trainer --role tfx-k8s-trainer --serviceaccount ml:pipeline-runner
# It has no verb that reads Secrets, but whoever may create pods can mount any Secret of the namespace, and run as any
# of its service accounts. So give each team a namespace of its own.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {name: tfx-k8s-trainer}
rules:
- apiGroups: [batch]
  resources: [jobs]
  verbs: [create, list, watch, patch, deletecollection]
- apiGroups: ['']
  resources: [pods]
  verbs: [create, get, list, watch, deletecollection]
- apiGroups: ['']
  resources: [pods/log]
  verbs: [get]
- apiGroups: ['']
  resources: [services]
  verbs: [create]
- apiGroups: ['']
  resources: [secrets]
  verbs: [create]
- apiGroups: ['']
  resources: [events]
  verbs: [list, watch]
- apiGroups: ['']
  resources: [persistentvolumeclaims]
  verbs: [get]
- apiGroups: ['']
  resources: [resourcequotas]
  verbs: [list]
