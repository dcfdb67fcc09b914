# Lets only workers connect to workers. The frameworks' own ports have no authentication, and gloo and NCCL pick
# theirs at random, so all ports are open between workers. Egress is left as it is: if you restrict it, allow
# DNS, the other workers and your storage.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tfx-k8s-trainer
spec:
  podSelector:
    matchLabels: {app.kubernetes.io/managed-by: tfx-k8s-trainer}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app.kubernetes.io/managed-by: tfx-k8s-trainer}
