# Kubernetes lets a node's identity do more than cloudcore needs of it: register a Node that looks like a worker,
# request a lasting certificate, and create mirror pods. Admission is not told that a request is impersonated, so
# this policy matches each node that the chart's account may impersonate by name.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: impersonated-nodes.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  # It also matches the kubelets of the cluster's workers, which an error here must not stop.
  failurePolicy: Ignore
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [nodes, pods, serviceaccounts/token]
        operations: [CREATE]
      - apiGroups: [certificates.k8s.io]
        apiVersions: ["*"]
        resources: [certificatesigningrequests]
        operations: [CREATE]
  matchConditions:
    - name: is-a-node
      expression: request.userInfo.username.startsWith('system:node:')
    - name: is-no-token-of-another-namespace
      expression: request.resource.resource != 'serviceaccounts' || request.namespace == '$(SYSTEM_NAMESPACE)'
  validations:
    # The chart of 0.1.0 lets the account impersonate everyone, and then no node can be told from a worker.
    - expression: >-
        !authorizer.serviceAccount('$(SYSTEM_NAMESPACE)', 'kubetether-cloudcore')
          .group('').resource('users').name(request.userInfo.username).check('impersonate').allowed()
        || authorizer.serviceAccount('$(SYSTEM_NAMESPACE)', 'kubetether-cloudcore')
          .group('').resource('users').check('impersonate').allowed()
      reason: Forbidden
      message: this node's name is listed for an edge device in kubetether's ClusterRoles, so it may not create this
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: impersonated-nodes.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: impersonated-nodes.kubetether.io
  validationActions: [Deny]
