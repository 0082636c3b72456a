# The chart's account writes Secrets in its own namespace. One of the type service-account-token would give it the
# install Job's identity, and Helm's next run would act on a changed release record with an administrator's rights.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: cloudcore-secrets.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  failurePolicy: Fail
  matchConstraints:
    resourceRules:
      - apiGroups: [""]
        apiVersions: ["*"]
        resources: [secrets]
        operations: [CREATE, UPDATE, DELETE]
  matchConditions:
    - name: is-cloudcore
      expression: request.userInfo.username.matches('^system:serviceaccount:[^:]+:kubetether-cloudcore$')
  validations:
    - expression: >-
        [object, oldObject].all(secret, secret == null || secret.type.startsWith('kubetether.io/'))
      reason: Forbidden
      message: cloudcore may write only Secrets of kubetether's own types
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: cloudcore-secrets.kubetether.io
  labels:
    app.kubernetes.io/part-of: kubetether
spec:
  policyName: cloudcore-secrets.kubetether.io
  validationActions: [Deny]
